"""The kernel that headless runs use."""

import os
import subprocess
import sys
from typing import Any, Self

from jupyter_client.asynchronous.client import AsyncKernelClient
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync

from nbhelpers._core.console import TERMINAL_VARIABLE

# Neither leaves a name among a notebook's variables.
FIRST_LINE = "__import__('nbhelpers')._core.collect_garbage_rarely()"
# What outlives a reset is imported modules, in which the next reset need not look for garbage.
BETWEEN_NOTEBOOKS = "get_ipython().reset(); __import__('gc').freeze()"


class _KeptClient(AsyncKernelClient):
    """Stays connected from one notebook to the next."""

    _is_ready = False

    def start_channels(self, *channels: Any, **named: Any) -> None:
        if not self._is_ready:
            super().start_channels(*channels, **named)

    async def wait_for_ready(self, timeout: float | None = None) -> None:
        if not self._is_ready:
            await super().wait_for_ready(timeout)
            self._is_ready = True


class ThisPython(AsyncKernelManager):
    """This interpreter, whatever kernel called `python3` the user has installed elsewhere.

    A `with` block starts it at once. It can then run several notebooks, which spares each the
    same imports.
    """

    _client: Any = None

    def __enter__(self) -> Self:
        arguments = ["--HistoryManager.enabled=False", f"--IPKernelApp.exec_lines={FIRST_LINE}"]
        run_sync(self.start_kernel)(extra_arguments=arguments)
        return self

    def __exit__(self, *_: object) -> None:
        if self.has_kernel:
            run_sync(self.shutdown_kernel)()
        if self._client:
            self._client.stop_channels()

    def client(self, **options: Any) -> Any:
        """Each notebook asks for one, and finds none of the last notebook's variables."""
        if self._client:
            self._client.execute(BETWEEN_NOTEBOOKS, silent=True)
        else:
            self.client_factory = _KeptClient
            self._client = super().client(**options)
        return self._client

    @property
    def kernel_spec(self) -> KernelSpec:
        """The command that starts a kernel in this interpreter."""
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return KernelSpec(argv=argv, language="python", display_name="Python 3")

    async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
        """Start it with a descriptor of our terminal, to which it writes status lines."""
        # The notebook keeps what the kernel prints; its echo would only clutter the terminal.
        options |= {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with open(os.dup(1), "wb") as terminal:
            env = {**os.environ, TERMINAL_VARIABLE: str(terminal.fileno())}
            await super().start_kernel(**options | {"env": env, "pass_fds": [terminal.fileno()]})
