"""Controls for JupyterLab. They are for exploring: none changes a notebook's variables.

A chooser shows the line to put in the parameters cell, so Run All cannot drop a choice.
"""

import html
from collections.abc import Callable
from typing import Any

import ipywidgets as ui
import pandas as pd
from IPython.display import display

from nbhelpers import model
from nbhelpers._core.console import size_text
from nbhelpers._core.errors import CookbookError
from nbhelpers.backends import BACKENDS
from nbhelpers.export import recipes
from nbhelpers.model import Shape
from nbhelpers.model.shape import KNOWN_SHAPES
from nbhelpers.run.generate import Deployment
from nbhelpers.step import Step
from nbhelpers.target import HOST, adb

WIDE = {"style": {"description_width": "8em"}, "layout": {"width": "38em"}}


def estimates(shape: Shape, plans: list[recipes.Options]) -> pd.DataFrame:
    rows = {
        (options.recipe, backend): {
            "file": size_text(recipes.estimate_file_bytes(shape, options, backend)),
            "least memory to run": size_text(recipes.estimate_run_bytes(shape, options, backend)),
        }
        for options in plans
        for backend, record in BACKENDS.items()
        if options.quantization in record.quantizations
    }
    return pd.DataFrame(rows).T


def choose_model(step: Step) -> None:
    def describe(chosen: dict[str, Any]) -> str:
        name = chosen["model"]
        shape = KNOWN_SHAPES.get(name) or model.look_up(step.workspace, name)
        return estimates(shape, [recipes.plan(shape, r) for r in recipes.RECIPES]).to_html(border=0)

    def controls() -> list[Any]:
        box = ui.Combobox(options=list(KNOWN_SHAPES), continuous_update=False, **WIDE)
        return _live(step, {"model": box}, describe)

    _show(step, "a choice of model, with the size of its exports", controls)


def choose_recipe(step: Step, shape: Shape) -> None:
    def describe(chosen: dict[str, Any]) -> str:
        options = recipes.plan(shape, quantization=step.variables["quantization"], **chosen)
        return estimates(shape, [options]).to_html(border=0)

    def controls() -> list[Any]:
        groups = sorted({*recipes.group_sizes(shape), step.variables["group_size"]} - {0})
        contexts = sorted({512, 1024, 2048, 4096, 8192, step.variables["context_length"]} - {0})
        boxes = {
            "recipe": ui.Dropdown(options=list(recipes.RECIPES), **WIDE),
            "group_size": ui.Dropdown(
                options=[("the recipe's", 0), *((str(g), g) for g in groups)], **WIDE
            ),
            "context_length": ui.Dropdown(
                options=[("the usual", 0), *((str(c), c) for c in contexts)], **WIDE
            ),
        }
        return _live(step, boxes, describe)

    _show(step, "a choice of recipe, with a live estimate of size and memory", controls)


def choose_target(step: Step) -> None:
    def controls() -> list[Any]:
        box = ui.Dropdown(options=[*dict.fromkeys([step.variables["target"], HOST])], **WIDE)
        button, found = ui.Button(description="Look for phones"), ui.HTML()

        def look() -> str:
            phones, chosen = adb.list_phones(), box.value
            box.options = [*dict.fromkeys([chosen, HOST, *phones])]
            box.value = chosen
            lines = [f"{serial}: {state}. {adb.fix_for(state)}" for serial, state in phones.items()]
            return "<br>".join(map(html.escape, lines or [adb.NO_PHONE]))

        button.on_click(lambda _: setattr(found, "value", _or_error(look)))
        return [*_live(step, {"target": box}, lambda _: ""), button, found]

    _show(step, "a choice of phone", controls)


def prompt_box(step: Step, deployment: Deployment) -> None:
    def answer(question: str, write: Callable[[str], None]) -> None:
        flags = {name: step.variables[name] for name in ("max_new_tokens", "temperature")}
        run = deployment.generate(
            deployment.program.tokenizer.chat_prompt(question), on_text=write, **flags
        )
        rate = run.metrics["decode_tokens_per_second"] or 0
        write(f"\n[{deployment.label}: {rate:.1f} tokens/s]")

    _show(step, "a prompt box", lambda: _conversation(step.variables["prompt"], answer))


def chat_box(step: Step, endpoint: Any, stop_server: Callable[[], None] | None = None) -> None:
    messages: list[dict[str, str]] = []

    def answer(question: str, write: Callable[[str], None]) -> None:
        asked = {"role": "user", "content": question}
        reply = endpoint.stream([*messages, asked], step.variables["max_new_tokens"], write)
        messages.extend([asked, {"role": "assistant", "content": reply.text}])

    def controls() -> list[Any]:
        chat, new = ui.VBox(_conversation("", answer)), ui.Button(description="New chat")
        stop = ui.Button(description="Stop the server", disabled=not stop_server)
        new.on_click(lambda _: messages.clear())
        new.on_click(lambda _: setattr(chat, "children", _conversation("", answer)))
        stop.on_click(lambda _: stop_server and stop_server())
        stop.on_click(lambda _: setattr(stop, "disabled", True))
        return [chat, ui.HBox([new, stop])]

    _show(step, "a chat box that remembers the conversation", controls)


def _show(step: Step, what: str, controls: Callable[[], list[Any]]) -> None:
    if step.headless:
        print(f"Run this cell to get {what}.")
    else:
        box = ui.VBox(controls())
        box.add_class("jp-RenderedHTMLCommon")  # JupyterLab's style for tables
        display(box)


def _or_error(render: Callable[[], str]) -> str:
    try:
        return render()
    except CookbookError as error:
        return _as_text(str(error))


def _as_text(text: str) -> str:
    return f'<pre style="white-space: pre-wrap; line-height: 1.4">{html.escape(text)}</pre>'


def _live(
    step: Step, controls: dict[str, Any], describe: Callable[[dict[str, Any]], str]
) -> list[Any]:
    """Start each control at the parameter of its name. Describe a choice, and how to keep it."""
    description = ui.HTML()

    def refresh(_: Any = None) -> None:
        chosen = {name: control.value for name, control in controls.items()}
        lines = [f"{name} = {v!r}" for name, v in chosen.items() if v != step.variables[name]]
        advice = "To use this, put it in the parameters cell at the top, and run all cells:"
        keep = _as_text("\n".join([advice, *lines])) if lines else ""
        description.value = _or_error(lambda: describe(chosen) + keep)

    for name, control in controls.items():
        control.description, control.value = name, step.variables[name]
    for control in controls.values():
        control.observe(refresh, "value")
    refresh()
    return [*controls.values(), description]


def _conversation(first: str, answer: Callable[[str, Callable[[str], None]], None]) -> list[Any]:
    question = ui.Textarea(first, placeholder="Ask something", layout={"width": "38em"})
    button, shown, transcript = ui.Button(description="Send"), ui.HTML(), ""

    def write(piece: str) -> None:
        nonlocal transcript
        transcript += piece
        shown.value = _as_text(transcript.strip())

    def send(_: Any) -> None:
        asked, question.value = question.value, ""
        if not asked.strip():  # as the second half of a double click finds it
            return
        button.disabled = True
        write(f"\n\n> {asked}\n")
        try:
            answer(asked, write)
        except CookbookError as error:
            write(str(error))
        finally:
            button.disabled = False

    button.on_click(send)
    return [shown, question, button]
