"""The one seam for where things run: a target holds files and runs a command."""

import mmap
import platform
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import psutil

from nbhelpers._core import Json, host_cores, process
from nbhelpers._core.process import Completed

HOST, DUMP_FILE = "host", "run.etdump"
Watch = Callable[[Callable[[], str]], None]  # is polled with a function that reads the memory map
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


class Target(Protocol):
    name: str
    platform: str  # such as android-arm64-v8a or linux-x86_64: what a runner must be built for
    page_bytes: int

    def describe(self) -> Json: ...

    def conditions(self) -> Conditions: ...

    def exclusive(self) -> AbstractContextManager[None]:
        """Held while speed is measured."""

    def put(self, files: Sequence[Path], memory_bytes: float = 0) -> list[str]:
        """Make files available, and return their paths on the target."""

    def run(self, argv: Sequence[str], folder: Path, watch: Watch, **options: Any) -> Completed:
        """`process.run` among the files of `folder`, to which the command may add `DUMP_FILE`."""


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

    def exclusive(self) -> AbstractContextManager[None]:
        return host_cores(shared=False)

    def put(self, files: Sequence[Path], memory_bytes: float = 0) -> list[str]:
        return [str(file) for file in files]

    def run(self, argv: Sequence[str], folder: Path, watch: Watch, **options: Any) -> Completed:
        options["on_poll"] = lambda pid: watch(partial(_read_proc, f"{pid}/maps"))
        return process.run(argv, cwd=folder, **options)


def _read_proc(name: str) -> str:
    """Empty for a process that has ended, and on macOS."""
    with suppress(OSError):
        return Path("/proc", name).read_text(errors="replace")
    return ""


def _processor_name() -> str:
    match = re.search(r"^model name\s*: (.+)", _read_proc("cpuinfo"), re.MULTILINE)
    return match[1] if match else platform.processor() or platform.machine()
