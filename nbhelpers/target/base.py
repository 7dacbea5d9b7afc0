"""The one seam for where things run: a target holds files and runs a command."""

import hashlib
import mmap
import platform
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NotRequired, Protocol, TypedDict

import psutil

from nbhelpers._core import host_cores, process
from nbhelpers._core.process import Completed

HOST = "host"
DUMP_FILE = "run.etdump"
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
        """Whether heat, or a cap on its cores, is slowing it down."""
        if self.cpu_speed_limit is not None and self.cpu_speed_limit < CAPPED_SPEED:
            return True
        if self.thermal_status is None:
            return (self.temperature_c or 0) >= HOT_CELSIUS
        return self.thermal_status > 0


class Description(TypedDict):
    """What a target is, and how much room it has. None where it does not say."""

    model: str
    chip: str
    abi: str
    free_memory_bytes: int | None
    cores: NotRequired[int | None]  # only the host's
    android: NotRequired[str]  # this and the rest are only a phone's
    api_level: NotRequired[int]
    gpu: NotRequired[str | None]
    vulkan_driver: NotRequired[str | None]
    free_disk_bytes: NotRequired[int | None]


class Target(Protocol):
    """A place to run a runner: the host, or a phone."""

    name: str
    platform: str  # such as android-arm64-v8a or linux-x86_64: what a runner must be built for
    page_bytes: int

    def describe(self) -> Description:
        """What it is, and how much room it has now."""

    def conditions(self) -> Conditions:
        """Its temperature and power, now."""

    def awake(self) -> AbstractContextManager[None]:
        """Keep its screen on while speed is measured, and restore the setting. Takes no lock."""

    def exclusive(self) -> AbstractContextManager[None]:
        """Held while speed is measured."""

    def put(self, files: Sequence[Path], memory_bytes: float = 0) -> list[str]:
        """Make files available, and return their paths on the target."""

    def run(self, argv: Sequence[str], folder: Path, watch: Watch, **options: Any) -> Completed:
        """`process.run` among the files of `folder`, to which the command may add `DUMP_FILE`."""


class Host:
    """This computer as a target."""

    name = HOST
    platform = f"{platform.system().lower()}-{platform.machine()}"
    page_bytes = mmap.PAGESIZE

    def describe(self) -> Description:
        """Its processor and its free memory."""
        return {
            "model": "this computer",
            "chip": _processor_name(),
            "abi": self.platform,
            "cores": psutil.cpu_count(),
            "free_memory_bytes": psutil.virtual_memory().available,
        }

    def conditions(self) -> Conditions:
        """Its battery, if it has one."""
        battery = psutil.sensors_battery()
        if battery is None:
            return Conditions()
        return Conditions(battery_percent=round(battery.percent), charging=battery.power_plugged)

    def awake(self) -> AbstractContextManager[None]:
        """Nothing to do: a computer's speed does not depend on its screen."""
        return nullcontext()

    def exclusive(self) -> AbstractContextManager[None]:
        """Wait for the cookbook's other heavy work, and keep more from starting."""
        return host_cores(shared=False)

    def put(self, files: Sequence[Path], memory_bytes: float = 0) -> list[str]:
        """The files' own paths, since they are here already."""
        return [str(file) for file in files]

    def run(self, argv: Sequence[str], folder: Path, watch: Watch, **options: Any) -> Completed:
        """Run a command in `folder`, and let `watch` read its memory map meanwhile."""
        options["on_poll"] = lambda pid: watch(partial(_read_proc, f"{pid}/maps"))
        return process.run(argv, cwd=folder, **options)


def device_name(target: Target) -> str:
    """What results call a target: a phone's maker and model, or this computer's processor."""
    description = target.describe()
    return description["chip"] if target.name == HOST else description["model"]


def public_name(target_name: str) -> str:
    """A name to hand round. It tells phones apart, and is too short to give a serial away."""
    if target_name in (HOST, "phone", "") or re.fullmatch(r"phone-[0-9a-f]{4}", target_name):
        return target_name
    return f"phone-{hashlib.sha256(target_name.encode()).hexdigest()[:4]}"


def _read_proc(name: str) -> str:
    """Empty for a process that has ended, and on macOS."""
    with suppress(OSError):
        return Path("/proc", name).read_text(errors="replace")
    return ""


def _processor_name() -> str:
    match = re.search(r"^model name\s*: (.+)", _read_proc("cpuinfo"), re.MULTILINE)
    return match[1] if match else platform.processor() or platform.machine()
