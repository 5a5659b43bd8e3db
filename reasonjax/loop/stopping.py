"""SIGTERM and Ctrl-C ask a run to save and stop after its step. Three Ctrl-Cs stop it at once."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from reasonjax.sharding import hosts

STOPPED_STATUS = 75  # EX_TEMPFAIL: the same command will resume


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """The context gives a function that says, on every host alike, whether any was signalled."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        # `uv run` passes on the Ctrl-C that the terminal has already sent, so one press may be two.
        if received.count(signal.SIGINT) > 2:
            raise KeyboardInterrupt

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if on_main_thread else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield lambda: bool(hosts.gather(lambda: received[:1]))
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
