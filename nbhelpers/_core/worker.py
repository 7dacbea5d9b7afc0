"""Call a function in a process of its own.

That keeps torch's memory, upstream's warnings and any crash out of the notebook's kernel. A job
returns what JSON can hold, and reports progress with `advance`. It imports torch in its body.
"""

import json
import os
import re
import resource
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import cloudpickle

from nbhelpers._core import process
from nbhelpers._core.console import shorten
from nbhelpers._core.errors import CookbookError
from nbhelpers._core.imports import collect_garbage_rarely
from nbhelpers._core.progress import printing_progress
from nbhelpers._core.textfile import Json

REFUSED = 65  # the exit code of a job that raised a CookbookError
OUT_OF_MEMORY_SIGNS = ("MemoryError", "can't allocate memory", "bad_alloc", "Cannot allocate")


def call(label: str, job: Callable[[], Json | None], log: Path, **options: Any) -> Json:
    """Run `job`, and add `seconds` and `peak_rss_mib` to its result. `options` go to `follow`."""
    start = time.monotonic()
    # The job may hold a user's text. A file with no name is gone however this process ends.
    with tempfile.TemporaryFile(dir=log.parent) as exchange:
        _replace(exchange, cloudpickle.dumps(job))
        # The log's name only tells workers apart in a list of processes.
        argv = process.python_module(__name__, str(exchange.fileno()), log.name)
        ended = process.follow(label, argv, log=log, pass_fds=[exchange.fileno()], **options)
        outcome = _content(exchange)
    if ended.returncode:
        cause = outcome.decode() if ended.returncode == REFUSED else _cause(label, ended)
        raise CookbookError(f"{cause}\nLog: {shorten(log)}")
    return {**json.loads(outcome), "seconds": round(time.monotonic() - start, 1)}


def _replace(exchange: IO[bytes], content: bytes) -> None:
    exchange.seek(0)
    exchange.truncate()
    exchange.write(content)
    exchange.flush()


def _content(exchange: IO[bytes]) -> bytes:
    exchange.seek(0)
    return exchange.read()


def _cause(label: str, ended: process.Completed) -> str:
    killed = ended.returncode == 128 + signal.SIGKILL
    if killed or any(sign in ended.stderr for sign in OUT_OF_MEMORY_SIGNS):
        how = "was killed, most likely for running out" if killed else "ran out"
        return (
            f"{label} {how} of memory. Close other programs, export one back end at a time "
            "(the parameter `backends`), or choose a smaller model."
        )
    last_line = ended.stderr.strip().rpartition("\n")[2]
    return f"{label} failed with exit code {ended.returncode}: {shorten(last_line)}"


def peak_rss_mib() -> float:
    """The most memory that this process has held."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    # Linux's getrusage would count the parent's peak too.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**10


def main(exchange: IO[bytes]) -> None:
    """Run the job that `exchange` holds, and put its outcome there."""
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # spares torch millions of page faults
    os.environ["PYTORCH_ENABLE_MPS_FALLBACK"] = "1"  # Apple's GPU lacks a few operators
    collect_garbage_rarely()
    try:
        with printing_progress():
            result = cloudpickle.loads(_content(exchange))() or {}
    except CookbookError as error:
        _replace(exchange, str(error).encode())
        sys.exit(REFUSED)
    _replace(exchange, json.dumps({**result, "peak_rss_mib": round(peak_rss_mib())}).encode())
    sys.stdout.flush()
    os._exit(0)  # tearing down a traced graph takes seconds


if __name__ == "__main__":
    main(os.fdopen(int(sys.argv[1]), "r+b"))
