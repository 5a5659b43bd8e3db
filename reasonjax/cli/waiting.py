"""A spinner for commands that wait on a model."""

import contextlib
from collections.abc import Callable, Iterator

from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn


@contextlib.contextmanager
def waiting() -> Iterator[Callable[[str], None]]:
    """The context gives a function that prints a note above it, on standard error."""
    from reasonjax.progress import announce_long_compilations, get_console
    from reasonjax.sharding import hosts

    hosts.start()
    announce_long_compilations()
    log = get_console(stderr=True)
    with Progress(SpinnerColumn(), TimeElapsedColumn(), console=log, transient=True) as progress:
        progress.add_task("", total=None)
        yield log.print
