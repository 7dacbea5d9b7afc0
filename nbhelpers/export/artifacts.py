"""Export: quantize a model once, then lower it to a `.pte` for each back end."""

import json
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import psutil

from nbhelpers._core.errors import CookbookError
from nbhelpers.backends import BACKENDS, VULKAN, XNNPACK
from nbhelpers.export import recipes
from nbhelpers.export.program import FILE_NAME, Program
from nbhelpers.export.recipes import Options
from nbhelpers.model import Model
from nbhelpers.model.chats import Text, read_text_or_chats, text_id
from nbhelpers.target import Host
from nbhelpers.workspace import (
    Artifact,
    Json,
    Workspace,
    digest,
    require_disk,
    tool_versions,
)

WEIGHTS_FILE = "quantized.safetensors"
TOOLS = ("nbhelpers", "executorch", "torch", "torchao")


def quantize(
    workspace: Workspace, model: Model, options: Options, calibration_text: str = ""
) -> Artifact:
    """The integers and scales that every back end gets. `calibration_text` is a file's path."""
    calibrated = options.rounding != "nearest"
    if calibration_text and not calibrated:
        raise CookbookError(
            f"The recipe {options.recipe} does not calibrate. Use the recipe calibrated, or "
            "leave calibration_text empty."
        )
    text = read_text_or_chats(calibration_text) if calibration_text else None
    settings = {
        "bits": options.mode.weight_bits,
        "group_size": options.group_size,
        "embedding_group_size": options.embedding_group_size,
        "rounding": options.rounding,
    }
    inputs = {
        "model": model.content,
        **settings,
        "text": None if text is None else text_id(text),
        "tools": tool_versions(*TOOLS),
    }

    def build(folder: Path) -> Json:
        require_disk(
            folder, recipes.estimate_file_bytes(model.shape, options, VULKAN.name), "Quantizing"
        )
        job = partial(_choose_integers, model, settings, text, folder / WEIGHTS_FILE)
        with Host.busy():
            label = "Calibrating" if calibrated else "Rounding"
            return workspace.in_worker(label, job)

    return workspace.make("weights", f"{_short_name(model)}-{options.recipe}", inputs, build)


def lower(
    workspace: Workspace, model: Model, weights: Artifact, options: Options, backends: Sequence[str]
) -> list[Program]:
    """One program for each back end, made side by side when the free memory allows."""
    fit = psutil.virtual_memory().available // recipes.estimate_export_bytes(model.shape, options)
    cancel = threading.Event()
    with ThreadPoolExecutor(max(1, min(fit, len(backends)))) as pool:
        jobs = [
            pool.submit(_lower_one, workspace, model, weights, options, backend, cancel)
            for backend in backends
        ]
        try:
            for job in as_completed(jobs):
                job.result()
        finally:
            cancel.set()
    return [job.result() for job in jobs]


def control_for(workspace: Workspace, program: Program) -> Program | None:
    """The XNNPACK program with the same weights, made now if need be. None for a foreign file."""
    facts = program.artifact.facts
    if program.backend == XNNPACK.name:
        return program
    if "weights" not in facts:
        return None
    model, weights = source_model(workspace, program), workspace.open(facts["weights"])
    options = replace(program.options, quantization="8da4w")
    return lower(workspace, model, weights, options, [XNNPACK.name])[0]


def source_model(workspace: Workspace, program: Program) -> Model:
    if "source" not in program.artifact.facts:
        raise CookbookError(
            "This needs the float model, and 02_export was given a finished .pte. "
            "Run 01_setup with its model, and 02_export with `pte` empty."
        )
    for artifact in workspace.artifacts("models"):
        model = Model(artifact, program.tokenizer)
        if digest(model.content) == program.artifact.facts["source"]:
            return model
    raise CookbookError("The float model is no longer in the workspace. Run 01_setup again.")


def with_recipe(workspace: Workspace, program: Program, recipe: str) -> Program:
    """The same model, back end and chosen sizes under another recipe, made now if need be.

    The recipe's name may be followed by `4w` or `fp16`, as in `Program.variant`.
    """
    if recipe == program.variant:
        return program
    model = source_model(workspace, program)
    options = recipes.transposed(model.shape, program.options, program.backend, recipe)
    weights = program.artifact.facts["weights"]
    same = (
        options.recipe == program.recipe
        and options.mode.weight_bits == program.options.mode.weight_bits
    )
    integers = workspace.open(weights) if same else quantize(workspace, model, options)
    return lower(workspace, model, integers, options, [program.backend])[0]


def upstream_command(model: Model, options: Options, backend: str) -> list[str | Path]:
    """The command that gives the same program with upstream's exporter, rounding aside."""
    factor, embedding = (model.shape.rope_scaling or {}).get("factor"), options.embedding_group_size
    return [
        *("python", "-m", "executorch.examples.models.llama.export_llama"),
        *("-c", model.weights_path, "-p", model.weights_path.with_name("params.json")),
        *("--model", "llama3_2" if factor == 32 else "llama3_1", "-d", "fp32"),
        *BACKENDS[backend].upstream_flags,
        *("-qmode", options.quantization, "-G", str(options.group_size)),
        *(["-E", f"4,{embedding}"] if embedding else []),
        *("--max_seq_length", str(options.chunk(backend) + 1)),
        *("--max_context_length", str(options.context_length)),
        *("-kv", "--use_sdpa_with_kv_cache", "--metadata", json.dumps(_token_metadata(model))),
    ]


def _token_metadata(model: Model) -> Json:
    bos = {} if model.tokenizer.bos_id is None else {"get_bos_id": model.tokenizer.bos_id}
    return {"append_eos_to_prompt": 0, **bos, "get_eos_ids": model.tokenizer.eos_ids}


def _lower_one(
    workspace: Workspace,
    model: Model,
    weights: Artifact,
    options: Options,
    backend: str,
    cancel: threading.Event,
) -> Program:
    tokenizer = model.tokenizer
    options = options if BACKENDS[backend].on_gpu else replace(options, fp16=False)
    facts = {
        "model": model.name,
        "recipe": options.recipe,
        "backend": backend,
        "options": asdict(options),
        "source": digest(model.content),
        "weights": workspace.relative(weights.folder),
        "tokenizer": workspace.relative(tokenizer.artifact.folder),
    }

    def build(folder: Path) -> Json:
        require_disk(folder, recipes.estimate_file_bytes(model.shape, options, backend), "The file")
        job = partial(_write, model, weights, options, backend, folder / FILE_NAME)
        with Host.busy():
            made = workspace.in_worker(
                f"Exporting for {backend}", job, env={"OMP_NUM_THREADS": "1"}, cancel=cancel
            )
        return (
            facts | made | {"run_bytes": recipes.estimate_run_bytes(model.shape, options, backend)}
        )

    inputs = {**facts, "integers": weights.content_id, "tools": tool_versions(*TOOLS)}
    label = f"{_short_name(model)}-{options.recipe}-{backend}"
    return Program(workspace.make("programs", label, inputs, build), tokenizer)


def _choose_integers(model: Model, settings: Json, text: Text | None, path: Path) -> Json:
    from nbhelpers.quantize.checkpoint import write_integers

    return write_integers(model, settings, text, path)


def _write(model: Model, weights: Artifact, options: Options, backend: str, path: Path) -> Json:
    from nbhelpers.export.lowering import write_pte

    integers, metadata = weights.folder / WEIGHTS_FILE, _token_metadata(model)
    return write_pte(model.shape, options, backend, integers, metadata, path)


def _short_name(model: Model) -> str:
    return model.name.rpartition("/")[2][:36]
