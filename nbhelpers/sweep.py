"""Run the notebooks over a grid of parameters, here or on a Dask cluster.

Work goes in three rounds, so that nothing is timed while its machine exports: the distinct
exports, then the runners, then one measurement for each cell. Any `Executor` does the scheduling.
"""

import itertools
import math
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from nbhelpers import model, parameters, pipeline
from nbhelpers.compare import results
from nbhelpers.errors import CookbookError
from nbhelpers.export import recipes
from nbhelpers.locks import machine_lock
from nbhelpers.notes import Notes
from nbhelpers.target import HOST, adb
from nbhelpers.workspace import Json, Workspace, digest, read_json, write_json

MAX_CELLS = 500
STEPS = ("setup", "export", "build", "compare")
SET_BY_THE_SWEEP = ("measurement_id", "measure", "recipes", "pte", "tokenizer")
# A list under one of these is a single value: the notebook interleaves its items.
INTERLEAVED = ("prompt_lengths", "backends")
PLAN_OPTIONS = (
    "recipe",
    "backends",
    "quantization",
    "group_size",
    "context_length",
    "prefill_chunk",
)


@dataclass(frozen=True)
class Cell:
    values: Json  # with every default filled in
    label: str

    def part(self, *steps: str) -> Json:
        names = {name for step in steps for name in pipeline.defaults(step)}
        return {name: value for name, value in self.values.items() if name in names}

    @property
    def export(self) -> Json:
        return self.part("setup", "export") | {"target": HOST}


def read_grid(path: str | Path) -> list[Cell]:
    """Each key is a parameter, and each list an axis of the grid."""
    grid = parameters.read_yaml(path)
    defaults = {name: v for step in reversed(STEPS) for name, v in pipeline.defaults(step).items()}
    defaults = {name: v for name, v in defaults.items() if name not in SET_BY_THE_SWEEP}
    axes = {
        name: values if isinstance(values, list) and name not in INTERLEAVED else [values]
        for name, values in grid.items()
    }
    for name, axis in axes.items():
        if not axis:
            raise CookbookError(f"{name} has an empty list in {path}. Give it a value.")
    if (size := math.prod(map(len, axes.values()))) > MAX_CELLS:
        sizes = " × ".join(f"{len(v)} {name}" for name, v in axes.items() if len(v) > 1)
        raise CookbookError(f"The grid has {size:,} cells ({sizes}). The limit is {MAX_CELLS}.")
    if not axes:
        raise CookbookError(f"{path} is empty. Give it lines such as `recipe: [lean, calibrated]`.")
    cells: dict[str, Cell] = {}
    for combination in itertools.product(*axes.values()):
        values = parameters.convert(dict(zip(axes, combination, strict=True)), defaults)
        varied = [f"{name}={values[name]}" for name in axes if len(axes[name]) > 1]
        cells.setdefault(
            digest(values), Cell(defaults | values, " ".join(varied) or "the one cell")
        )
    return list(cells.values())


def check_grid(workspace: Workspace, cells: list[Cell]) -> tuple[int, int]:
    """Refuse any cell that cannot work. Returns the count of `.pte` files, and one's memory."""
    shapes = {name: model.look_up(workspace, name) for name in {c.values["model"] for c in cells}}
    exports, memory = set(), 0
    for cell in cells:
        values, shape = cell.values, shapes[cell.values["model"]]
        try:
            options = recipes.plan(shape, **{name: values[name] for name in PLAN_OPTIONS})
            if max(values["prompt_lengths"]) + values["generation_length"] > options.context_length:
                raise CookbookError("prompt_lengths and generation_length exceed context_length.")
        except CookbookError as error:
            raise CookbookError(f"The grid's cell ({cell.label}) cannot run: {error}") from error
        source = (values["model"], values["calibration_text"])
        exports |= {(source, options, backend) for backend in values["backends"]}
        lowering = recipes.estimate_export_bytes(shape, options) * len(values["backends"])
        memory = max(memory, lowering, recipes.estimate_calibration_bytes(shape))
    return len(exports), memory


def sweep(grid: str | Path, folder: str | Path, scheduler: str = "", again: bool = False) -> int:
    """Run the cells that are not done yet, or all of them `again`. Returns how many failed."""
    cells, workspace = read_grid(grid), Workspace(folder)
    exports, memory = check_grid(workspace, cells)
    print(f"{len(cells)} cells, which need {exports} exports (finished ones are reused).")
    ids = _measurement_ids(workspace, cells, again)
    todo = {id_: cell for id_, cell in ids.items() if not _done_file(workspace, id_).exists()}
    if len(todo) < len(ids):
        print(f"{len(ids) - len(todo)} cells are already measured; --again takes new samples.")
    failures: dict[str, str] = {}
    with _executor(scheduler, memory) as (executor, place):
        root = str(workspace.root)

        def run_round(
            title: str, job_for: Callable[[str, Cell], tuple[Any, ...]], placed: bool
        ) -> None:
            futures: dict[str, Any] = {}
            waiting = {}
            for id_, cell in ((i, c) for i, c in todo.items() if i not in failures):
                job = job_for(id_, cell)
                try:
                    if (key := digest(job)) not in futures:
                        where = place(cell.values["target"] if placed else None)
                        futures[key] = executor.submit(
                            _run_notebooks, root, os.getcwd(), *job, **where
                        )
                    waiting[id_] = futures[key]
                except CookbookError as error:
                    failures[id_] = str(error)
            for id_, future in waiting.items():
                try:
                    future.result()
                    print(f"{title}: {todo[id_].label}", flush=True)
                except Exception as error:  # a dead worker, too, fails its cell and no other
                    failures[id_] = str(error) or type(error).__name__

        def export_id(cell: Cell) -> str:
            return f"sweep-{digest(cell.export)[:12]}"

        run_round("exported", lambda _, c: (export_id(c), "", ("setup", "export"), c.export), False)
        run_round("prepared", lambda i, c: (i, export_id(c), ("build",), c.values), True)
        measuring = {"recipes": [], "measure": True}
        run_round(
            "measured",
            lambda i, c: (i, "", ("compare",), {**c.values, **measuring, "measurement_id": i}),
            True,
        )
    for id_, cause in failures.items():
        print(f"FAILED: {todo[id_].label}\n{cause}")
        origin = {name: todo[id_].values[name] for name in ("model", "recipe", "target")}
        sample = results.new_sample(measurement_id=id_, **origin, cell=todo[id_].label, error=cause)
        results.append(results.path_in(workspace), [sample])
    return len(failures)


def _measurement_ids(workspace: Workspace, cells: list[Cell], again: bool) -> dict[str, Cell]:
    """A cell keeps its id from one call to the next, which is what lets a sweep resume."""
    ids = {}
    for cell in cells:
        key = digest(cell.values)[:12]
        counter = workspace.root / "sweeps" / f"{key}.json"
        take = read_json(counter)["take"] if counter.exists() else 1
        if again and _done_file(workspace, f"sweep-{key}-{take}").exists():
            write_json(counter, {"take": (take := take + 1)})
        ids[f"sweep-{key}-{take}"] = cell
    return ids


def _done_file(workspace: Workspace, measurement_id: str) -> Path:
    return Notes(workspace, measurement_id).folder / "compare.json"


def _run_notebooks(
    root: str, cwd: str, run_id: str, based_on: str, steps: tuple[str, ...], values: Json
) -> None:
    """One task. Running it twice does no harm, so a scheduler may retry it."""
    if not Path(root, ".locks").is_dir() or not Path(cwd).is_dir():
        raise CookbookError(f"This worker cannot see {root} and {cwd}. Share them at those paths.")
    os.chdir(cwd)  # the grid's relative paths start there
    workspace = Workspace(root)
    # While the host is timed, no other cell may so much as start a kernel on it.
    timing_the_host = steps == ("compare",) and values["target"] == HOST
    with machine_lock("a sweep's cell", shared=not timing_the_host), workspace.lock(run_id):
        for step, note in Notes(workspace, based_on).all().items() if based_on else ():
            Notes(workspace, run_id).put(step, note)
        for step in steps:
            pipeline.execute(workspace, run_id, step, values)


Placement = Callable[[str | None], Mapping[str, Any]]


@contextmanager
def _executor(scheduler: str, memory_per_task: int) -> Iterator[tuple[Any, Placement]]:
    if scheduler:
        with _dask_client(scheduler) as client:
            yield client, _dask_placement(client)
        return
    fit = psutil.virtual_memory().available // memory_per_task
    # Two at least, so that two phones can be measured at once; each export runs two processes.
    workers = max(1, min(fit, max(2, (psutil.cpu_count() or 1) // 2)))
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(workers, context, initializer=_exit_with_parent)
    try:
        yield pool, lambda target: {}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for child in multiprocessing.active_children():
            child.kill()


def _exit_with_parent() -> None:
    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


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


def _dask_placement(client: Any) -> Placement:
    def place(target: str | None) -> Mapping[str, Any]:
        if target in (None, HOST):
            return {"pure": False}
        having = [name for name, phones in client.run(_phones_here).items() if target in phones]
        if not having:
            raise CookbookError(f"No worker has the phone {target} in its `adb devices`.")
        # Loose, so that if those workers die the task fails elsewhere and does not wait for ever.
        return {"pure": False, "workers": having, "allow_other_workers": True}

    return place
