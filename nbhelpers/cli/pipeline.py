"""Feed the notebooks to papermill, in order. The flow itself is in the notebooks."""

import logging
import os
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nbhelpers import build, checklist, parameters
from nbhelpers._core import CookbookError, require_known, shorten
from nbhelpers.cli import report
from nbhelpers.cli.this_python import ThisPython
from nbhelpers.notes import FOUNDATIONS, NOTEBOOKS, STEPS, TITLES, Notes, declared, notebook_path
from nbhelpers.target import connect
from nbhelpers.workspace import Json, Workspace, unique_name

MAIN_JOB = STEPS[:5]
RESERVED = ("workspace", "run_id")


def defaults(step: str) -> Json:
    return {name: value for name, value in declared(step).items() if name not in RESERVED}


def checked(given: Mapping[str, Any]) -> Json:
    return parameters.convert(given, {name for step in STEPS for name in defaults(step)})


def run(
    folder: str | Path, given: Mapping[str, Any], only: Sequence[str] = (), lessons: bool = False
) -> Path:
    """Run the main job, or only some steps. Returns the folder of executed notebooks."""
    wanted = [require_known("step", step, STEPS) for step in only] or MAIN_JOB
    steps = [step for step in STEPS if step in wanted]
    values, workspace, run_id = checked(given), Workspace(folder), unique_name()
    shared, own = Notes(workspace), Notes(workspace, run_id)
    with workspace.lock("notes"):
        inherited = shared.all()
        if values.get("pte") and "export" in steps and "model" not in values:
            steps = [step for step in steps if step != "setup"]  # its model would be another's
            inherited.pop("setup", None)
        _refuse_unused(values, steps, inherited)
        if "setup" not in inherited:
            shared.drop("setup")
        for step, note in inherited.items():
            if step in FOUNDATIONS or step not in steps:
                own.put(step, note)
            else:
                shared.drop(step)
        # Written now, because a run that is killed gets no last word.
        unfinished = "The run has not finished: it is still going, or was killed."
        shared.put("failure", {"step": steps[0], "error": unfinished})
        report.write(shared)
    done: list[str] = []
    failure = "The run was interrupted."
    try:
        if steps[:2] == ["export", "build"]:  # 01 does this, so that no export is made in vain
            device = connect(values.get("target") or own.target_of("setup"))
            checklist.require(build.check_needs(workspace, device, values))
        with ThisPython() as kernel:
            for step in steps:
                print(f"{TITLES[step]} ...", flush=True)
                start = time.monotonic()
                # Lessons change libraries' settings, and 07 measures memory: both start afresh.
                reused = kernel if step in MAIN_JOB and not lessons else None
                execute(workspace, run_id, step, values, lessons, reused)
                done.append(step)
                print(f"{TITLES[step]} done in {time.monotonic() - start:.0f} s", flush=True)
    except (CookbookError, OSError) as error:
        failure = str(error)
        raise
    finally:
        _publish(own, steps, done, failure)
    return own.folder


def execute(
    workspace: Workspace,
    run_id: str,
    step: str,
    values: Mapping[str, Any],
    lessons: bool = False,
    kernel: ThisPython | None = None,
) -> None:
    """Run one notebook with those of `values` that it takes, on the notes of `run_id`.

    Cells that are tagged `lesson` only teach, and no other cell depends on them.
    """
    import nbformat
    import papermill
    from nbclient.exceptions import DeadKernelError

    executed = Notes(workspace, run_id).folder / notebook_path(step).name
    shutil.copytree(NOTEBOOKS / "diagrams", executed.parent / "diagrams", dirs_exist_ok=True)
    notebook = nbformat.read(notebook_path(step), 4)
    notebook.cells = [
        c for c in notebook.cells if lessons or "lesson" not in c.metadata.get("tags", [])
    ]
    taken = {name: values[name] for name in defaults(step) if name in values}
    # Executed notebooks get shared, so they name the workspace without its owner's folders.
    taken |= {"workspace": f"./{os.path.relpath(workspace.root)}", "run_id": run_id}
    for noisy in ("papermill", "asyncio"):  # both would print tracebacks of what we report
        logging.getLogger(noisy).setLevel(logging.CRITICAL)
    try:
        papermill.execute_notebook(
            notebook,
            executed,
            taken,
            progress_bar=False,
            request_save_on_cell_execute=False,
            start_timeout=300,
            coalesce_streams=True,  # streamed text arrives a token at a time
            kernel_manager_class=ThisPython,
            km=kernel,
        )
        return
    except papermill.PapermillExecutionError as error:
        problem = f"{error.ename}: {error.evalue}".removeprefix("CookbookError: ")
    except DeadKernelError:
        problem = "Its kernel died, most likely out of memory. Close other programs and try again."
    raise CookbookError(f"{TITLES[step]}: {problem}\nExecuted notebook: {shorten(executed)}")


def _refuse_unused(values: Json, steps: list[str], notes: dict[str, Json]) -> None:
    """A value that no step of this run takes would be ignored, unless it is already in force."""
    for name in values.keys() - {name for step in steps for name in defaults(step)}:
        owners = [step for step in STEPS if name in defaults(step)]
        if name != "target" and "build" in owners:
            owners.reverse()  # 01 takes the build's parameters only to check them early
        if values[name] not in [notes.get(s, {}).get("parameters", {}).get(name) for s in owners]:
            raise CookbookError(
                f"{name} is a parameter of {TITLES[owners[0]]}, which is not in this run. "
                f"Name each step with --only, as in `--only {owners[0]}`, or leave {name} out."
            )


def _publish(own: Notes, steps: list[str], done: list[str], failure: str) -> None:
    """Share the notes that this run made, unless another run has replaced what they rest on."""
    shared = Notes(own.workspace)

    def footing(notes: Notes, step: str) -> list[Any]:
        return [(notes.get(s) or {}).get("facts") for s in FOUNDATIONS[: STEPS.index(step)]]

    with own.workspace.lock("notes"):
        for step in steps:
            # A step that judges leaves its note and then fails; an unfinished foundation's is old.
            if not (note := own.get(step)) or (step in FOUNDATIONS and step not in done):
                continue
            if footing(own, step) == footing(shared, step):
                shared.put(step, note)
            else:
                print(
                    f"Another run changed what {TITLES[step]} used, so the workspace's "
                    f"report leaves it out. Its results are in {shorten(own.folder)}."
                )
        if done == steps:
            shared.drop("failure")
        else:
            shared.put("failure", {"step": steps[len(done)], "error": failure})
        report.write(shared)
