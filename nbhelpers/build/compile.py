"""Run a build's CMake commands, with progress, and name the first real error."""

import re
from pathlib import Path

import psutil

from nbhelpers._core import process
from nbhelpers._core.console import Progress, shorten
from nbhelpers._core.errors import CookbookError, without_colour

BYTES_PER_JOB = 2e9
_ERROR = re.compile(
    r"^CMake Error|(?:^|: )(?:fatal )?error:|undefined (?:reference|symbol)|^\w+Error: "
    r"|Killed signal|No space left"
)


def default_jobs() -> int:
    """As many compilers as there are cores, unless memory runs out first."""
    fit = int(psutil.virtual_memory().available // BYTES_PER_JOB)
    return max(1, min(psutil.cpu_count() or 1, fit))


def first_error(output: str) -> str:
    """The first error with the lines that explain it. Later errors mostly follow from it."""
    lines = [line for line in without_colour(output).splitlines() if line.strip()]
    start = next((i for i, line in enumerate(lines) if _ERROR.search(line)), max(len(lines) - 4, 0))
    return "\n".join(line[:300] for line in lines[start : start + 4])


def run_commands(label: str, commands: list[list[str]], log: Path, jobs: int) -> None:
    # As variables, these also reach the builds that ExecuTorch's build starts.
    env = {"CMAKE_BUILD_PARALLEL_LEVEL": str(jobs), "CMAKE_POLICY_VERSION_MINIMUM": "3.5"}
    for argv in commands:
        action = "compiling" if "--build" in argv else "configuring"
        with Progress(desc=f"{label}: {action}", unit=" steps") as bar:

            def on_stdout(chunk: bytes, bar: Progress = bar) -> None:
                for done, total in re.findall(rb"^\[(\d+)/(\d+)\]", chunk, re.MULTILINE)[-1:]:
                    bar.total = int(total)
                    bar.update(int(done) - bar.n)

            before = log.stat().st_size if log.exists() else 0
            result = process.run(argv, env=env, log=log, on_stdout=on_stdout)
        if result.exit_code:
            error = first_error(log.read_bytes()[before:].decode(errors="replace"))
            hint = " A compiler was killed: set jobs to 1." if "Killed" in error else ""
            raise CookbookError(
                f"The build failed while {action}. Its first error:\n{shorten(error)}\n"
                f"Mend that and run again; what is compiled is kept.{hint}\nLog: {shorten(log)}"
            )
