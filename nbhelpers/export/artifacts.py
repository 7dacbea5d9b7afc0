"""Export: quantize a model once, then lower it to a `.pte` for each back end."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, replace
from pathlib import Path

import psutil

from nbhelpers._core import CookbookError, Json
from nbhelpers.backends import BACKENDS, VULKAN, XNNPACK
from nbhelpers.export import recipes
from nbhelpers.export.program import FILE_NAME, Program
from nbhelpers.export.recipes import Options
from nbhelpers.model import Model
from nbhelpers.model.chats import CALIBRATION_TEXT, read_text_or_chats, text_id
from nbhelpers.workspace import Artifact, Workspace, digest, require_disk

WEIGHTS_FILE = "quantized.safetensors"


def quantize(
    workspace: Workspace, model: Model, options: Options, calibration_text: str = ""
) -> Artifact:
    """The integers and scales that every back end gets. `calibration_text` is a file's path."""
    calibrated = options.rounding != "nearest"
    if calibration_text and not calibrated:
        raise CookbookError("Only the recipe calibrated takes a calibration_text. Leave it empty.")
    text = read_text_or_chats(calibration_text or CALIBRATION_TEXT)
    names = ("bits", "group_size", "embedding_group_size", "rounding")
    inputs = {name: getattr(options, name) for name in names} | {"model": model.content}
    inputs |= {"text": text_id(text) if calibrated else None, "own": bool(calibration_text)}

    def job(folder: Path) -> Json:
        from nbhelpers.quantize.checkpoint import write_integers

        require_disk(folder, recipes.file_bytes(model.shape, options, VULKAN.name), "Quantizing")
        return write_integers(model, inputs, text if inputs["own"] else None, folder / WEIGHTS_FILE)

    label = "Calibrating" if calibrated else "Rounding"
    return workspace.compute("weights", _name(model, options), inputs, label, job)


def lower(
    workspace: Workspace, model: Model, weights: Artifact, options: Options, backends: Sequence[str]
) -> list[Program]:
    """One program for each back end, made side by side when the free memory allows."""
    shape, tokenizer, stop = model.shape, model.tokenizer, threading.Event()
    about: Json = {"model": model.name, "recipe": options.recipe, "source": digest(model.content)}
    about |= {"weights": weights.place, "tokenizer": tokenizer.artifact.place}

    def lower_for(backend: str) -> Program:
        own = options if BACKENDS[backend].on_gpu else replace(options, fp16=False)
        facts = {**about, "backend": backend, "options": asdict(own)}

        def job(folder: Path) -> Json:
            from nbhelpers.export.lowering import write_pte

            require_disk(folder, recipes.file_bytes(shape, own, backend), "The file")
            integers, path = weights.folder / WEIGHTS_FILE, folder / FILE_NAME
            made = write_pte(shape, own, backend, integers, tokenizer.metadata, path)
            return facts | {"contents": made, "run_bytes": recipes.run_bytes(shape, own, backend)}

        name, inputs = f"{_name(model, own)}-{backend}", facts | {"integers": weights.content_id}
        label, how = f"Exporting for {backend}", {"env": {"OMP_NUM_THREADS": "1"}, "stop": stop}
        return Program(workspace.compute("programs", name, inputs, label, job, **how), tokenizer)

    fit = psutil.virtual_memory().available // recipes.export_bytes(shape, options)
    with ThreadPoolExecutor(max(1, min(fit, len(backends)))) as pool:
        jobs = [pool.submit(lower_for, backend) for backend in backends]
        try:
            for job in as_completed(jobs):
                job.result()
        finally:
            stop.set()
    return [job.result() for job in jobs]


def control_for(workspace: Workspace, program: Program) -> Program | None:
    """The XNNPACK program with the same weights, made now if need be. None for a foreign file."""
    if program.backend == XNNPACK.name:
        return program
    if not program.weights:
        return None
    model = source_model(workspace, program)
    options = replace(program.options, quantization="8da4w")
    return lower(workspace, model, workspace.open(program.weights), options, [XNNPACK.name])[0]


def source_model(workspace: Workspace, program: Program) -> Model:
    for artifact in workspace.artifacts("models"):
        model = Model(artifact, program.tokenizer)
        if digest(model.content) == program.artifact.facts.get("source"):
            return model
    raise CookbookError(
        "This needs the float model, which was deleted or, with a finished .pte, never given. "
        "Run 01_setup with that model, and 02_export with `pte` empty."
    )


def with_recipe(workspace: Workspace, program: Program, recipe: str) -> Program:
    """The same model, back end and chosen sizes under another recipe, made now if need be.

    The recipe's name may be followed by `4w` or `fp16`, as in `Program.variant`.
    """
    if recipe == program.variant:
        return program
    model = source_model(workspace, program)
    options = recipes.transposed(model.shape, program.options, program.backend, recipe)
    same = (options.recipe, options.bits) == (program.recipe, program.options.bits)
    weights = workspace.open(program.weights) if same else quantize(workspace, model, options)
    return lower(workspace, model, weights, options, [program.backend])[0]


def _name(model: Model, options: Options) -> str:
    return f"{Path(model.name).name[:36]}-{options.recipe}"
