"""Shorter imports, for the processes that we start: most of a short wait is spent importing."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def collect_garbage_rarely() -> None:
    """Imports and graphs are millions of objects that stay alive. Do not keep looking at them."""
    gc.set_threshold(200_000, 50, 100)


@contextmanager
def as_if_absent(*packages: str) -> Iterator[None]:
    """Within the block, those of `packages` that are not imported yet seem not to be installed.

    Libraries import whatever extras they find. They may also remember what they did not find, so
    this is never for a user's script or kernel.
    """
    hidden = [name for name in packages if name not in sys.modules]
    for name in hidden:
        sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
