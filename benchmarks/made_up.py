"""Larger models' shapes with made-up quantized weights, for measuring speed and size.

Random weights have no large channels, as if already rotated, so they stand in for calibrated ones.
Their rows repeat, so the files shrink a hundredfold under `zstd --long`; no runtime can tell.
All take Llama 3's tokenizer.
"""

import zlib
from dataclasses import asdict, replace
from pathlib import Path

import llama_models
import torch
from safetensors.torch import save_file

from nbhelpers.export.artifacts import WEIGHTS_FILE
from nbhelpers.model import Model, Shape, import_tokenizer
from nbhelpers.model.shape import KNOWN_SHAPES
from nbhelpers.quantize import precision
from nbhelpers.quantize.weights import Quantized
from nbhelpers.workspace import tool_versions

SHAPES = {
    "1B": replace(KNOWN_SHAPES["meta-llama/Llama-3.2-1B-Instruct"], tied=True),
    "Qwen3-0.6B": Shape(1024, 28, 16, 8, 128, 3072, 151936, 1e-6, 1e6, qk_norm=True, tied=True),
}
STEP = 2**-8


def model(workspace, size):
    """A model of one of the `SHAPES`, which has no float weights."""
    vocabulary = Path(llama_models.__path__[0]) / "llama3/tokenizer.model"
    tokenizer = import_tokenizer(workspace, vocabulary)
    facts = {"name": f"made-up-{size}", "shape": asdict(SHAPES[size]), "base_model": None}
    facts |= {"licence": None, "tokenizer": tokenizer.artifact.place}

    def build(folder):
        (folder / "consolidated.00.pth").touch()
        return facts

    return Model(workspace.make("models", facts["name"], facts, build), tokenizer)


def matrix(shape, name):
    """A layer's integers. The embedding's are the output layer's."""
    rows, width = shape.tensor_shapes[name]
    is_table = rows == shape.vocab_size
    seed, period = (0, 1009) if is_table else (zlib.crc32(name.encode()), 31)
    draws = torch.randint(-7, 8, (period, width), generator=torch.Generator().manual_seed(seed))
    return draws.to(torch.int8)[torch.arange(rows) % period]


class Floats:
    """The same weights in floats, each made when it is asked for."""

    def __init__(self, shape):
        self.shape = shape

    def __getitem__(self, name):
        size = self.shape.tensor_shapes[name]
        return matrix(self.shape, name).half().mul_(STEP) if len(size) == 2 else torch.ones(size)


def add_8_bit_forms(shape, stored):
    """Add what else calibration stores, with the embedding in the output layer."""
    del stored["tok_embeddings.weight"], stored["tok_embeddings.scales"]
    stored[f"{precision.TO_EMBEDDING}.weight"] = torch.eye(shape.dim)
    stored[f"{precision.TO_EMBEDDING}.bias"] = torch.zeros(shape.dim)
    for name in [key.removesuffix(".scales") for key in stored if key.endswith(".scales")]:
        coarse = Quantized.load(stored, name)
        fine = Quantized(coarse.integers.flip(1), coarse.scales / 16)
        if name == "output":
            stored |= fine.stored(precision.FREQUENT)
            continue
        whole = Quantized(coarse.integers * 16 + fine.integers, fine.scales[:, :1], bits=8)
        stored |= fine.stored(name + precision.FINE) | whole.stored(name + precision.WHOLE)
        stored[name + precision.ERROR] = torch.tensor(1.0)
    for name in precision.output_rows(shape):
        stored[name + precision.ERROR] = torch.tensor(1.0)


def quantize(workspace, model, options):
    """What `export.quantize` would give for a `model` of this module."""
    shape = model.shape

    def build(folder):
        stored = {}
        for name, size in shape.tensor_shapes.items():
            group = options.embedding_group_size if "embeddings" in name else options.group_size
            if len(size) == 1 or not group:
                stored[name] = Floats(shape)[name]
                continue
            scales = torch.full((size[0], size[1] // group), STEP)
            scales[len(stored)] *= 2  # or a file would store equal scales only once
            stored |= Quantized(matrix(shape, name), scales).stored(name.removesuffix(".weight"))
        if options.is_calibrated:
            add_8_bit_forms(shape, stored)
        save_file(stored, folder / WEIGHTS_FILE)

    inputs = {"made up": model.name, **options.weight_settings._asdict()}
    inputs |= tool_versions("nbhelpers")
    return workspace.make("weights", f"{model.name}-{options.recipe}", inputs, build)
