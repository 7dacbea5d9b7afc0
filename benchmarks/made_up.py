"""Llama 3.2 1B's shape and tokenizer with made-up integers, for measuring speed and size.

Random weights have no large channels, as if already rotated, so they stand in for calibrated ones.
Their rows repeat, so the files shrink a hundredfold under `zstd --long`; no runtime can tell.
"""

import zlib
from dataclasses import asdict, replace
from pathlib import Path

import llama_models
import torch
from safetensors.torch import save_file

from nbhelpers.export.artifacts import WEIGHTS_FILE
from nbhelpers.model import Model, import_tokenizer
from nbhelpers.model.shape import KNOWN_SHAPES
from nbhelpers.quantize.integers import FREQUENT, TO_EMBEDDING, Quantized
from nbhelpers.workspace import tool_versions

SHAPE = replace(KNOWN_SHAPES["meta-llama/Llama-3.2-1B-Instruct"], tied=True)
STEP = 2**-8


def model(workspace):
    tokenizer = import_tokenizer(
        workspace, Path(llama_models.__path__[0]) / "llama3/tokenizer.model"
    )
    facts = {"name": "made-up-1B", "shape": asdict(SHAPE)}
    facts["tokenizer"] = workspace.relative(tokenizer.artifact.folder)

    def build(folder):
        (folder / "consolidated.00.pth").touch()  # there are only integers
        return facts

    return Model(workspace.make("models", facts["name"], facts, build), tokenizer)


def matrix(name):
    rows, width = SHAPE.tensor_shapes[name]
    is_table = rows == SHAPE.vocab_size
    seed, period = (0, 1009) if is_table else (zlib.crc32(name.encode()), 31)
    draws = torch.randint(-7, 8, (period, width), generator=torch.Generator().manual_seed(seed))
    return draws.to(torch.int8)[torch.arange(rows) % period]


class Floats:
    def __getitem__(self, name):
        size = SHAPE.tensor_shapes[name]
        return matrix(name).half().mul_(STEP) if len(size) == 2 else torch.ones(size)


def integers(workspace, _model, options):
    def build(folder):
        stored = {}
        for name, size in SHAPE.tensor_shapes.items():
            group = options.embedding_group_size if "embeddings" in name else options.group_size
            if len(size) == 1 or not group:
                stored[name] = Floats()[name]
                continue
            scales = torch.full((size[0], size[1] // group), STEP)
            scales[len(stored)] *= 2  # or a file would store equal scales only once
            stored |= Quantized(matrix(name), scales).stored(name.removesuffix(".weight"))
        if options.rounding == "gptq":
            first = Quantized.load(stored, "output", slice(SHAPE.frequent_tokens))
            stored |= Quantized(first.integers.flip(1), first.scales / 16).stored(FREQUENT)
            stored[f"{TO_EMBEDDING}.weight"] = torch.eye(SHAPE.dim)
            stored[f"{TO_EMBEDDING}.bias"] = torch.zeros(SHAPE.dim)
        save_file(stored, folder / WEIGHTS_FILE)

    inputs = {"made up": options.recipe, "group_size": options.group_size}
    inputs |= tool_versions("nbhelpers")
    return workspace.make("weights", f"made-up-1B-{options.recipe}", inputs, build)
