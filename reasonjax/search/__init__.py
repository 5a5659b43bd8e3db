"""Test-time compute: select among samples, search over steps, or revise (Snell et al. 2024)."""

from reasonjax.search.searcher import Found, Searcher
from reasonjax.search.strategies import search
from reasonjax.search.verifier import Verifier, load_verifier

__all__ = ["Found", "Searcher", "Verifier", "load_verifier", "search"]
