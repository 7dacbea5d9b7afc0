"""Start a server on loopback, wait until it answers or say why it died, and stop it."""

import socket
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import httpx

from nbhelpers._core import CookbookError, Progress, process, shorten, show_command

LOOPBACK = "127.0.0.1"
STOP_GRACE_SECONDS = 30  # vLLM takes a while to release a card
_STARTED = ExitStack()


def free_port(wanted: int = 0) -> int:
    """`wanted` if nothing listens there, or any free port for 0."""
    try:
        with socket.create_server((LOOPBACK, wanted)) as probe:
            return probe.getsockname()[1]
    except OSError as error:
        raise CookbookError(f"Port {wanted} is taken. Set port to 0 for any free one.") from error


def stop_servers() -> None:
    """Stop every server that this process has started."""
    _STARTED.close()


class Server:
    """A running server. It also ends when this process does, however that happens."""

    def __init__(
        self, argv: process.Argv, port: int, log: Path, timeout: float = 600, **options: Any
    ) -> None:
        self.base_url, self.log = f"http://{LOOPBACK}:{free_port(port)}/v1", log
        show_command(argv)
        with ExitStack() as stack, log.open("ab") as output:
            options |= {"grace_seconds": STOP_GRACE_SECONDS, "stdout": output, "stderr": output}
            self.process = stack.enter_context(process.started(argv, **options))
            self._wait_until_ready(timeout)
            self.stop = _STARTED.enter_context(stack.pop_all()).close

    def _wait_until_ready(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        with Progress(desc="Waiting for the server", bar_format="{desc} {elapsed}") as bar:
            while (code := self.process.poll()) is None and time.monotonic() < deadline:
                with suppress(httpx.TransportError):
                    reply = httpx.get(f"{self.base_url}/models", timeout=2, trust_env=False)
                    if reply.status_code in (200, 401):  # 401 is a ready server that wants its key
                        return
                time.sleep(0.3)
                bar.update()
        late = f"was not ready after {timeout:g} seconds"
        what = late if code is None else f"exited with code {code}"
        last_lines = "\n".join(self.log.read_text(errors="replace").strip().splitlines()[-6:])
        raise CookbookError(
            f"The server {what}. Its last words:\n{shorten(last_lines)}\nLog: {shorten(self.log)}"
        )
