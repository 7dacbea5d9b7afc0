"""Commands on this computer: shown, logged, limited in time, and never left behind."""

import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbhelpers._core.console import shorten, show_command
from nbhelpers._core.errors import CookbookError

Argv = Sequence[str | Path]
POLL_SECONDS = 0.2
STOP_GRACE_SECONDS = 5.0

# The guard's stdin closes when we die, even by SIGKILL. Unlike prctl, this works on macOS and
# reaches grandchildren.
_GUARD = 'read -r _; kill -KILL "-$0" 2>/dev/null'


@dataclass(frozen=True)
class Completed:
    exit_code: int  # 128 + N after signal N, as shells report it
    stdout: bytes
    stderr: bytes

    @property
    def text(self) -> str:
        return self.stdout.decode(errors="replace")


def python_module(module: str, *arguments: str | Path) -> list[str]:
    """The command for one of our modules, which a file in the current folder cannot shadow."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def search_path() -> str:
    """PATH with this environment's programs first, whether or not it was activated."""
    return os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])


@contextmanager
def started(
    argv: Argv,
    *,
    env: Mapping[str, str] | None = None,
    grace_seconds: float = STOP_GRACE_SECONDS,
    **popen_options: Any,
) -> Iterator["subprocess.Popen[bytes]"]:
    """Start a command. It and its children end with the block, or when this process dies."""
    popen_options.setdefault("stdin", subprocess.DEVNULL)
    environment = {**os.environ, "PATH": search_path(), **(env or {})}
    try:
        child = subprocess.Popen(argv, env=environment, start_new_session=True, **popen_options)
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
    cwd: str | Path | None = None,
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
    log: Path | None = None,
    on_stdout: Callable[[bytes], None] | None = None,
    on_poll: Callable[[int], None] | None = None,
    show: bool = True,
) -> Completed:
    """Run a command to its end, and leave its exit code for the caller to judge.

    `log` gets both streams as they arrive. `on_poll` gets the pid a few times a second. An
    exception from either callback stops the command.
    """
    if show:
        show_command(argv)
    start, polled = time.monotonic(), 0.0
    stdout, stderr = bytearray(), bytearray()
    with ExitStack() as stack:
        log_file = stack.enter_context(log.open("ab", buffering=0)) if log else None
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        child = stack.enter_context(started(argv, cwd=cwd, env=env, **pipes))
        assert child.stdout and child.stderr
        streams = stack.enter_context(selectors.DefaultSelector())
        streams.register(child.stdout, selectors.EVENT_READ, stdout)
        streams.register(child.stderr, selectors.EVENT_READ, stderr)
        while streams.get_map() or child.poll() is None:
            had_exited = child.poll() is not None
            ready = streams.select(POLL_SECONDS if streams.get_map() else 0.01)
            for stream, _ in ready:
                if not (chunk := os.read(stream.fd, 65536)):
                    streams.unregister(stream.fileobj)
                    continue
                stream.data.extend(chunk)
                if log_file:
                    log_file.write(chunk)
                if on_stdout and stream.data is stdout:
                    on_stdout(chunk)
            if had_exited and not ready:
                break  # a grandchild still holds the pipes
            if on_poll and time.monotonic() - polled >= POLL_SECONDS:
                polled = time.monotonic()
                on_poll(child.pid)
            if timeout is not None and time.monotonic() - start > timeout:
                raise CookbookError(
                    f"{shorten(argv[0])} was stopped after {timeout:g} seconds. "
                    "Raise the timeout if it needs longer."
                )
        code = child.wait()
    return Completed(code if code >= 0 else 128 - code, bytes(stdout), bytes(stderr))
