import io
import itertools
import threading

import jax
import pytest
from rich.console import Console

from reasonjax import progress


@pytest.fixture
def console(monkeypatch, request):
    console = Console(file=io.StringIO(), force_terminal=getattr(request, "param", False))
    monkeypatch.setattr(progress, "get_console", lambda stderr: console)
    return console


@pytest.mark.parametrize("console", [False, True], ids=["file", "terminal"], indirect=True)
def test_generation_shows_its_rate_and_eta(console, monkeypatch):
    clock = itertools.chain([0], itertools.repeat(20))
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
    with progress.show_generation_progress(10, max_tokens=1000) as advance:
        advance(400, 2)  # 200 tokens a finished sequence, and 8 are left: 1,600 at 20 a second
    assert "2/10" in console.file.getvalue()
    assert "20 tokens/s  ETA 0:01:20" in console.file.getvalue()


def test_the_limit_bounds_the_estimate_of_remaining_tokens():
    assert progress.estimate_remaining_tokens(400, 0, 10, 50) == 100
    assert progress.estimate_remaining_tokens(400, 1, 10, 50) == 100
    assert progress.estimate_remaining_tokens(400, 0, 10, None) is None


def test_a_long_compilation_is_announced(console, monkeypatch):
    announced = threading.Event()
    monkeypatch.setattr(
        console, "print", lambda text: "jit(slow_program)" in text and announced.set()
    )
    monkeypatch.setattr(progress, "_LONG_COMPILATION_SECONDS", 0)
    progress.announce_long_compilations()

    def slow_program(x):
        return jax.numpy.sort(x)

    jax.jit(slow_program)(jax.numpy.ones(3))
    assert announced.wait(10)
