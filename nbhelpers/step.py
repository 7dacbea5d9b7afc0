"""A notebook's way into the workspace: its checked parameters, the earlier notes, and its own."""

import base64
import copy
import difflib
import html
import io
import logging
import os
import re
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbhelpers import parameters
from nbhelpers._core import CookbookError, process, require_known
from nbhelpers.notes import STEPS, TITLES, Note, Notes, declared, diagrams_of
from nbhelpers.workspace import Json, Workspace, now

if TYPE_CHECKING:
    from nbhelpers.model.feature import Feature
    from nbhelpers.run.generate import Deployment

PLAIN_TYPES = str | int | float | list
LINE_BREAK = "\u2028"  # for a table's text, in which pandas would write a newline as `\n`
EMPTY_VALUES: tuple[object, ...] = ("", [], None)


class Step:
    """Converts a notebook's parameters, in place among its `variables`, and opens its workspace.

    The parameters are the names in that step's parameters cell; in a notebook of your own, they
    are the variables that `parameters.KINDS` knows.
    """

    def __init__(self, name: str, variables: dict[str, Any]) -> None:
        self.name, self.variables = name, variables
        self.headless = bool(variables.get("run_id"))  # only `nbhelpers run` and sweeps set it
        plain = [key for key, value in variables.items() if isinstance(value, PLAIN_TYPES)]
        if name in STEPS:
            self._names = list(declared(name))
            if "step" not in variables:  # once its cells have run, they have names of their own
                _refuse_lookalikes(plain, self._names)
        else:
            self._names = [key for key in parameters.KINDS if key in (*plain, "workspace")]
        if name in STEPS and not self.headless:
            _show_unreachable_diagrams(name)
        if not self.headless:
            _leave_the_notebooks_folder()
        variables.update(parameters.convert(self.parameters, self._names))
        self.workspace = Workspace(variables["workspace"])
        # Colab gives each notebook a machine of its own, where the earlier ones have left nothing.
        run_steps = self._run_steps if _in_colab() and not self.headless else None
        self.notes = Notes(self.workspace, variables.get("run_id", ""), run_steps)
        if name in STEPS and not self.headless:  # a headless run marks its steps itself
            self.notes.start(name)
        self._at_start = {
            key: copy.copy(value)
            for key, value in self.parameters.items()
            if key not in ("workspace", "run_id") and isinstance(value, PLAIN_TYPES | None)
        }
        self._exhibits: dict[str, str] = {}
        _set_up_display()

    @property
    def parameters(self) -> Json:
        """As they are now: a cell may have filled in one that was left empty."""
        return {name: self.variables[name] for name in self._names if name in self.variables}

    def deployments(self, *, tracing: bool = False) -> "list[Deployment]":
        """`Notes.deployments`, by this notebook's parameters."""
        own = self.parameters
        limits = {name: own[name] for name in ("cpu_threads", "timeout_seconds") if name in own}
        return self.notes.deployments(
            own.get("target", ""), own.get("backend", ""), tracing=tracing, **limits
        )

    def feature(self) -> "Feature":
        """`Notes.feature`, by this notebook's parameters."""
        return self.notes.feature(self.name, self.parameters)

    def show(self, title: str, exhibit: Any, report: bool = True) -> None:
        """Display a table, a chart or some text under a title, and keep it for the report."""
        from IPython.display import HTML, Image, display

        if hasattr(exhibit, "figure"):
            png = _as_png(exhibit.figure, title)
            # Colab's IPython 7 has no `alt` argument.
            display(Image(png, retina=True, metadata={"alt": title}))
            source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
            markup = f'<img alt="{html.escape(title)}" src="{source}">'
        else:
            markup = f"<p><b>{html.escape(title)}</b></p>{as_html(exhibit)}"
            # Without these classes, Jupyter would typeset text between dollar signs.
            display(HTML(f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'))
        if report:
            self._exhibits[title] = markup

    def finish(self, **facts: Any) -> None:
        """Leave this notebook's note, in the place of its last one."""
        # Of a parameter that was changed on the way, nobody knows which cells had which value.
        used = {
            name: value
            for name, value in self.parameters.items()
            if name in self._at_start and self._at_start[name] in (value, *EMPTY_VALUES)
        }
        exhibits = list(self._exhibits.values())
        note = Note(time=now(), parameters=used, facts=facts, exhibits=exhibits)
        with self.workspace.lock("notes"):
            self.notes.put(self.name, note)

    @staticmethod
    def require(condition: object, problem: str) -> None:
        """An `assert` whose failure is a message for the reader."""
        if not condition:
            raise CookbookError(problem)

    def _run_steps(self, steps: list[str]) -> None:
        titles = ", ".join(TITLES[step] for step in steps)
        print(
            f"This workspace has nothing from {titles}. Running that now with the default "
            "parameters, which takes minutes. To use a model of your own, interrupt this, and "
            "set `workspace` to a folder where those notebooks have run, such as one on Drive."
        )
        flags = [f"--only={','.join(steps)}", f"--workspace={self.workspace.root}"]
        ended = process.run(
            process.python_module("nbhelpers", "run", *flags),
            on_stdout=lambda text: print(text.decode(errors="replace"), end="", flush=True),
            show=True,
        )
        self.require(ended.returncode == 0, ended.stderr.strip())


def _in_colab() -> bool:
    return "google.colab" in sys.modules


def _show_unreachable_diagrams(step: str) -> None:
    """A page cannot load an image by its path in Colab, nor if the notebook was copied alone."""
    from IPython import get_ipython
    from IPython.display import SVG, display

    has_folder = Path("diagrams").is_dir() or Path("notebooks/diagrams").is_dir()
    if get_ipython() and (_in_colab() or not has_folder):
        for path in diagrams_of(step):
            display(SVG(filename=path))


def _refuse_lookalikes(names: list[str], valid: list[str]) -> None:
    """papermill would only warn of a misspelt parameter, or of another notebook's."""
    for name in names:
        if difflib.get_close_matches(name.lower(), parameters.KINDS, 1, 0.75):
            require_known("parameter", name, valid, " In JupyterLab, rename it and restart.")


def _leave_the_notebooks_folder() -> None:
    """JupyterLab starts a kernel beside its notebook. Paths should mean what they do to `make`."""
    here = Path.cwd()
    if here.name == "notebooks" and (here.parent / "Makefile").is_file():
        os.chdir(here.parent)


def _set_up_display() -> None:
    import matplotlib as mpl

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    mpl.rc("axes.spines", top=False, right=False)
    mpl.rc("figure", figsize=(8, 3.6))
    mpl.rc("text", parse_math=False)  # a name may hold dollar signs


def _as_png(figure: Any, title: str) -> bytes:
    from matplotlib import pyplot

    figure.suptitle(textwrap.fill(title, 100), fontsize=11)
    figure.set_layout_engine("constrained")
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=170, bbox_inches="tight")
    pyplot.close(figure)
    return image.getvalue()


def as_html(exhibit: Any) -> str:
    """Text, a pandas table or a series, escaped and laid out as HTML."""
    if isinstance(exhibit, str):
        style = "white-space: pre-wrap; word-break: normal; line-height: 1.4"
        return f'<pre style="{style}">{html.escape(exhibit)}</pre>'
    table = exhibit.to_frame() if exhibit.ndim == 1 else exhibit
    numbered = table.index.dtype == "int64" and table.index.name is None
    cells = table.astype(object).map(_cell_text).rename_axis(index=None, columns=None)
    markup = cells.to_html(index=not numbered, border=0, justify="left")
    size = ' style="font-size: 11px"' if len(table.columns) > 10 else ""
    markup = re.sub(r"<(t[dh])>", r'<\1 style="text-align: left">', markup)
    markup = markup.replace(LINE_BREAK, "<br>")
    return markup.replace("<table", f"<table{size}", 1)


def _cell_text(value: Any) -> str:
    if value is None or str(value) in ("nan", "<NA>"):
        return "–"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    if isinstance(value, int) and value >= 10**6:
        return f"{value:,}"
    return str(value).replace("\n", LINE_BREAK)
