"""Call one of our functions in a process of its own.

That keeps torch's memory, upstream's warnings and any crash out of the notebook's kernel. The
job is pickled, so it is a module's function, or a `partial` of one. It returns what JSON can
hold, and reports progress with `advance`. A job that needs torch imports it in its body.
"""

import gc
import json
import os
import pickle
import re
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from nbhelpers._core import process
from nbhelpers._core.console import Progress, shorten
from nbhelpers._core.errors import CookbookError

Json = dict[str, Any]
Job = Callable[[], Json | None]

BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar:20}| {elapsed}{postfix}"
OUT_OF_MEMORY_SIGNS = (b"MemoryError", b"can't allocate memory", b"bad_alloc", b"Cannot allocate")
_START = f"import sys, {__name__} as worker; worker.main(sys.argv[1])"
_MESSAGE_MARK = b"nbhelpers-worker "


class Cancelled(Exception):
    """The caller no longer wants the result."""


def call(
    label: str,
    job: Job,
    log: Path,
    *,
    env: Mapping[str, str] | None = None,
    cancel: threading.Event | None = None,
    quiet: bool = False,
) -> Json:
    """Run `job`, and add `seconds` and `peak_rss_mib` to its result."""
    job_file, start = log.with_suffix(".job"), time.monotonic()
    job_file.write_bytes(pickle.dumps(job))
    outcome: Json = {}
    unfinished = b""

    with Progress(total=1.0, desc=label, miniters=0, bar_format=BAR_FORMAT, disable=quiet) as bar:

        def on_stdout(chunk: bytes) -> None:
            nonlocal unfinished
            *lines, unfinished = (unfinished + chunk).split(b"\n")
            for line in lines:
                if line.startswith(_MESSAGE_MARK):
                    outcome.update(json.loads(line.removeprefix(_MESSAGE_MARK)))

        def on_poll(_pid: int) -> None:
            if cancel and cancel.is_set():
                raise Cancelled
            bar.set_postfix_str(outcome.get("phase", "starting"), refresh=False)
            bar.update(outcome.get("fraction", 0.0) - bar.n)

        env = {"THP_MEM_ALLOC_ENABLE": "1", **(env or {})}  # spares torch millions of page faults
        env["PYTORCH_ENABLE_MPS_FALLBACK"] = "1"  # Apple's GPU lacks a few operators
        argv = [sys.executable, "-P", "-c", _START, str(job_file)]
        result = process.run(
            argv, env=env, log=log, on_stdout=on_stdout, on_poll=on_poll, show=False
        )
        if "result" in outcome:
            bar.n = 1.0
            bar.set_postfix_str("done")
    if "result" not in outcome:
        raise CookbookError(f"{_cause(label, result, outcome)}\nLog: {shorten(log)}")
    job_file.unlink()
    return {**outcome["result"], "seconds": round(time.monotonic() - start, 1)}


def _cause(label: str, result: process.Completed, outcome: Json) -> str:
    if "error" in outcome:
        return outcome["error"]
    killed = result.exit_code == 128 + signal.SIGKILL
    if killed or any(sign in result.stderr for sign in OUT_OF_MEMORY_SIGNS):
        how = "was killed, most likely for running out" if killed else "ran out"
        return (
            f"{label} {how} of memory. Close other programs, export one back end at a time "
            "(the parameter `backends`), or choose a smaller model."
        )
    last_lines = result.stderr.decode(errors="replace").strip().splitlines()[-1:]
    return f"{label} failed with exit code {result.exit_code}: {shorten(''.join(last_lines))}"


def advance(fraction: float, phase: str) -> None:
    _send(fraction=min(fraction, 1.0), phase=phase)


def peak_rss_mib() -> float:
    status = Path("/proc/self/status")  # Linux's getrusage would count the parent's peak too
    if status.exists() and (own := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        return int(own[1]) / 2**10
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2**20 if sys.platform == "darwin" else peak / 2**10


def _send(**message: Any) -> None:
    print(f"\n{_MESSAGE_MARK.decode()}{json.dumps(message)}", flush=True)


def main(job_file: str) -> None:
    gc.set_threshold(200_000, 50, 100)  # imports and graphs are millions of objects that stay alive
    try:
        result = pickle.loads(Path(job_file).read_bytes())()
    except CookbookError as error:
        _send(error=str(error))
        sys.exit(1)
    _send(result={**(result or {}), "peak_rss_mib": round(peak_rss_mib())})
    os._exit(0)  # tearing down a traced graph takes seconds
