"""One run at a time in a folder. Neither kind of lock outlives a killed run for long."""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from reasonjax.errors import UserError

LOCK_FILE = ".lock"
RENEW_SECONDS = 10.0


def is_remote(path: epath.Path) -> bool:
    return "://" in str(path)


@contextlib.contextmanager
def lock(folder: epath.Path) -> Iterator[None]:
    busy = UserError(f"Another run is using {folder}. Stop it, or choose another --out.")
    if is_remote(folder):
        with _lease(folder / LOCK_FILE, busy):
            yield
        return
    try:
        held = filelock.FileLock(folder / LOCK_FILE).acquire(blocking=False)
    except filelock.Timeout:
        raise busy from None
    with held:
        yield


@contextlib.contextmanager
def _lease(path: epath.Path, busy: UserError) -> Iterator[None]:
    """A bucket has no locks. The holder keeps rewriting a file; one that stays still is free."""

    def changes(text: str, seconds: float) -> bool:
        time.sleep(seconds)
        return path.exists() and path.read_text() != text

    if path.exists() and changes(path.read_text(), 3 * RENEW_SECONDS):
        raise busy
    claim = uuid.uuid4().hex
    path.write_text(claim)
    if changes(claim, RENEW_SECONDS / 2):  # of two runs that start together, the later one wins
        raise busy
    released = threading.Event()

    def renew() -> None:
        while not released.wait(RENEW_SECONDS):
            with contextlib.suppress(Exception):  # the next renewal is soon enough
                path.write_text(uuid.uuid4().hex)

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        path.unlink()
