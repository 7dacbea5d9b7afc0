"""The workspace's cache around the exporter: quantized weights and programs as artifacts."""

import threading
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from nbhelpers._core import CookbookError, Json, process
from nbhelpers.backends import XNNPACK
from nbhelpers.export import dial, sizes
from nbhelpers.export.options import USUAL_QUANTIZATION, Options
from nbhelpers.export.program import FILE_NAME, Program
from nbhelpers.export.recipes import (
    plan_variant,
    require_calibration,
    require_supported,
)
from nbhelpers.export.side_by_side import ONE_THREAD, for_each_backend
from nbhelpers.model import Model
from nbhelpers.model.answer_mask import answer_opening, mask_table
from nbhelpers.model.chats import CALIBRATION_TEXT, read_text_or_chats, text_id
from nbhelpers.model.json_schema import read_schema
from nbhelpers.quantize.precision import share_in_8_bits
from nbhelpers.workspace import Artifact, Workspace, digest, require_disk

WEIGHTS_FILE = "quantized.safetensors"


def quantize(
    workspace: Workspace, model: Model, options: Options, calibration_text: str = ""
) -> Artifact:
    """The quantized weights that every back end gets. `calibration_text` is a file's path."""
    is_users_text = bool(calibration_text)
    if is_users_text:
        require_calibration(options)
    if options.json_schema:
        answer_opening(model.tokenizer)  # which raises now, and not after a long calibration
    text = read_text_or_chats(calibration_text or CALIBRATION_TEXT)
    settings = options.weight_settings
    inputs = {
        **settings._asdict(),
        "model": model.content,
        "text": text_id(text) if options.is_calibrated else None,
        "own": is_users_text,
    }

    def job(folder: Path) -> Json:
        from nbhelpers.model.convert import read_weights
        from nbhelpers.quantize.checkpoint import write_quantized

        require_disk(folder, sizes.weights_bytes(model.shape, options), "Quantizing")
        outcome = write_quantized(
            model.shape,
            read_weights(model.weights_path),
            model.tokenizer,
            settings,
            text if is_users_text else None,
            folder / WEIGHTS_FILE,
        )
        return outcome._asdict()

    label = "Calibrating" if options.is_calibrated else "Rounding"
    name = _name(model, options)
    return workspace.compute("weights", name, inputs, label, job, env=process.REUSING_MEMORY)


def lower(
    workspace: Workspace, model: Model, weights: Artifact, options: Options, backends: Sequence[str]
) -> list[Program]:
    """One program for each back end, made side by side when the free memory allows."""
    for backend in backends:
        require_supported(options, backend)

    path = weights.folder / WEIGHTS_FILE
    mask = None
    if options.max_megabytes:  # which must hold the mask too
        mask = mask_table(options.json_schema, model.tokenizer, model.shape.vocab_size)
    chosen = {name: dial.choose(model.shape, options, name, path, mask) for name in backends}

    def lower_one(backend: str, stop: threading.Event) -> Program:
        return _lower(workspace, model, weights, chosen[backend], backend, stop)

    return for_each_backend(lower_one, backends, sizes.export_bytes(model.shape, options))


def _lower(
    workspace: Workspace,
    model: Model,
    weights: Artifact,
    options: Options,
    backend: str,
    stop: threading.Event,
) -> Program:
    shape = model.shape
    weights_path = weights.folder / WEIGHTS_FILE
    templates = workspace.root / "templates"
    facts = {
        "model": model.name,
        "source": digest(model.content),
        "tokenizer": model.tokenizer.artifact.place,
        "weights": weights.place,
        "recipe": options.recipe,
        "backend": backend,
        "options": asdict(options),
    }

    def job(folder: Path) -> Json:
        from nbhelpers.export.writing import write_program

        require_disk(folder, sizes.file_bytes(shape, options, backend), "The file")
        path = folder / FILE_NAME
        table = mask_table(options.json_schema, model.tokenizer, shape.vocab_size)
        metadata = model.tokenizer.metadata
        contents = write_program(
            shape, options, backend, weights_path, metadata, path, table, templates
        )
        run_bytes = sizes.run_bytes(shape, options, backend, path.stat().st_size)
        return {**facts, "contents": contents, "run_bytes": run_bytes}

    artifact = workspace.compute(
        "programs",
        name=f"{_name(model, options)}-{backend}",
        inputs={**facts, "integers": weights.content_id},
        label=f"Exporting for {backend}",
        job=job,
        env=ONE_THREAD,
        stop=stop,
    )
    return Program(artifact, model.tokenizer)


def control_for(workspace: Workspace, program: Program) -> Program | None:
    """The XNNPACK program with the same weights, made now if need be. None for a foreign file."""
    if program.backend == XNNPACK.name:
        return program
    if not program.weights:
        return None
    model = source_model(workspace, program)
    # With a size of the user's choice it has the same 8-bit layers, and else the CPU's usual ones.
    upgrades = program.options.upgrades if program.options.max_megabytes else None
    options = replace(
        program.options, quantization=USUAL_QUANTIZATION, max_megabytes=0.0, upgrades=upgrades
    )
    (twin,) = lower(workspace, model, workspace.open(program.weights), options, [XNNPACK.name])
    return twin


def source_model(workspace: Workspace, program: Program) -> Model:
    """The float model that a program was exported from."""
    for artifact in workspace.artifacts("models"):
        model = Model(artifact, program.tokenizer)
        if program.is_made_from(model):
            return model
    raise CookbookError(
        "This needs the float model, which was deleted or, with a finished .pte, never given. "
        "Run 01_setup with that model, and 02_export with `pte` empty."
    )


def with_recipe(workspace: Workspace, program: Program, recipe: str) -> Program:
    """The same model, back end and chosen sizes under another recipe, made now if need be.

    The recipe's name may be followed by `4w`, `fp16` or `int8`, as in `Program.variant`.
    """
    if recipe == program.variant:
        return program
    model = source_model(workspace, program)
    options = plan_variant(model.shape, program.options, program.backend, recipe)
    if options.weight_settings == program.options.weight_settings:
        weights = workspace.open(program.weights)  # which keeps the user's calibration text
    else:
        weights = quantize(workspace, model, options)
    (other,) = lower(workspace, model, weights, options, [program.backend])
    return other


def with_schema(workspace: Workspace, program: Program, json_schema: str | Path) -> Program:
    """The same file with another schema, or with none for "". It is made now if need be."""
    options = replace(program.options, json_schema=read_schema(json_schema) if json_schema else "")
    if options == program.options:
        return program
    options = replace(options, max_megabytes=0.0)  # it keeps its 8-bit layers, whatever a mask adds
    model, weights = source_model(workspace, program), workspace.open(program.weights)
    (other,) = lower(workspace, model, weights, options, [program.backend])
    return other


def why_larger(workspace: Workspace, program: Program) -> str:
    """What calibration added to a file, beyond `lean`'s, as a sentence. Empty if nothing."""
    if not program.weights or not program.options.is_calibrated:
        return ""
    shape = source_model(workspace, program).shape
    share = share_in_8_bits(shape, program.options.upgrades or ())
    reason = (
        f"Calibration gave 8 bits to {share:.0%} of the {program.backend} file's linear weights"
    )
    weights_path = workspace.open(program.weights).folder / WEIGHTS_FILE
    if shape.tied and not dial.has_one_table(weights_path):
        megabytes = program.contents["bytes"][sizes.TABLE] / 1e6
        reason += (
            f", and kept an embedding table of {megabytes:.0f} MB, because sharing the output "
            "layer's would have added over a tenth to the error on the calibration text"
        )
    return f"{reason}."


def _name(model: Model, options: Options) -> str:
    return f"{Path(model.name).name[:36]}-{options.recipe}"
