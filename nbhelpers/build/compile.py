"""Run a build's CMake commands, with progress, and name the first real error."""

import re
from pathlib import Path

import psutil

from nbhelpers._core import CookbookError, process, shorten, without_colour

BYTES_PER_JOB = 2e9
_ERROR = re.compile(
    r"^CMake Error|(?:^|: )(?:fatal )?error:|undefined (?:reference|symbol)|^\w+Error: "
    r"|Killed signal|No space left"
)


def first_error(output: str) -> str:
    """The first error with the lines that explain it. Later errors mostly follow from it."""
    lines = [line for line in without_colour(output).splitlines() if line.strip()]
    start = next((i for i, line in enumerate(lines) if _ERROR.search(line)), max(len(lines) - 4, 0))
    return "\n".join(line[:300] for line in lines[start : start + 4])


def run_commands(label: str, commands: list[list[str]], log: Path, jobs: int) -> None:
    # As many compilers as there are cores, unless memory runs out first.
    fit = min(psutil.cpu_count() or 1, int(psutil.virtual_memory().available // BYTES_PER_JOB))
    # As variables, these also reach the builds that ExecuTorch's build starts.
    env = {"CMAKE_BUILD_PARALLEL_LEVEL": str(jobs or fit or 1)}
    env["CMAKE_POLICY_VERSION_MINIMUM"] = "3.5"
    for argv in commands:
        action = "compiling" if "--build" in argv else "configuring"
        result = process.follow(f"{label}: {action}", argv, env=env, log=log, show=True)
        if result.returncode:
            error = first_error(result.stdout + result.stderr)
            hint = " A compiler was killed: set jobs to 1." if "Killed" in error else ""
            raise CookbookError(
                f"The build failed while {action}. Its first error:\n{shorten(error)}\n"
                f"Mend that and run again; what is compiled is kept.{hint}\nLog: {shorten(log)}"
            )
