"""An Android phone as a target, over adb."""

import os
import shlex
import socket
import struct
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import adbutils
from tqdm.utils import CallbackIOWrapper

from nbhelpers._core.console import Progress, show_command, size_text
from nbhelpers._core.errors import CookbookError
from nbhelpers._core.locks import machine_lock
from nbhelpers._core.process import POLL_SECONDS, Completed
from nbhelpers.target import adb, android
from nbhelpers.target.base import Conditions, Upload, Watch
from nbhelpers.workspace import Json, digest, file_sha256, safe_name

FOLDER = "/data/local/tmp/nbhelpers"
# Marks our unfinished files, since a class may share a phone over Wi-Fi.
OWNER = digest([socket.gethostname(), os.getuid()])[:6]
DISK_MARGIN_BYTES = 5_000_000
STDOUT, STDERR, EXIT = 1, 2, 3  # the frames of adb's shell protocol


class PhoneLost(CookbookError):
    pass


class Phone:
    def __init__(self, wanted: str) -> None:
        self._device = adb.find(wanted)
        self.name: str = self._device.serial or wanted
        self._properties = android.properties(self.shell("getprop").text)
        self.platform = f"android-{self._properties.get('ro.product.cpu.abi')}"
        self.page_bytes = int(self.shell("getconf PAGE_SIZE").text.strip() or 4096)
        self._verified: set[str] = set()

    def describe(self) -> Json:
        def joined(*names: str) -> str:
            return " ".join(filter(None, map(self._properties.get, names)))

        vkjson = self.shell("cmd gpu vkjson").text
        drivers = self.shell("ls /vendor/lib64/hw/vulkan.*.so").text.split()
        return {
            "model": joined("ro.product.manufacturer", "ro.product.model"),
            "chip": joined("ro.soc.manufacturer", "ro.soc.model") or joined("ro.board.platform"),
            "abi": joined("ro.product.cpu.abi"),
            "android": joined("ro.build.version.release"),
            "api_level": int(joined("ro.build.version.sdk") or 0),
            "gpu": android.gpu(vkjson, self.shell("dumpsys SurfaceFlinger").text),
            "vulkan_driver": ", ".join(Path(driver).name for driver in drivers) or None,
            "free_memory_bytes": self._free_memory(),
            "free_disk_bytes": self._free_disk(),
        }

    def conditions(self) -> Conditions:
        thermal, battery = (self.shell(f"dumpsys {s}").text for s in ("thermalservice", "battery"))
        return android.conditions(thermal, battery, self.shell(android.READ_CORE_SPEEDS).text)

    def exclusive(self) -> AbstractContextManager[None]:
        # One phone has two names when it is on both USB and Wi-Fi.
        return machine_lock(self._properties.get("ro.serialno") or self.name)

    in_use = exclusive

    def put(self, uploads: Sequence[Upload], memory_bytes: float = 0) -> list[str]:
        paths = [f"{FOLDER}/{u.sha256[:12]}-{safe_name(u.path.name)}" for u in uploads]
        with self.exclusive():
            # Under the lock, any of these is the remains of a run that was cut short.
            self.shell(
                f"mkdir -p {FOLDER}; rm -rf {FOLDER}/*.{OWNER}.partial {FOLDER}/job-{OWNER}-*"
            )
            pairs = zip(uploads, paths, strict=True)
            missing = [(u, path) for u, path in pairs if not self._holds(path, u.sha256)]
            self._require_room(sum(u.path.stat().st_size for u, _ in missing), memory_bytes)
            for upload, path in missing:
                self._push(upload, path)
        return paths

    @contextmanager
    def scratch(self, files: dict[str, bytes]) -> Iterator[str]:
        folder = f"{FOLDER}/job-{OWNER}-{uuid.uuid4().hex[:8]}"
        try:
            self.shell(f"mkdir -p {folder}")
            for name, content in files.items():
                with self._transfer(name):
                    self._device.sync.push(content, f"{folder}/{name}")
            yield folder
        finally:
            with suppress(PhoneLost):
                self.shell(f"rm -rf {folder}")

    def run(self, argv: Sequence[str], folder: str, watch: Watch) -> Completed:
        if watch.show:
            show_command(argv, prefix=f"{self.name} $")

        def poll() -> None:
            watch.on_poll(lambda: self.shell(f"cat /proc/$(cat {folder}/pid)/maps").text)

        command = f"cd {folder} && echo $$ > pid && exec {shlex.join(argv)}"
        with watch.log.open("ab", buffering=0) as file:
            try:
                result = self.shell(command, watch.timeout, watch.on_stdout, poll, file)
            except BaseException as error:
                # Closing the socket sends only SIGHUP, which a process stuck in a driver outlives.
                with suppress(CookbookError):
                    self.shell(f"kill -9 $(cat {folder}/pid)", timeout=10)
                    if isinstance(error, CookbookError):
                        file.write(self._logcat_about(folder))
                raise
            if result.exit_code == 0:
                return result
            time.sleep(1 if result.exit_code > 128 else 0)  # the tombstone follows the death
            file.write(addendum := self._logcat_about(folder))
        return Completed(result.exit_code, result.stdout, result.stderr + addendum)

    def _logcat_about(self, folder: str) -> bytes:
        pid = self.shell(f"cat {folder}/pid").text.strip()
        logcat = self.shell("logcat -d -v threadtime -b main -b system -b crash -t 2000").text
        lines = android.crash_lines(logcat, pid) if pid else []
        return "".join(f"\nlogcat: {line}" for line in lines).encode()

    def fetch(self, path: str, destination: Path) -> bool:
        if (expected := self._sha256(path)) is None:
            return False
        with destination.open("wb") as file, self._transfer(Path(path).name):
            file.writelines(self._device.sync.iter_content(path))
        if file_sha256(destination) != expected:
            raise CookbookError(f"{Path(path).name} was damaged on its way here. Run again.")
        return True

    def clean(self) -> int:
        """Delete our folder, and nothing else. Returns the bytes that it held."""
        with self.exclusive():
            show_command(["rm", "-rf", FOLDER], prefix=f"{self.name} $")
            usage = self.shell(f"du -sk {FOLDER}; rm -rf {FOLDER}").text.split()
        return int(usage[0]) * 1024 if usage else 0

    def shell(
        self,
        command: str,
        timeout: float = adb.STALL_SECONDS,
        on_stdout: Callable[[bytes], None] = lambda chunk: None,
        on_poll: Callable[[], None] = lambda: None,
        log: BinaryIO | None = None,
    ) -> Completed:
        """adbutils' `shell2`, but streaming, and with a limit on the whole time, not idle time."""
        streams = {STDOUT: bytearray(), STDERR: bytearray()}
        for kind, payload in self._frames(command, timeout):
            if kind == EXIT:
                return Completed(payload[0], bytes(streams[STDOUT]), bytes(streams[STDERR]))
            if kind is None:
                on_poll()
            elif kind in streams:
                streams[kind] += payload
                if log:
                    log.write(payload)
            if kind == STDOUT:
                on_stdout(payload)
        raise self._lost("a command")

    def _frames(self, command: str, timeout: float) -> Iterator[tuple[int | None, bytes]]:
        """The command's frames, and an empty one a few times a second. Ends if the phone goes."""
        start = polled = time.monotonic()
        pending = b""
        with suppress(adbutils.AdbError, OSError), self._device.open_transport() as connection:
            connection.send_command(f"shell,v2,raw:{command}")
            connection.check_okay()
            connection.conn.settimeout(POLL_SECONDS)
            while time.monotonic() - start < timeout:
                with suppress(TimeoutError):
                    if not (chunk := connection.conn.recv(65536)):
                        return
                    pending += chunk
                while len(pending) >= 5:
                    kind, size = struct.unpack_from("<BI", pending)
                    if len(pending) < 5 + size:
                        break
                    yield kind, pending[5 : 5 + size]
                    pending = pending[5 + size :]
                if time.monotonic() - polled >= POLL_SECONDS:
                    yield None, b""
                    polled = time.monotonic()
            raise CookbookError(
                f"The command on {self.name} was stopped after {timeout:g} seconds. "
                "Raise the timeout if it needs longer."
            )

    def _push(self, upload: Upload, path: str) -> None:
        size, partial = upload.path.stat().st_size, f"{path}.{OWNER}.partial"
        show_command(["adb", "-s", self.name, "push", upload.path, path])
        try:
            bar = Progress(total=size, desc=upload.path.name, unit="B", unit_scale=True)
            with upload.path.open("rb") as file, bar, self._transfer(upload.path.name):
                self._device.sync.push(CallbackIOWrapper(bar.update, file), partial)
            if self._sha256(partial) != upload.sha256:
                raise CookbookError(
                    f"{upload.path.name} arrived damaged on {self.name}. Try another cable."
                )
            mode = "755" if upload.executable else "644"
            moved = self.shell(f"chmod {mode} {partial} && mv -f {partial} {path}")
            if moved.exit_code:
                raise CookbookError(f"{self.name} refused: {moved.stderr.decode(errors='replace')}")
            self._verified.add(path)
        finally:
            with suppress(PhoneLost):
                self.shell(f"rm -f {partial}")

    @contextmanager
    def _transfer(self, name: str) -> Iterator[None]:
        """Name the cause of a failed transfer, which adbutils' exceptions do not."""
        try:
            yield
        except (adbutils.AdbError, EOFError, ConnectionError, BlockingIOError) as error:
            try:
                free = self._free_disk() or 0
            except PhoneLost:
                raise self._lost(f"the transfer of {name}") from error
            raise CookbookError(
                f"The transfer of {name} failed, most likely because the disk of {self.name} "
                f"filled up ({size_text(free)} is free without it). Free some space, or run "
                f"`nbhelpers clean --target {self.name}`."
            ) from error

    def _lost(self, during: str) -> PhoneLost:
        return PhoneLost(
            f"The phone {self.name} was lost during {during}. Reconnect it and run again: "
            "files that arrived whole are not sent twice."
        )

    def _holds(self, path: str, sha256: str) -> bool:
        if path in self._verified:
            return self.shell(f"test -f {path}").exit_code == 0
        if held := self._sha256(path) == sha256:
            self._verified.add(path)
        return held

    def _sha256(self, path: str) -> str | None:
        result = self.shell(f"sha256sum {shlex.quote(path)}", timeout=900)
        return result.text.split()[0] if result.exit_code == 0 else None

    def _free_disk(self) -> int | None:
        return android.free_disk_bytes(self.shell("df -k /data/local/tmp").text)

    def _free_memory(self) -> int | None:
        return android.available_memory_bytes(self.shell("cat /proc/meminfo").text)

    def _require_room(self, disk_bytes: int, memory_bytes: float) -> None:
        disk, memory = self._free_disk(), self._free_memory()
        if disk_bytes and disk is not None and disk < disk_bytes + DISK_MARGIN_BYTES:
            raise CookbookError(
                f"The disk of {self.name} has {size_text(disk)} free, and the files need "
                f"{size_text(disk_bytes + DISK_MARGIN_BYTES)}. Free some space, or run "
                f"`nbhelpers clean --target {self.name}`."
            )
        if memory is not None and memory < memory_bytes:
            raise CookbookError(
                f"{self.name} has {size_text(memory)} of memory free, and this program needs at "
                f"least {size_text(memory_bytes)}. Close apps or restart the phone, or export "
                "with a shorter context or a smaller model."
            )
