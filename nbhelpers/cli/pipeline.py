"""Feed the notebooks to papermill, in order. The flow itself is in the notebooks."""

import json
import logging
import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from nbhelpers import checklist, parameters
from nbhelpers._core import CookbookError, require_known, shorten
from nbhelpers.cli import report
from nbhelpers.cli.this_python import ThisPython
from nbhelpers.notes import Failure, Notes
from nbhelpers.notes.notebook_files import (
    FOUNDATIONS,
    NOTEBOOKS,
    STEPS,
    TITLES,
    declared,
    notebook_path,
    packaged_path,
    read_notebook,
    tags_of,
    unused_copies,
)
from nbhelpers.workspace import Json, Workspace, unique_name

MAIN_JOB = STEPS[:5]
RESERVED = ("workspace", "run_id")


def defaults(step: str) -> Json:
    """The parameters that a user may set for a step, with their defaults."""
    return {name: value for name, value in declared(step).items() if name not in RESERVED}


def checked(given: Mapping[str, Any]) -> Json:
    """`given`, converted, if every name is a parameter of some notebook."""
    return parameters.convert(given, _owners())


def _owners() -> dict[str, list[str]]:
    """The steps that take each parameter."""
    owners: dict[str, list[str]] = {}
    for step in STEPS:
        with suppress(CookbookError):  # a broken notebook stops only the runs that need it
            for name in defaults(step):
                owners.setdefault(name, []).append(step)
    return owners


def run(
    folder: str | Path, given: Mapping[str, Any], only: Sequence[str] = (), lessons: bool = False
) -> Path:
    """Run the main job, or only some steps. Returns the folder of executed notebooks."""
    wanted = [require_known("step", step, STEPS) for step in only] or MAIN_JOB
    steps = [step for step in STEPS if step in wanted]
    for step in steps:
        declared(step)  # raises now if its notebook cannot be read
    values, workspace, run_id = checked(given), Workspace(folder), unique_name()
    # With a file from elsewhere, the model that 01 would prepare is not the file's.
    without_model = bool(values.get("pte")) and "export" in steps and "model" not in values
    if without_model and "setup" in steps:
        steps.remove("setup")
    shared, own = Notes(workspace), Notes(workspace, run_id)
    report.require_writable(workspace)
    with _never_leaving_an_old_report(workspace), workspace.lock("notes"):
        _refuse_unused(values, steps, shared, without_model)
        if without_model:
            shared.drop("setup")
        _begin(shared, own, steps)
    say_which_notebooks(steps)
    done: list[str] = []
    failure = "The run was interrupted."
    try:
        if steps[:2] == ["export", "build"]:  # 01 does this, so that no export is made in vain
            _require_a_runners_needs(own, values)
        # Lessons change libraries' settings, and 07 measures memory: both start afresh.
        sharing = [step for step in steps if step in MAIN_JOB and not lessons]
        with ThisPython() if sharing else nullcontext() as kernel:
            for step in steps:
                print(f"{TITLES[step]} ...", flush=True)
                start = time.monotonic()
                shared.start(step)
                reused = kernel if step in sharing else None
                execute(workspace, run_id, step, values, lessons, reused)
                done.append(step)
                print(f"{TITLES[step]} done in {time.monotonic() - start:.0f} s", flush=True)
    except (CookbookError, OSError) as error:
        failure = str(error)
        raise
    finally:
        with _never_leaving_an_old_report(workspace), workspace.lock("notes"):
            _publish(shared, own, steps, done, failure)
    return own.folder


def _require_a_runners_needs(own: Notes, values: Json) -> None:
    from nbhelpers import build  # other runs are spared its imports
    from nbhelpers.target import connect

    device = connect(values.get("target") or own.target_of("setup"))
    checklist.require(build.check_needs(own.workspace, device, values))


@contextmanager
def _never_leaving_an_old_report(workspace: Workspace) -> Iterator[None]:
    """On a full disk, no summary is better than the last run's."""
    try:
        yield
    except OSError:
        report.withdraw(workspace)
        raise


def _begin(shared: Notes, own: Notes, steps: list[str]) -> None:
    """Say that the run is under way, since a killed run gets no last word, and copy the notes."""
    unfinished = shared.unfinished()
    for step in [steps[0], *unfinished]:  # the last failure is about to be replaced
        shared.start(step)
    under_way = "The run has not finished: it is still going, or was killed."
    shared.set_failure(Failure(steps[0], under_way))
    report.write(shared)
    for step, note in shared.all().items():
        if step in FOUNDATIONS or step not in steps:
            own.put(step, note)
    for step in unfinished:
        if step not in steps:
            own.start(step)


def say_which_notebooks(steps: Sequence[str]) -> None:
    """Name each notebook that the user has edited, and say whether that copy is run."""
    for step in steps:
        path = notebook_path(step)
        if path != packaged_path(step):
            print(f"Using your edited {shorten(path)}.", flush=True)
            continue
        for copy in unused_copies(step):
            print(f"Your edited {shorten(copy)} is not used. To use it, run from its folder.")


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
    content = read_notebook(notebook_path(step))
    if not lessons:
        content["cells"] = [cell for cell in content["cells"] if "lesson" not in tags_of(cell)]
    notebook = nbformat.reads(json.dumps(content), 4)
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


def _refuse_unused(values: Json, steps: list[str], shared: Notes, without_model: bool) -> None:
    """A value that no step of this run takes would be ignored, unless it is already in force."""
    notes, all_owners = shared.all(), _owners()
    if without_model:
        notes.pop("setup", None)
    for name, value in values.items():
        owners = all_owners[name]
        if any(step in steps for step in owners):
            continue
        in_force = [notes[step]["parameters"].get(name) for step in owners if step in notes]
        if value in in_force:
            continue
        # 01 takes the build's parameters only to check them early.
        owner = "build" if "build" in owners and name != "target" else owners[0]
        raise CookbookError(
            f"{name} is a parameter of {TITLES[owner]}, which is not in this run. "
            f"Name each step with --only, as in `--only {owner}`, or leave {name} out."
        )


def _publish(shared: Notes, own: Notes, steps: list[str], done: list[str], failure: str) -> None:
    """Share the notes that this run made, unless another run has replaced what they rest on."""
    failed_step = steps[len(done)] if done != steps else None
    for step in steps[: len(done) + 1]:
        note = own.get(step)
        # A step that judges leaves its note and then fails; an unfinished foundation's is old.
        if not note or (step == failed_step and step in FOUNDATIONS):
            shared.start(step)
        elif _footing(own, step) == _footing(shared, step):
            shared.put(step, note)
        else:
            shared.unmark(step)
            print(
                f"Another run changed what {TITLES[step]} used, so the workspace's "
                f"report leaves it out. Its results are in {shorten(own.folder)}."
            )
    shared.set_failure(Failure(failed_step, failure) if failed_step else None)
    report.write(shared, after_a_run=True)


def _footing(notes: Notes, step: str) -> list[Json | None]:
    """The facts that a step is built on."""
    earlier = [notes.get(foundation) for foundation in FOUNDATIONS[: STEPS.index(step)]]
    return [note["facts"] if note else None for note in earlier]
