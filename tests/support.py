"""Helpers that many test files share."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import psutil
import pytest

from nbhelpers.notes import notebook_path

ROOT = Path(__file__).parents[1]
CAPTURES = ROOT / "tests" / "captures"
TEST_PROGRAMS = Path(sys.prefix) / "test-programs"  # where .ci/test-programs puts them
NBHELPERS = [sys.executable, "-m", "nbhelpers"]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ISOLATED = "NBHELPERS_TESTS_ISOLATED"
# Two threads that spin on a busy core take a hundred times as long as one.
TINY = ["-p", "context_length", "256", "-p", "prefill_chunk", "64", "-p", "cpu_threads", "1"]


def need(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"needs {what}: see docs/architecture.md"
        )
    return found


def need_program(name, *folders):
    path = os.pathsep.join(
        [*map(str, folders), str(Path(sys.executable).parent), os.environ["PATH"]]
    )
    return need(shutil.which(name, path=path), name)


def nbhelpers(*arguments, expect=0, **options):
    argv = [*NBHELPERS, *map(str, arguments)]
    result = subprocess.run(argv, capture_output=True, text=True, timeout=900, **options)
    assert result.returncode == expect, result.stdout + result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def descendant(pid, word):
    """A process under `pid` with `word` in its command line."""
    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if word in " ".join(child.cmdline()):
                return child
    return None


def last_executed(workspace, name):
    return max(Path(workspace).glob(f"runs/*/{name}.ipynb"), key=lambda path: path.stat().st_mtime)


def run_cell(step, start, /, **variables):
    """Run the cell of a notebook that holds `start`, and return the variables that it leaves."""
    cells = nbformat.read(notebook_path(step), 4).cells
    exec(next(c.source for c in cells if c.cell_type == "code" and start in c.source), variables)
    return variables


def outputs_of(notebook):
    """All that an executed notebook shows as text."""
    outputs = [o for cell in nbformat.read(notebook, 4).cells for o in cell.get("outputs", [])]
    shown = [
        o.get("text") or o.get("data", {}).get("text/html") or str(o.get("data")) for o in outputs
    ]
    return "".join(shown)
