"""The one seam for where things run: a target holds files and runs a command."""

import mmap
import platform
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import psutil

from nbhelpers._core import process
from nbhelpers._core.locks import machine_lock
from nbhelpers._core.process import Completed
from nbhelpers.workspace import Json

HOST = "host"
HOT_CELSIUS = 45  # taken for throttling on phones that report no thermal status
CAPPED_SPEED = 0.9  # a cool phone may still keep its last, boost step in reserve


@dataclass(frozen=True)
class Conditions:
    """What a phone says of its own state. None where it is unknown."""

    temperature_c: float | None = None
    thermal_status: int | None = None  # Android's: 0 is none, 1 is light throttling, and so on
    battery_percent: int | None = None
    charging: bool | None = None
    cpu_speed_limit: float | None = None  # the share of its top speed that a core is held to

    @property
    def throttled(self) -> bool:
        if self.cpu_speed_limit is not None and self.cpu_speed_limit < CAPPED_SPEED:
            return True
        if self.thermal_status is None:
            return (self.temperature_c or 0) >= HOT_CELSIUS
        return self.thermal_status > 0


@dataclass(frozen=True)
class Upload:
    path: Path
    sha256: str
    executable: bool = False


class Watch(NamedTuple):
    """How a command is followed. Either callback may raise to stop it."""

    timeout: float
    log: Path  # gets both streams
    on_stdout: Callable[[bytes], None]
    on_poll: Callable[[Callable[[], str]], None]  # gets a function that reads its memory map
    show: bool


class Target(Protocol):
    name: str
    platform: str  # such as android-arm64-v8a or linux-x86_64: what a runner must be built for
    page_bytes: int

    def describe(self) -> Json: ...

    def conditions(self) -> Conditions: ...

    def in_use(self) -> AbstractContextManager[None]:
        """Held while a runner runs."""

    def exclusive(self) -> AbstractContextManager[None]:
        """Held while speed is measured."""

    def put(self, uploads: Sequence[Upload], memory_bytes: float = 0) -> list[str]:
        """Make files available, and return their paths on the target."""

    def scratch(self, files: dict[str, bytes]) -> AbstractContextManager[str]:
        """A folder that holds `files`, for one command."""

    def run(self, argv: Sequence[str], folder: str, watch: Watch) -> Completed:
        """Run a command in `folder`, polling it a few times a second."""

    def fetch(self, path: str, destination: Path) -> bool:
        """Copy a file here; False when it does not exist."""


class Host:
    name = HOST
    platform = f"{platform.system().lower()}-{platform.machine()}"
    page_bytes = mmap.PAGESIZE

    def describe(self) -> Json:
        return {
            "model": "this computer",
            "chip": _processor_name(),
            "abi": self.platform,
            "cores": psutil.cpu_count(),
            "free_memory_bytes": psutil.virtual_memory().available,
        }

    def conditions(self) -> Conditions:
        battery = psutil.sensors_battery()
        if battery is None:
            return Conditions()
        return Conditions(battery_percent=round(battery.percent), charging=battery.power_plugged)

    def in_use(self) -> AbstractContextManager[None]:
        return nullcontext()

    def exclusive(self) -> AbstractContextManager[None]:
        return machine_lock(HOST)

    @staticmethod
    def busy() -> AbstractContextManager[None]:
        """Held by heavy work, which may overlap other such work but not a measurement."""
        return machine_lock(HOST, shared=True)

    def put(self, uploads: Sequence[Upload], memory_bytes: float = 0) -> list[str]:
        return [str(upload.path) for upload in uploads]

    @contextmanager
    def scratch(self, files: dict[str, bytes]) -> Iterator[str]:
        with tempfile.TemporaryDirectory(prefix="nbhelpers-") as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            yield folder

    def run(self, argv: Sequence[str], folder: str, watch: Watch) -> Completed:
        timeout, log, on_stdout, on_poll, show = watch

        def poll(pid: int) -> None:
            on_poll(lambda: _read_proc(f"{pid}/maps"))

        return process.run(
            argv, cwd=folder, timeout=timeout, log=log, on_stdout=on_stdout, on_poll=poll, show=show
        )

    def fetch(self, path: str, destination: Path) -> bool:
        return Path(path).is_file() and bool(shutil.move(path, destination))


def _read_proc(name: str) -> str:
    """Empty for a process that has ended, and on macOS."""
    with suppress(OSError):
        return Path("/proc", name).read_text(errors="replace")
    return ""


def _processor_name() -> str:
    match = re.search(r"^model name\s*: (.+)", _read_proc("cpuinfo"), re.MULTILINE)
    return match[1] if match else platform.processor() or platform.machine()
