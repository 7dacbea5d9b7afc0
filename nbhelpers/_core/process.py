"""Commands on this computer: shown, logged, limited in time, and never left behind."""

import os
import re
import selectors
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nbhelpers._core.console import shorten, show_command
from nbhelpers._core.errors import CookbookError
from nbhelpers._core.progress import fraction_bar, move_bar

Argv = Sequence[str | Path]
Completed = subprocess.CompletedProcess[str]
POLL_SECONDS = 0.2
# With these, glibc keeps freed tensors' memory for the next ones, which spares page faults.
REUSING_MEMORY = {"MALLOC_TOP_PAD_": str(2**28), "MALLOC_MMAP_THRESHOLD_": str(2**25)}

# The guard's stdin closes when we die, even by SIGKILL. Unlike prctl, this works on macOS and
# reaches grandchildren.
_GUARD = 'read -r _; kill -KILL "-$0" 2>/dev/null'


def python_module(module: str, *arguments: str | Path) -> list[str]:
    """The command for one of our modules, which a file in the current folder cannot shadow."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def search_path() -> str:
    """PATH with this environment's programs first, whether or not it was activated."""
    return os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])


@contextmanager
def started(
    argv: Argv, *, env: Mapping[str, str] | None = None, grace_seconds: float = 5, **options: Any
) -> Iterator["subprocess.Popen[bytes]"]:
    """Start a command. It and its children end with the block, or when this process dies."""
    options.setdefault("stdin", subprocess.DEVNULL)
    environment = {**os.environ, "PATH": search_path(), **(env or {})}
    try:
        child = subprocess.Popen(argv, env=environment, start_new_session=True, **options)
    except OSError as error:
        raise CookbookError(
            f"Cannot start {shorten(argv[0])}: {error.strerror}. "
            "`nbhelpers doctor` lists the programs that are needed."
        ) from error
    guard_argv = ["/bin/sh", "-c", _GUARD, str(child.pid)]
    with child, subprocess.Popen(guard_argv, stdin=subprocess.PIPE, start_new_session=True):
        try:
            yield child
        finally:
            with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                os.killpg(child.pid, signal.SIGTERM)
                child.wait(grace_seconds)


def run(
    argv: Argv,
    *,
    timeout: float | None = None,
    log: Path | None = None,
    on_stdout: Callable[[bytes], None] | None = None,
    on_poll: Callable[[int], None] | None = None,
    show: bool = False,
    **options: Any,
) -> Completed:
    """Run a command to its end, and leave its exit code (128 + N after signal N) for the caller.

    `log` gets both streams as they arrive. `on_poll` gets the pid a few times a second. An
    exception from either callback stops the command.
    """
    if show:
        show_command(argv)
    start, polled = time.monotonic(), 0.0
    stdout, stderr = bytearray(), bytearray()
    options |= {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with (
        open(log or os.devnull, "ab", buffering=0) as log_file,
        started(argv, **options) as child,
        selectors.DefaultSelector() as streams,
    ):
        assert child.stdout and child.stderr
        streams.register(child.stdout, selectors.EVENT_READ, stdout)
        streams.register(child.stderr, selectors.EVENT_READ, stderr)
        while streams.get_map() or child.poll() is None:
            had_exited = child.poll() is not None
            ready = streams.select(POLL_SECONDS if streams.get_map() else 0.01)
            for stream, _ in ready:
                chunk = os.read(stream.fd, 65536)
                if not chunk:
                    streams.unregister(stream.fileobj)
                    continue
                stream.data.extend(chunk)
                log_file.write(chunk)
                if on_stdout and stream.data is stdout:
                    on_stdout(chunk)
            if had_exited and not ready:
                break  # a grandchild still holds the pipes
            if on_poll and time.monotonic() - polled >= POLL_SECONDS:
                polled = time.monotonic()
                on_poll(child.pid)
            if timeout is not None and time.monotonic() - start > timeout:
                late = f"{Path(argv[0]).name} was stopped after {timeout:g} seconds."
                raise CookbookError(f"{late} Raise the timeout if it needs longer.")
        code = child.wait()
    texts = (stream.decode(errors="replace") for stream in (stdout, stderr))
    return subprocess.CompletedProcess(argv, code if code >= 0 else 128 - code, *texts)


def follow(
    label: str, argv: Argv, quiet: bool = False, stop: threading.Event | None = None, **options: Any
) -> Completed:
    """`run` under a progress bar, which moves with lines such as Ninja's `[3/40] what it does`."""
    with fraction_bar(label, quiet) as bar:

        def on_stdout(chunk: bytes) -> None:
            for done, total, phase in re.findall(rb"(?m)^\[(\d+)/([1-9]\d*)\] (.{,40})", chunk):
                move_bar(bar, int(done) / int(total), phase.decode(errors="ignore"))

        def on_poll(_pid: int) -> None:
            if stop and stop.is_set():
                raise CookbookError(f"{label} was cancelled.")
            bar.update(0)

        result = run(argv, on_stdout=on_stdout, on_poll=on_poll, **options)
        if result.returncode:
            bar.postfix = "failed"
        else:
            move_bar(bar, 1, "done")
    return result
