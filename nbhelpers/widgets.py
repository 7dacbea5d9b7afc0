"""Controls for JupyterLab. They are for exploring: none changes a notebook's variables.

A chooser shows the line to put in the parameters cell, so Run All cannot drop a choice.
"""

from collections.abc import Callable
from typing import Any

import ipywidgets as ui
from IPython.display import display

from nbhelpers._core import CookbookError, Json
from nbhelpers.step import Step, as_html

Write = Callable[[str], None]


def chooser(step: Step, describe: Callable[..., Any], *others: Any, **controls: Any) -> None:
    """Start each control at the parameter of its name, and show what `describe` makes of them."""
    description = ui.HTML()

    def refresh(_: Any = None) -> None:
        chosen = {name: control.value for name, control in controls.items()}
        lines = [f"{name} = {v!r}" for name, v in chosen.items() if v != step.variables[name]]
        advice = "To use this, put it in the parameters cell at the top, and run all cells:"
        keep = as_html("\n".join([advice, *lines])) if lines else ""
        try:
            description.value = as_html(describe(**chosen)) + keep
        except CookbookError as error:
            description.value = as_html(str(error))

    for name, control in controls.items():
        control.description, control.value = name, step.variables[name]
        control.style.description_width, control.layout.width = "8em", "38em"
        control.observe(refresh, "value")
    if not step.headless:
        refresh()
    _show(step, f"a choice of {', '.join(controls)}", [*controls.values(), *others, description])


def conversation(step: Step, answer: Callable[[list[Json], Write], str], *others: Any) -> None:
    """A box for questions. `answer` gets the messages so far, streams its text and returns it."""
    question = ui.Textarea(placeholder="Ask something", layout={"width": "38em"})
    send, new, shown = ui.Button(description="Send"), ui.Button(description="New chat"), ui.HTML()
    messages, pieces = list[Json](), list[str]()

    def write(piece: str) -> None:
        pieces.append(piece)
        shown.value = as_html("".join(pieces).strip())

    def ask(_: Any) -> None:
        asked, question.value = {"role": "user", "content": question.value}, ""
        if not asked["content"].strip():  # as the second half of a double click finds it
            return
        send.disabled = True
        write(f"\n\n> {asked['content']}\n")
        try:
            text = answer([*messages, asked], write)
            messages.extend([asked, {"role": "assistant", "content": text}])
        except CookbookError as error:
            write(str(error))
        finally:
            send.disabled = False

    def forget(_: Any) -> None:
        del messages[:], pieces[:]
        write("")

    send.on_click(ask)
    new.on_click(forget)
    _show(step, "a box for your own questions", [shown, question, ui.HBox([send, new, *others])])


def _show(step: Step, what: str, controls: list[Any]) -> None:
    if step.headless:
        print(f"Run this cell to get {what}.")
    else:
        display(ui.VBox(controls).add_class("jp-RenderedHTMLCommon"))  # its style for tables
