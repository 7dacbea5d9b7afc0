"""Recipes, and the checks that turn one into export options that are right for a model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nbhelpers._core.errors import CookbookError, unknown_name
from nbhelpers.model.shape import RESIDENT_FLOAT_BYTES, Shape

BACKENDS = ("vulkan", "xnnpack")
MAX_CONTEXT_LENGTH = 16384
MAX_SCORE_BYTES = 2**27  # the tuned graph holds all of a chunk's attention scores at once
TABLE, LINEARS, REST = "embedding table", "linear layers", "graph and the rest"


@dataclass(frozen=True)
class Recipe:
    rounding: str
    group_size: int
    embedding_group_size: int | None  # None leaves the table in 32-bit floats
    prefill_chunk: int | None  # None takes as many tokens at once as is safe
    cpu_graph: str  # "exact" has upstream's logits; "tuned" delegates attention too


RECIPES = {
    "tutorial": Recipe("nearest", 64, None, None, "exact"),
    "lean": Recipe("nearest", 64, 32, 256, "exact"),
    "calibrated": Recipe("gptq", 64, 32, 256, "tuned"),
}


@dataclass(frozen=True)
class Mode:
    weight_bits: int
    rounds_inputs: bool
    backends: tuple[str, ...]  # those with a kernel for it


MODES = {
    "8da4w": Mode(4, True, BACKENDS),
    "4w": Mode(4, False, ("vulkan",)),
    "8da8w": Mode(8, True, ("xnnpack",)),
}


@dataclass(frozen=True)
class Options:
    recipe: str
    quantization: str
    rounding: str
    group_size: int  # 0 is one scale for each row
    embedding_group_size: int | None
    context_length: int
    prefill_chunk: int
    cpu_graph: str

    @property
    def mode(self) -> Mode:
        return MODES[self.quantization]


def plan(
    shape: Shape,
    recipe: str,
    backends: Sequence[str] = (),
    quantization: str = "8da4w",
    *,
    group_size: int = 0,
    context_length: int = 2048,
    prefill_chunk: int = 0,
) -> Options:
    """The options for one model. A size of 0 takes the recipe's own."""
    if recipe not in RECIPES:
        raise unknown_name("recipe", recipe, RECIPES)
    if quantization not in MODES:
        raise unknown_name("quantization", quantization, MODES)
    for backend in set(backends) - set(MODES[quantization].backends):
        raise CookbookError(
            f"{backend} has no kernel for {quantization}. Set backends to "
            f"{MODES[quantization].backends[0]}, or quantization to 8da4w."
        )
    base = RECIPES[recipe]
    if MODES[quantization].weight_bits == 4:
        group_size = group_size or base.group_size
        _check_group_size(shape, group_size)
    elif group_size or base.rounding != "nearest":
        raise CookbookError(
            "8da8w has one scale for each row and needs no calibration. "
            "Use it with the recipe lean or tutorial, and leave group_size at 0."
        )
    if not 8 <= context_length <= MAX_CONTEXT_LENGTH:
        raise CookbookError(f"context_length must be from 8 to {MAX_CONTEXT_LENGTH}.")
    # Vulkan's 8da4w kernel returns garbage once a prefill has more tokens than a layer has inputs.
    longest_chunk = min(*shape.input_widths, context_length - 1)
    if prefill_chunk and not 4 <= prefill_chunk <= longest_chunk:
        raise CookbookError(
            f"prefill_chunk must be from 4 to {longest_chunk} here: shorter than the context, and "
            "no longer than the model is wide, or Vulkan's answers are silently wrong."
        )
    if base.embedding_group_size and shape.dim % 32:
        raise CookbookError(f"A 4-bit embedding needs a width that 32 divides, not {shape.dim}.")
    prefill_chunk = prefill_chunk or min(base.prefill_chunk or longest_chunk, longest_chunk)
    scores_fit = 4 * shape.n_heads * prefill_chunk * context_length <= MAX_SCORE_BYTES
    return Options(
        recipe=recipe,
        quantization=quantization,
        rounding=base.rounding,
        group_size=group_size,
        embedding_group_size=base.embedding_group_size,
        context_length=context_length,
        prefill_chunk=prefill_chunk,
        cpu_graph=base.cpu_graph if scores_fit else "exact",
    )


def transposed(shape: Shape, options: Options, recipe: str) -> Options:
    """Another recipe's 8da4w options, keeping the sizes that the user chose in `options`."""
    sizes = {"group_size": options.group_size, "context_length": options.context_length}
    usual_chunk = plan(shape, options.recipe, (), "8da4w", **sizes).prefill_chunk
    chunk = 0 if options.prefill_chunk == usual_chunk else options.prefill_chunk
    return plan(shape, recipe, (), "8da4w", prefill_chunk=chunk, **sizes)


def group_sizes(shape: Shape) -> list[int]:
    common = math.gcd(*shape.input_widths)
    return [size for size in range(32, common + 1, 32) if common % size == 0]


def _check_group_size(shape: Shape, group_size: int) -> None:
    if group_size not in (valid := group_sizes(shape)):
        widths = " and ".join(map(str, sorted(shape.input_widths)))
        raise CookbookError(
            f"group_size {group_size} does not suit this model: it must be a multiple of 32 that "
            f"divides {widths}, or layers are silently left unquantized. "
            f"Valid: {', '.join(map(str, valid)) or 'none, so choose another model'}."
        )


def estimate_parts(shape: Shape, options: Options, backend: str) -> dict[str, int]:
    # XNNPACK keeps a 16-bit scale for each group; Vulkan, a 32-bit scale and a 32-bit sum.
    per_group = 2 if backend == "xnnpack" else 8 if options.mode.rounds_inputs else 4
    per_weight = options.mode.weight_bits / 8 + per_group / (options.group_size or shape.dim)
    group = options.embedding_group_size
    table = shape.embedding_weights * (0.5 + 4 / group if group else 4)
    # The RoPE tables.
    rest = options.context_length * shape.head_dim * (8 if backend == "xnnpack" else 4)
    if backend == "vulkan":  # its file also holds one empty cache, which all blocks start from
        rest += shape.kv_cache_bytes(options.context_length) // (2 * shape.n_layers)
    return {TABLE: round(table), LINEARS: round(shape.linear_weights * per_weight), REST: rest}


def estimate_file_bytes(shape: Shape, options: Options, backend: str) -> int:
    return sum(estimate_parts(shape, options, backend).values())


def estimate_run_bytes(shape: Shape, options: Options, backend: str) -> int:
    """The least memory that a runner needs: the weights and the KV cache."""
    cache = shape.kv_cache_bytes(options.context_length)
    return estimate_file_bytes(shape, options, backend) + cache


def estimate_export_bytes(shape: Shape, options: Options) -> int:
    """One export's peak: Python and torch, a byte for each weight, and copies of the result."""
    return round(
        1.2e9 + 2 * shape.linear_weights + 2 * estimate_run_bytes(shape, options, "vulkan")
    )


def estimate_calibration_bytes(shape: Shape) -> int:
    """The checkpoint, its float copy while it writes the calibration text, and activations."""
    resident = min(4 * shape.linear_weights, RESIDENT_FLOAT_BYTES)
    return round(1.5e9 + 2 * shape.linear_weights + resident + 2e5 * shape.hidden_dim)
