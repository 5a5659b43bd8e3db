"""Models in and out: cards, Hugging Face ids and folders."""

from reasonjax.hub.source import Source, locate

__all__ = ["Source", "locate"]
