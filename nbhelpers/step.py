"""A notebook's link to the workspace: its checked parameters, the earlier notes, and its own."""

import ast
import base64
import html
import io
import logging
import os
import re
import textwrap
from pathlib import Path
from typing import Any

from nbhelpers import parameters
from nbhelpers._core.errors import CookbookError
from nbhelpers.notes import Notes
from nbhelpers.run.generate import Deployment
from nbhelpers.workspace import Workspace

INJECTED_CELL_START = "# Parameters\n"


def assigned_names(cell_source: str) -> list[str]:
    statements = [node for node in ast.parse(cell_source).body if isinstance(node, ast.Assign)]
    return [name.id for node in statements for name in node.targets if isinstance(name, ast.Name)]


class Step:
    def __init__(self, name: str, variables: dict[str, Any]) -> None:
        """Check and convert the parameters among a notebook's `variables`, in place."""
        cells = variables.get("In", [])
        injected = [cell for cell in cells if cell.startswith(INJECTED_CELL_START)]
        own = [cell for cell in cells if "\nrun_id = " in cell and cell not in injected]
        self.name, self.variables, self.headless = name, variables, bool(injected)
        self._names = assigned_names(own[-1]) if own else [*parameters.KINDS.keys() & variables]
        given = [*self._names, *assigned_names("\n".join(injected))]
        _leave_the_notebooks_folder(variables["workspace"])
        variables.update(parameters.convert({name: variables[name] for name in given}, self._names))
        self.workspace = Workspace(variables["workspace"])
        self.notes = Notes(self.workspace, variables.get("run_id", ""))
        self._exhibits: dict[str, str] = {}
        _set_up_display()

    def deployments(self, *, tracing: bool = False) -> list[Deployment]:
        """`Notes.deployments`, by this notebook's parameters."""
        own = {name: self.variables[name] for name in self._names}
        limits = {name: own[name] for name in ("cpu_threads", "timeout_seconds") if name in own}
        return self.notes.deployments(
            own["target"], own.get("backend", ""), tracing=tracing, **limits
        )

    def show(self, title: str, exhibit: Any, report: bool = True) -> None:
        """Display a table, a chart or some text under a title, and keep it for the report."""
        from IPython.display import HTML, Image, display

        if hasattr(exhibit, "figure"):
            png = _as_png(exhibit.figure, title)
            display(Image(png, retina=True, alt=title))
            source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
            markup = f'<img alt="{html.escape(title)}" src="{source}">'
        else:
            markup = f"<p><b>{html.escape(title)}</b></p>{_as_html(exhibit)}"
            # Without these classes, Jupyter would typeset text between dollar signs.
            display(HTML(f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'))
        if report:
            self._exhibits[title] = markup

    def finish(self, **facts: Any) -> None:
        """Leave this notebook's note. Widgets may have changed the parameters, so read them now."""
        used = {name: self.variables[name] for name in self._names}
        for name in ("workspace", "run_id"):
            used.pop(name, None)
        note = {"parameters": used, "facts": facts, "exhibits": list(self._exhibits.values())}
        with self.workspace.lock("notes"):
            self.notes.put(self.name, note)

    @staticmethod
    def require(condition: object, problem: str) -> None:
        """An `assert` whose failure is a message for the reader."""
        if not condition:
            raise CookbookError(problem)


def _leave_the_notebooks_folder(folder: str) -> None:
    # JupyterLab starts a kernel beside its notebook, and `make run` at the top of the checkout.
    here = Path.cwd()
    if folder == "workspace" and here.name == "notebooks" and (here.parent / "Makefile").is_file():
        os.chdir(here.parent)


def _set_up_display() -> None:
    import matplotlib as mpl

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    mpl.rcParams.update(
        {
            "axes.spines.top": False,
            "axes.spines.right": False,
            "figure.figsize": (8, 3.6),
            "text.parse_math": False,  # a name may hold dollar signs
        }
    )


def _as_png(figure: Any, title: str) -> bytes:
    from matplotlib import pyplot

    figure.suptitle(textwrap.fill(title, 100), fontsize=11)
    figure.set_layout_engine("constrained")
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=170, bbox_inches="tight")
    pyplot.close(figure)
    return image.getvalue()


def _as_html(exhibit: Any) -> str:
    if isinstance(exhibit, str):
        return (
            f'<pre style="white-space: pre-wrap; word-break: normal">{html.escape(exhibit)}</pre>'
        )
    table = exhibit.to_frame() if exhibit.ndim == 1 else exhibit
    numbered = table.index.dtype == "int64" and table.index.name is None
    cells = table.astype(object).map(_cell_text).rename_axis(index=None, columns=None)
    markup = cells.to_html(index=not numbered, border=0, justify="left")
    size = ' style="font-size: 11px"' if len(table.columns) > 10 else ""
    markup = re.sub(r"<(t[dh])>", r'<\1 style="text-align: left">', markup)
    return markup.replace("<table", f"<table{size}", 1)


def _cell_text(value: Any) -> str:
    if value is None or str(value) in ("nan", "<NA>"):
        return "–"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) and value >= 10**6 else str(value)
