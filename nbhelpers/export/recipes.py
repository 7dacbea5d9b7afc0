"""Recipes, and the checks that turn one into export options that are right for a model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nbhelpers._core import CookbookError, Json, require_known, size_text
from nbhelpers.backends import BACKENDS, QUANTIZATIONS, VULKAN
from nbhelpers.model.shape import Shape

USUAL_GROUP_SIZE, USUAL_CONTEXT_LENGTH, MAX_CONTEXT_LENGTH = 64, 2048, 16384
CPU_CHUNK, GPU_CHUNK = 256, 1024
# The tuned graphs hold all of a chunk's attention scores at once. No Vulkan driver has to allow
# a larger buffer than this.
MAX_SCORE_BYTES = 2**27
TABLE, LINEARS, REST = "embedding table", "linear layers", "graph and the rest"


class Recipe(NamedTuple):
    rounding: str
    embedding_group_size: int | None  # None leaves the table in 32-bit floats
    gpu_graph: str  # "upstream" also takes as many tokens at once as the model is wide
    cpu_graph: str  # "exact" has upstream's logits; "tuned" delegates attention too


RECIPES = {
    "tutorial": Recipe("nearest", None, "upstream", "exact"),
    "lean": Recipe("nearest", 32, "tuned", "exact"),
    "calibrated": Recipe("gptq", 32, "tuned", "tuned"),
}


@dataclass(frozen=True)
class Options:
    recipe: str
    quantization: str
    group_size: int  # 0 is one scale for each row
    context_length: int
    rounding: str
    embedding_group_size: int | None
    cpu_graph: str
    prefill_chunk: int
    # The defaults are those of a record that lacks these.
    gpu_prefill_chunk: int = 0
    gpu_graph: str = "upstream"
    fp16: bool = False

    @property
    def bits(self) -> int:
        return 8 if self.quantization == "8da8w" else 4

    @property
    def rounds_inputs(self) -> bool:
        return self.quantization.startswith("8da")

    def chunk(self, backend: str) -> int:
        return (BACKENDS[backend].on_gpu and self.gpu_prefill_chunk) or self.prefill_chunk


def plan(
    shape: Shape,
    recipe: str,
    backends: Sequence[str] = (),
    quantization: str = "8da4w",
    *,
    group_size: int = 0,
    context_length: int = 0,
    prefill_chunk: int = 0,
    fp16: bool = False,
) -> Options:
    """The options for one model. A size of 0 takes the recipe's own."""
    base = RECIPES[require_known("recipe", recipe, RECIPES)]
    _check_choices(base, backends, quantization, fp16)
    if quantization != "8da8w":
        _check_group_size(shape, group_size := group_size or USUAL_GROUP_SIZE)
    elif group_size or base.rounding != "nearest":
        raise CookbookError(
            "8da8w has one scale for each row and needs no calibration. "
            "Use it with the recipe lean or tutorial, and leave group_size at 0."
        )
    if base.embedding_group_size and shape.dim % 32:
        raise CookbookError(f"A 4-bit embedding needs a width that 32 divides, not {shape.dim}.")
    context = _context_length(shape, context_length)
    cpu_chunk, gpu_chunk = _chunks(shape, base, context, prefill_chunk)
    if 4 * shape.n_heads * cpu_chunk * context > MAX_SCORE_BYTES:
        base = base._replace(cpu_graph="exact")
    chosen: Json = base._asdict() | {"prefill_chunk": cpu_chunk, "gpu_prefill_chunk": gpu_chunk}
    return Options(recipe, quantization, group_size, context, fp16=fp16, **chosen)


def _check_choices(recipe: Recipe, backends: Sequence[str], quantization: str, fp16: bool) -> None:
    require_known("quantization", quantization, QUANTIZATIONS)
    records = [BACKENDS[require_known("back end", name, BACKENDS)] for name in backends]
    for name in (each.name for each in records if quantization not in each.quantizations):
        raise CookbookError(f"{name} has no kernel for {quantization}. Change one of the two.")
    if fp16 and recipe.rounding == "nearest":
        raise CookbookError(
            "fp16 needs the rotated weights of the recipe calibrated. Without them, a few hidden "
            "values are too large for 16 bits, and the text is silently wrong."
        )
    if fp16 and records and not any(each.on_gpu for each in records):
        raise CookbookError("fp16 changes only a GPU's file. Add vulkan to backends, or drop fp16.")


def _context_length(shape: Shape, wanted: int) -> int:
    longest = min(shape.max_context or MAX_CONTEXT_LENGTH, MAX_CONTEXT_LENGTH)
    if wanted and not 8 <= wanted <= longest:
        why = ", the most that this model is made for" if longest == shape.max_context else ""
        raise CookbookError(f"context_length must be from 8 to {longest}{why}.")
    return wanted or min(USUAL_CONTEXT_LENGTH, longest)


def _chunks(shape: Shape, recipe: Recipe, context_length: int, wanted: int) -> tuple[int, int]:
    """The tokens in one prefill call, on the CPU and on the GPU."""
    longest = context_length - 1
    if wanted and not 4 <= wanted <= longest:
        raise CookbookError(f"prefill_chunk must be from 4 to {longest}: shorter than the context.")
    if wanted or recipe.gpu_graph == "upstream":
        return (chunk := wanted or min(*shape.input_widths, longest)), chunk
    fits = MAX_SCORE_BYTES // (4 * shape.n_heads * context_length) // 32 * 32
    return min(CPU_CHUNK, longest), min(GPU_CHUNK, max(fits, 32), longest)


def _check_group_size(shape: Shape, group_size: int) -> None:
    common = math.gcd(*shape.input_widths)
    if group_size not in (valid := [n for n in range(32, common + 1, 32) if common % n == 0]):
        widths = " and ".join(map(str, sorted(shape.input_widths)))
        raise CookbookError(
            f"group_size {group_size} does not suit this model: it must be a multiple of 32 that "
            f"divides {widths}, or layers are silently left unquantized. "
            f"Valid: {', '.join(map(str, valid)) or 'none, so choose another model'}."
        )


def transposed(shape: Shape, options: Options, backend: str, variant: str) -> Options:
    """The options of a variant such as `calibrated 4w`, keeping the sizes that the user chose."""
    recipe, *words = variant.split()
    quantization = next((word for word in words if word != "fp16"), "8da4w")
    sizes: Json = {"context_length": options.context_length}
    if quantization != "8da8w":
        sizes["group_size"] = options.group_size
    if options.chunk(backend) != plan(shape, options.recipe, **sizes).chunk(backend):
        sizes["prefill_chunk"] = options.chunk(backend)
    return plan(shape, recipe, [backend], quantization, fp16="fp16" in words, **sizes)


def estimate_parts(shape: Shape, options: Options, backend: str) -> dict[str, int]:
    on_gpu, rotated = BACKENDS[backend].on_gpu, options.rounding == "gptq"
    group, table_group = options.group_size or shape.dim, options.embedding_group_size
    block_groups = (shape.linear_weights - shape.embedding_weights) / group
    finer = rotated * shape.frequent_tokens * shape.dim
    output_groups = (shape.embedding_weights + finer) / group
    # XNNPACK keeps a 16-bit scale for each group. Vulkan keeps a 32-bit scale, and a 32-bit sum
    # for the layers whose inputs' scales are measured.
    sums = block_groups + output_groups * (options.gpu_graph == "upstream")
    if rotated:
        measured = shape.n_heads * shape.head_dim + shape.hidden_dim
        sums = shape.n_layers * shape.dim * measured / group
    linears = (shape.linear_weights + finer) * options.bits / 8
    linears += (4 if on_gpu else 2) * (block_groups + output_groups)
    linears += 4 * sums * (on_gpu and options.rounds_inputs)
    table = shape.embedding_weights * (0.5 + 4 / table_group if table_group else 4)
    if on_gpu and rotated and shape.tied:  # its own copy of the scales, and one float layer
        table, linears = 4 * output_groups, linears + 4 * shape.dim**2
    rest = options.context_length * shape.head_dim * (4 if on_gpu else 8)  # RoPE's tables
    if on_gpu:  # its file also holds one empty cache, which all blocks start from
        rest += shape.kv_cache_bytes(options.context_length) // (2 * shape.n_layers)
    return {TABLE: round(table), LINEARS: round(linears), REST: rest}


def file_bytes(shape: Shape, options: Options, backend: str) -> int:
    return sum(estimate_parts(shape, options, backend).values())


def run_bytes(shape: Shape, options: Options, backend: str) -> int:
    """The least memory that a runner needs: the weights and the KV cache."""
    return file_bytes(shape, options, backend) + shape.kv_cache_bytes(options.context_length)


def estimates(shape: Shape, options: Options, backend: str) -> dict[str, str]:
    sizes = {"file": file_bytes, "least memory to run": run_bytes}
    return {name: size_text(size(shape, options, backend)) for name, size in sizes.items()}


def export_bytes(shape: Shape, options: Options) -> int:
    """One export's peak: Python and torch, a byte for each weight, and copies of the result."""
    return round(1.2e9 + 2 * shape.linear_weights + 2 * run_bytes(shape, options, VULKAN.name))
