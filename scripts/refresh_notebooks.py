"""Give the committed notebooks the outputs of a real default run: `make notebooks`.

Run it from the top of the checkout, on an idle machine.
"""

import base64
import sys
from pathlib import Path

import nbformat
import papermill

from nbhelpers.cli import pipeline, sweep
from nbhelpers.cli.this_python import ThisPython
from nbhelpers.notes import STEPS

WORKSPACE = "workspace"


def keep_outputs(executed: Path) -> None:
    path, ran = pipeline.NOTEBOOKS / executed.name, nbformat.read(executed, 4)
    notebook, ran_by_id = nbformat.read(path, 4), {cell.id: cell for cell in ran.cells}
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for count, cell in enumerate(code_cells, 1):
        cell.execution_count, cell.outputs = count, ran_by_id[cell.id].outputs
    nbformat.write(notebook, path)


def main() -> None:
    main_job = pipeline.run(WORKSPACE, {}, lessons=True)
    if sweep.sweep("benchmarks/grid.yaml", WORKSPACE):
        sys.exit("The sweep failed.")
    the_rest = pipeline.run(
        WORKSPACE, {}, [step for step in STEPS if step not in pipeline.MAIN_JOB], lessons=True
    )
    papermill.execute_notebook(
        pipeline.NOTEBOOKS / "solutions.ipynb",
        the_rest / "solutions.ipynb",
        progress_bar=False,
        kernel_manager_class=ThisPython,
    )
    for executed in (*main_job.glob("*.ipynb"), *the_rest.glob("*.ipynb")):
        keep_outputs(executed)
    cells = nbformat.read(pipeline.notebook_path("profile"), 4).cells
    charts = [
        o.data["image/png"]
        for c in cells
        for o in c.get("outputs", [])
        if "image/png" in o.get("data", {})
    ]
    Path("docs/profile.png").write_bytes(base64.b64decode(charts[0]))  # the README's picture


if __name__ == "__main__":
    main()
