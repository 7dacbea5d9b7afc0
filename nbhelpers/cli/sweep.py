"""Run the notebooks over a grid of parameters, here or on a Dask cluster.

Work goes in three rounds, so that nothing is timed while its machine exports: the distinct
exports, then the runners, then one measurement for each cell. An executor does the scheduling.
"""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from nbhelpers._core.errors import CookbookError
from nbhelpers._core.locks import machine_lock
from nbhelpers.cli import pipeline
from nbhelpers.cli.grid import Cell, check_grid, read_grid
from nbhelpers.compare import results
from nbhelpers.notes import Notes
from nbhelpers.target import HOST, adb
from nbhelpers.workspace import Json, Workspace, digest

_stopping = threading.Event()


def sweep(grid: str | Path, folder: str | Path, scheduler: str = "", again: bool = False) -> int:
    """Run the cells that are not done yet, or all of them `again`. Returns how many failed."""
    cells, workspace = read_grid(grid), Workspace(folder)
    exports, memory = check_grid(workspace, cells)
    print(f"{len(cells)} cells, which need {exports} exports (finished ones are reused).")
    with _dask_client(scheduler) if scheduler else _local_executor(memory) as executor:
        keys = {f"sweep-{digest(cell.values)[:12]}": cell for cell in cells}
        exported = _run_round(executor, workspace, "exported", keys)
        ids = _measurement_ids(workspace, list(exported.values()), again)
        todo = {id_: cell for id_, cell in ids.items() if not _is_done(workspace, id_)}
        if len(todo) < len(ids):
            print(f"{len(ids) - len(todo)} cells are already measured; --again takes new samples.")
        prepared = _run_round(executor, workspace, "prepared", todo)
        measured = _run_round(executor, workspace, "measured", prepared)
    return len(cells) - len(exported) + len(todo) - len(measured)


def _export_id(cell: Cell) -> str:
    return f"sweep-{digest(cell.export)[:12]}"


def _job(stage: str, measurement_id: str, cell: Cell) -> Json:
    export_id = _export_id(cell)
    if stage == "exported":
        return {"run_id": export_id, "steps": ["setup", "export"], "values": cell.export}
    job = {"run_id": measurement_id, "values": cell.values}
    if stage == "prepared":
        return job | {"steps": ["build"], "based_on": export_id}
    only_this_cell = {"recipes": [], "measurement_id": measurement_id}
    return job | {"steps": ["compare"], "values": cell.values | only_this_cell}


def _run_round(
    executor: Any, workspace: Workspace, stage: str, cells: dict[str, Cell]
) -> dict[str, Cell]:
    """Run each distinct job of a stage once. Returns the cells that did not fail."""
    jobs = {id_: _job(stage, id_, cell) for id_, cell in cells.items()}
    submitted = {}
    for job in {job["run_id"]: job for job in jobs.values()}.values():
        where = _placement(executor, job["values"]["target"])
        future = executor.submit(_task, str(workspace.root), os.getcwd(), job, **where)
        submitted[job["run_id"]] = future, where.get("workers")
    passed = {}
    for id_, cell in cells.items():
        try:
            _wait(executor, *submitted[jobs[id_]["run_id"]])
            print(f"{stage}: {cell.label}", flush=True)
            passed[id_] = cell
        except Exception as error:  # a dead worker, too, fails its cell and no other
            _store_failure(workspace, id_, cell, str(error) or type(error).__name__)
    return passed


def _store_failure(workspace: Workspace, measurement_id: str, cell: Cell, cause: str) -> None:
    print(f"FAILED: {cell.label}\n{cause}", flush=True)
    origin = {name: cell.values[name] for name in ("model", "recipe", "target")}
    sample = results.new_sample(
        measurement_id=measurement_id, **origin, cell=cell.label, error=cause
    )
    results.append(results.path_in(workspace), [sample])


def _measurement_ids(workspace: Workspace, cells: list[Cell], again: bool) -> dict[str, Cell]:
    """A cell keeps its id for as long as its files stay the same, which lets a sweep resume."""
    ids = {}
    for cell in cells:
        files = Notes(workspace, _export_id(cell)).facts("export")["programs"]
        key, take = f"sweep-{digest([cell.values, files])[:12]}", 1
        while Notes(workspace, f"{key}-{take + 1}").folder.exists():
            take += 1
        if again and Notes(workspace, f"{key}-{take}").get("compare"):
            take += 1
        ids[f"{key}-{take}"] = cell
    return ids


def _is_done(workspace: Workspace, measurement_id: str) -> bool:
    note = Notes(workspace, measurement_id).get("compare")
    return note is not None and not note["facts"].get("problem")


def _task(root: str, cwd: str, job: Json) -> None:
    """What an executor runs. Running it twice does no harm, so a scheduler may retry it."""
    if not (Path(root).is_dir() and Path(cwd).is_dir()):
        raise CookbookError(f"This worker cannot see {root} and {cwd}. Share them at those paths.")
    cell = partial(run_notebooks, root, cwd, **job)
    Workspace(root).in_worker("The cell", cell, cancel=_stopping, quiet=True)


def run_notebooks(
    root: str, cwd: str, run_id: str, steps: list[str], values: Json, based_on: str = ""
) -> None:
    os.chdir(cwd)  # the grid's relative paths start there
    workspace = Workspace(root)
    # While the host is timed, no other cell may so much as start a kernel on it.
    timing_the_host = steps == ["compare"] and values["target"] == HOST
    with machine_lock("a sweep's cell", shared=not timing_the_host), workspace.lock(run_id):
        for step, note in Notes(workspace, based_on).all().items() if based_on else ():
            Notes(workspace, run_id).put(step, note)
        for step in steps:
            pipeline.execute(workspace, run_id, step, values)


@contextmanager
def _local_executor(memory_per_task: int) -> Iterator[ThreadPoolExecutor]:
    fit = psutil.virtual_memory().available // memory_per_task
    # Two at least, so that two phones can be measured at once; each export runs two processes.
    pool = ThreadPoolExecutor(max(1, min(fit, max(2, (psutil.cpu_count() or 1) // 2))))
    try:
        yield pool
    finally:
        _stopping.set()
        pool.shutdown(cancel_futures=True)
        _stopping.clear()


def _dask_client(address: str) -> Any:
    try:
        from distributed import Client

        client = Client(address, timeout=15)
    except ImportError as error:
        raise CookbookError("--scheduler needs Dask: `pip install distributed`.") from error
    except (OSError, ValueError) as error:
        raise CookbookError(f"No Dask scheduler answers at {address}. Start one there.") from error
    if not client.nthreads():
        client.close()
        raise CookbookError(f"The scheduler has no workers. Start `dask worker {address}`.")
    return client


def _phones_here() -> list[str]:
    phones = adb.list_phones() if adb.server_is_running() else {}
    return [serial for serial, state in phones.items() if state == "device"]


def _placement(executor: Any, target: str) -> Json:
    """Dask's options for a task. A phone that no worker has fails on whichever one tries it."""
    if isinstance(executor, ThreadPoolExecutor):
        return {}
    phones = {} if target == HOST else executor.run(_phones_here)
    having = [name for name, serials in phones.items() if target in serials]
    return {"pure": False, "workers": having or None}


def _wait(executor: Any, future: Any, workers: list[str] | None) -> None:
    # Dask would wait for ever for a worker that has gone.
    while workers and not future.done():
        if not set(workers) & set(executor.nthreads()):
            future.cancel()
            raise CookbookError("The worker that had this phone is gone. Start it, and run again.")
        with suppress(TimeoutError):
            future.result(timeout=5)
    future.result()
