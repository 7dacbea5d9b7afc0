"""Export: quantize a model once, then lower it to a `.pte` for each back end."""

import shutil
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, replace
from pathlib import Path

import psutil

from nbhelpers import worker
from nbhelpers.console import shorten
from nbhelpers.errors import CookbookError
from nbhelpers.export import recipes
from nbhelpers.export.program import FILE_NAME, Program
from nbhelpers.export.recipes import RECIPES, Options, plan
from nbhelpers.model import Model, import_tokenizer
from nbhelpers.target import Host
from nbhelpers.textfile import read_text
from nbhelpers.workspace import (
    Artifact,
    Json,
    Workspace,
    digest,
    file_sha256,
    require_disk,
    tool_versions,
)

__all__ = ["RECIPES", "Options", "Program", "adopt", "control_for", "lower", "plan", "quantize"]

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
    text = read_text(calibration_text).strip() if calibration_text else None
    settings = {
        "bits": options.mode.weight_bits,
        "group_size": options.group_size,
        "embedding_group_size": options.embedding_group_size,
    }
    inputs = {
        "model": model.content,
        **settings,
        "rounding": options.rounding,
        "text": text if text is None else digest(text),
        "tools": tool_versions(*TOOLS),
    }

    def build(folder: Path) -> Json:
        require_disk(folder, recipes.estimate_file_bytes(model.shape, options, "vulkan"), "This")
        arguments = {**settings, "path": folder / WEIGHTS_FILE}
        if calibrated:
            label, function = "Calibrating", "nbhelpers.calibrate:calibrate_checkpoint"
            where = {
                "workspace": workspace.root,
                "model": workspace.relative(model.artifact.folder),
            }
            arguments |= {**where, "text": text}
        else:
            label, function = "Rounding", "nbhelpers.export.quantized:round_checkpoint"
            arguments |= {"checkpoint": model.weights_path}
        with Host.busy():
            return worker.call(workspace, label, function, arguments)

    return workspace.make("weights", f"{_short_name(model)}-{options.recipe}", inputs, build)


def lower(
    workspace: Workspace, model: Model, weights: Artifact, options: Options, backends: Sequence[str]
) -> list[Program]:
    """One program for each back end, made side by side when the free memory allows."""
    recipes.check_backends(options, list(backends))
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
    if program.backend == "xnnpack":
        return program
    if "weights" not in facts:
        return None
    model, weights = Model.open(workspace, facts["source"]), workspace.open(facts["weights"])
    options = replace(Options(**facts["options"]), quantization="8da4w")
    return lower(workspace, model, weights, options, ["xnnpack"])[0]


def adopt(workspace: Workspace, pte: str, tokenizer_file: str) -> Program:
    """Take in a `.pte` that was exported elsewhere, with its tokenizer."""
    path = Path(pte).expanduser()
    if not path.is_file():
        raise CookbookError(f"There is no .pte at {pte}. Check the path.")
    if not tokenizer_file:
        raise CookbookError("With `pte`, also set `tokenizer` to its tokenizer.json or .model.")
    tokenizer = import_tokenizer(workspace, Path(tokenizer_file).expanduser())
    facts = {
        "model": path.stem,
        "recipe": "imported",
        "tokenizer": workspace.relative(tokenizer.artifact.folder),
    }

    def build(folder: Path) -> Json:
        function = "nbhelpers.export.contents:read_contents"
        contents = worker.call(workspace, "Reading", function, {"path": path.resolve()})["contents"]
        _check_foreign(
            shorten(path), contents, tokenizer.backend.get_vocab_size(), tokenizer.eos_ids
        )
        require_disk(folder, path.stat().st_size, "A copy of the file")
        shutil.copyfile(path, folder / FILE_NAME)
        backend = "vulkan" if "vulkan" in contents["backends"] else "xnnpack"
        return {**facts, "backend": backend, "contents": contents}

    inputs = {**facts, "file": file_sha256(path), "tools": tool_versions(*TOOLS)}
    return Program(workspace.make("programs", path.stem, inputs, build), tokenizer)


def _check_foreign(name: str, contents: Json, tokens: int, eos_ids: list[int]) -> None:
    metadata = contents["metadata"]
    if not contents["backends"] or not set(contents["backends"]) <= set(recipes.BACKENDS):
        found = ", ".join(contents["backends"]) or "no back end"
        raise CookbookError(f"{name} is for {found}. Export it for Vulkan or XNNPACK.")
    if not metadata.get("use_kv_cache") or "get_max_seq_len" not in metadata:
        raise CookbookError(f"{name} has no KV cache. Export it with -kv.")
    if contents["forces_fp16"]:
        raise CookbookError(
            f"{name} was exported with --vulkan-force-fp16, which can give wrong text with no "
            "error. Export it without that flag."
        )
    # Tables are often padded a little, but another model's vocabulary differs by far more.
    declared_eos = metadata.get("get_eos_ids") or eos_ids
    if not 0 <= contents["vocab_size"] - tokens <= 1024 or not set(declared_eos) & set(eos_ids):
        raise CookbookError(
            f"{name} has {contents['vocab_size']:,} tokens and stops at {declared_eos}; the "
            f"tokenizer has {tokens:,} and stops at {eos_ids}. Another model's tokenizer gives "
            "garbage: use the one that the file was exported with."
        )


def _lower_one(
    workspace: Workspace,
    model: Model,
    weights: Artifact,
    options: Options,
    backend: str,
    cancel: threading.Event,
) -> Program:
    tokenizer = model.tokenizer
    facts = {
        "model": model.name,
        "recipe": options.recipe,
        "backend": backend,
        "options": asdict(options),
        "source": workspace.relative(model.artifact.folder),
        "weights": workspace.relative(weights.folder),
        "tokenizer": workspace.relative(tokenizer.artifact.folder),
        "run_bytes": recipes.estimate_run_bytes(model.shape, options, backend),
    }

    def build(folder: Path) -> Json:
        require_disk(folder, recipes.estimate_file_bytes(model.shape, options, backend), "The file")
        arguments = {
            "shape": asdict(model.shape),
            "options": asdict(options),
            "backend": backend,
            "weights": weights.folder / WEIGHTS_FILE,
            "token_metadata": recipes.token_metadata(tokenizer.bos_id, tokenizer.eos_ids),
            "path": folder / FILE_NAME,
        }
        label, function = f"Exporting for {backend}", "nbhelpers.export.lower:lower"
        one_thread = {"OMP_NUM_THREADS": "1"}
        with Host.busy():
            made = worker.call(workspace, label, function, arguments, env=one_thread, cancel=cancel)
        return facts | made

    made_from = {name: value for name, value in facts.items() if name != "source"}
    inputs = {**made_from, "integers": weights.content_id, "tools": tool_versions(*TOOLS)}
    label = f"{_short_name(model)}-{options.recipe}-{backend}"
    return Program(workspace.make("programs", label, inputs, build), tokenizer)


def _short_name(model: Model) -> str:
    return model.name.rpartition("/")[2][:36]
