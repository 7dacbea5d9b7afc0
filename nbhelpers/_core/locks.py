"""Locks between processes, which the system frees when their holder dies."""

import fcntl
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from urllib.parse import quote

from nbhelpers._core.console import report_status

_held: set[tuple[int, Path]] = set()


@contextmanager
def locked(path: Path, what: str, *, shared: bool = False) -> Iterator[None]:
    """Hold the lock at `path`, and say so if that means waiting. A thread may nest it."""
    holder = (threading.get_ident(), path)
    if holder in _held:
        yield
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    with path.open("a") as file:
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            message = f"Waiting for another run to finish with {what}."
            print(message, flush=True)
            report_status(message)
            fcntl.flock(file, mode)
        _held.add(holder)
        try:
            yield
        finally:
            _held.remove(holder)


def machine_lock(name: str, *, shared: bool = False) -> AbstractContextManager[None]:
    """A lock that all of this user's workspaces share: for a phone, or for the host's cores."""
    folder = Path(tempfile.gettempdir()) / f"nbhelpers-{os.getuid()}"
    return locked(folder / f"{quote(name, safe='')}.lock", name, shared=shared)


def host_cores(*, shared: bool) -> AbstractContextManager[None]:
    """Heavy work shares them with other such work. A measurement has them alone."""
    return machine_lock("host", shared=shared)
