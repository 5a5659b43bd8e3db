"""The shared console, a progress bar for generation, and a notice of long compilations."""

import contextlib
import datetime
import functools
import threading
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

import jax
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from reasonjax.sharding import hosts

LINE_INTERVAL_SECONDS = 15  # between progress lines, where there is no terminal to redraw
COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
_BAR_DELAY_SECONDS = 1
_LONG_COMPILATION_SECONDS = 10


@functools.cache  # a bar makes way only for its own console's messages and nested bars
def get_console(*, stderr: bool) -> Console:
    return Console(
        stderr=stderr, quiet=not hosts.is_writer(), markup=False, emoji=False, highlight=False
    )


def estimate_remaining_tokens(
    token_count: int, finished_count: int, total_count: int, max_tokens: int | None
) -> float | None:
    """Return how many tokens the unfinished sequences will still generate, or None if unknown.

    Lengths are taken to be geometric. Their mean is then all tokens so far, those of unfinished
    sequences included, over the number of finished sequences.
    """
    estimates = [] if max_tokens is None else [float(total_count * max_tokens - token_count)]
    if finished_count:
        estimates.append((total_count - finished_count) * token_count / finished_count)
    return min(estimates, default=None)


@contextlib.contextmanager
def show_generation_progress(
    total_count: int, max_tokens: int | None = None
) -> Iterator[Callable[[int, int], None]]:
    """Yield a function to call with the numbers of new tokens and of newly finished sequences."""
    console, started = get_console(stderr=True), monotonic()
    token_count, finished_count, printed, decoding_started = 0, 0, started, started
    bar: Progress | None = None

    def advance(new_token_count: int, new_finished_count: int) -> None:
        nonlocal token_count, finished_count, printed, decoding_started, bar
        token_count, finished_count = (
            token_count + new_token_count,
            finished_count + new_finished_count,
        )
        now = monotonic()
        if not token_count:  # the first prefill would distort the rate
            decoding_started = now
        if now < started + _BAR_DELAY_SECONDS:
            return
        rate = token_count / (now - decoding_started) if token_count else 0
        remaining = estimate_remaining_tokens(token_count, finished_count, total_count, max_tokens)
        text = f"{rate:,.0f} tokens/s" if token_count else "prefilling"
        if token_count and remaining is not None:
            text += f"  ETA {datetime.timedelta(seconds=round(remaining / rate))}"
        if console.is_terminal:
            if bar is None:
                columns = BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}")
                bar = stack.enter_context(Progress(*columns, console=console, transient=True))
                bar.add_task(text, total=total_count)
            bar.update(bar.task_ids[0], completed=finished_count, description=text)
        elif now > printed + LINE_INTERVAL_SECONDS:
            console.print(f"sampled {finished_count}/{total_count}  {text}")
            printed = now

    with contextlib.ExitStack() as stack:
        yield advance


@functools.cache
def announce_long_compilations() -> None:
    """From now on, print a line whenever XLA has been compiling one program for a long time."""
    timers: dict[int, threading.Timer] = {}

    def start_timer(event: str, value: float, **details: Any) -> None:
        if event == COMPILE_EVENT:
            message = f"Compiling {details.get('fun_name')}. Later runs load it from the cache."
            timer = threading.Timer(
                _LONG_COMPILATION_SECONDS, get_console(stderr=True).print, [message]
            )
            timer.daemon, timers[threading.get_ident()] = True, timer
            timer.start()

    def cancel_timer(event: str, duration_secs: float, **details: Any) -> None:
        if event == COMPILE_EVENT and (timer := timers.pop(threading.get_ident(), None)):
            timer.cancel()

    jax.monitoring.register_scalar_listener(start_timer)
    jax.monitoring.register_event_duration_secs_listener(cancel_timer)
