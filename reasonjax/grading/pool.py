"""Long-lived worker processes that can be killed at a deadline.

SymPy can spend hours inside one C call, where no signal handler or thread can stop it. Workers are
fresh interpreters, because forking a process that runs JAX is unsafe.
"""

import atexit
import contextlib
import json
import math
import os
import selectors
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

MAX_WORKERS = 8
_COMPARISONS_PER_WORKER = 32  # fewer take less time than starting another worker does
_START_SECONDS = 120

type Reply = tuple[str, list[str]]  # a category, and the normal form of each offered answer


class Comparison(NamedTuple):
    offered: tuple[str, ...]
    reference: str


class _Worker:
    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("worker.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # thread stacks count as its memory
            start_new_session=True,  # Ctrl-C lets a training run finish its step, grading included
        )
        try:
            self._receive(_START_SECONDS)
        except (OSError, ValueError) as error:
            self.stop()
            # Not a grade of "error": every answer would score zero, and a run would carry on.
            raise RuntimeError("The grader's worker did not start; see its output.") from error

    def ask(self, comparison: Comparison, deadline: float) -> Reply:
        assert self.process.stdin
        request = comparison._asdict() | {"deadline": deadline}
        self.process.stdin.write(json.dumps(request).encode() + b"\n")
        self.process.stdin.flush()
        category, forms = self._receive(deadline)
        return category, forms

    def _receive(self, seconds: float) -> Any:
        assert self.process.stdout
        with selectors.DefaultSelector() as selector:
            selector.register(self.process.stdout, selectors.EVENT_READ)
            if not selector.select(seconds):
                raise TimeoutError
        return json.loads(self.process.stdout.readline())

    def stop(self) -> None:
        with contextlib.suppress(BrokenPipeError), self.process:  # closes its pipes and reaps it
            self.process.kill()


# A thread owns a worker from taking it out of this list until putting it back.
_idle: list[_Worker] = []
os.register_at_fork(after_in_child=_idle.clear)


def compare_all(comparisons: Sequence[Comparison], deadline: float) -> list[Reply]:
    if not comparisons:
        return []
    useful = math.ceil(len(comparisons) / _COMPARISONS_PER_WORKER)
    with ThreadPoolExecutor(min(useful, os.cpu_count() or 1, MAX_WORKERS)) as threads:
        return list(threads.map(lambda comparison: _compare(comparison, deadline), comparisons))


def _compare(comparison: Comparison, deadline: float) -> Reply:
    worker = _take_idle() or _Worker()
    try:
        reply = worker.ask(comparison, deadline)
    except (OSError, ValueError) as error:  # too slow, or dead
        worker.stop()
        return "timeout" if isinstance(error, TimeoutError) else "error", []
    _idle.append(worker)
    return reply


def _take_idle() -> _Worker | None:
    with contextlib.suppress(IndexError):
        while (worker := _idle.pop()).process.poll() is not None:
            worker.stop()
        return worker
    return None


@atexit.register
def stop_workers() -> None:
    """Stop the idle workers. Grading starts new ones when it needs them."""
    while worker := _take_idle():
        worker.stop()
