"""Recipes, and the checks that turn one into export options that are right for a model."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nbhelpers._core import CookbookError, Json, require_known
from nbhelpers.backends import BACKENDS, QUANTIZATIONS
from nbhelpers.export.dial import require_room
from nbhelpers.export.options import USUAL_QUANTIZATION, Options
from nbhelpers.export.sizes import score_bytes
from nbhelpers.model.json_schema import read_schema
from nbhelpers.model.shape import Shape

USUAL_GROUP_SIZE = 64
USUAL_CONTEXT_LENGTH = 2048
MAX_CONTEXT_LENGTH = 16384
KV_CACHES = ("float32", "int8")
CPU_CHUNK = 256
LONGEST_GPU_CHUNK = 1024
# With any other group size, a Vulkan shader sums a group wrongly, and reports no error.
GPU_GROUP_SIZES = (32, 64, 128)
# The tuned graphs hold all of a chunk's attention scores at once. No Vulkan driver has to allow
# a larger buffer than this.
MAX_SCORE_BYTES = 2**27
# Before ExecuTorch 1.5, an element-wise operator starts one work group for each 64 values, and
# an Adreno GPU takes no more than 65,535 of those.
MAX_VALUES_IN_A_DISPATCH = 65_535 * 64


class Recipe(NamedTuple):
    """The choices that go together under one name."""

    rounding: str  # "nearest" or "gptq"
    embedding_group_size: int | None  # None leaves the table in 32-bit floats
    gpu_graph: str  # "upstream" is ExecuTorch's own Llama; "tuned" is ours
    cpu_graph: str  # "exact" has upstream's logits; "tuned" is faster
    prompt_cache: bool

    @property
    def takes_a_schema(self) -> bool:
        """Whether its graphs are ours, around which a mask can go."""
        return self.gpu_graph == "tuned"


RECIPES = {
    "tutorial": Recipe("nearest", None, "upstream", "exact", prompt_cache=False),
    "lean": Recipe("nearest", 32, "tuned", "exact", prompt_cache=True),
    "calibrated": Recipe("gptq", 32, "tuned", "tuned", prompt_cache=True),
}


def plan(
    shape: Shape,
    recipe: str,
    backends: Sequence[str] = (),
    quantization: str = USUAL_QUANTIZATION,
    *,
    group_size: int = 0,
    context_length: int = 0,
    prefill_chunk: int = 0,
    fp16: bool = False,
    prompt_cache: bool = True,
    kv_cache: str = "float32",
    json_schema: str | Path | Json = "",
    max_megabytes: float = 0,
) -> Options:
    """The options for one model. A size of 0 takes the recipe's own.

    `tutorial` is the baseline, so it never has a prompt cache. `json_schema` is a file, or the
    parsed schema.
    """
    chosen = RECIPES[require_known("recipe", recipe, RECIPES)]
    require_known("quantization", quantization, QUANTIZATIONS)
    require_known("kv_cache", kv_cache, KV_CACHES)
    for backend in backends:
        require_known("back end", backend, BACKENDS)
    _check_fp16(fp16, chosen, backends)
    if kv_cache == "int8" and backends and all(BACKENDS[name].on_gpu for name in backends):
        raise CookbookError(
            "kv_cache changes only the CPU's file. Add xnnpack to backends, or use fp16, which "
            "halves the GPU's KV cache."
        )
    if chosen.embedding_group_size and shape.dim % 32:
        raise CookbookError(f"A 4-bit embedding needs a width that 32 divides, not {shape.dim}.")

    context_length = _context_length(shape, context_length)
    cpu_chunk, gpu_chunk = _chunks(shape, chosen, context_length, prefill_chunk, fp16)
    scores_fit = score_bytes(shape, cpu_chunk, context_length) <= MAX_SCORE_BYTES
    options = Options(
        recipe=recipe,
        quantization=quantization,
        group_size=_group_size(shape, chosen, quantization, group_size),
        context_length=context_length,
        rounding=chosen.rounding,
        embedding_group_size=chosen.embedding_group_size,
        cpu_graph=chosen.cpu_graph if scores_fit else "exact",
        prefill_chunk=cpu_chunk,
        gpu_prefill_chunk=gpu_chunk,
        gpu_graph=chosen.gpu_graph,
        fp16=fp16,
        prompt_cache=prompt_cache and chosen.prompt_cache,
        kv_cache=kv_cache,
        json_schema=_json_schema(chosen, json_schema),
        max_megabytes=float(max_megabytes),
        upgrades=None,
    )
    if max_megabytes and not options.is_calibrated:
        raise CookbookError(
            "max_megabytes needs calibration, which finds the layers that lose most. "
            "Use the recipe calibrated, or leave max_megabytes at 0."
        )
    for backend in backends:
        require_supported(options, backend)
    require_room(shape, options, backends)
    return options


def require_supported(options: Options, backend: str) -> None:
    """Refuse options that a back end lacks a kernel for, or would compute wrongly."""
    if options.quantization not in BACKENDS[backend].quantizations:
        raise CookbookError(
            f"{backend} has no kernel for {options.quantization}. Change one of the two."
        )
    if BACKENDS[backend].on_gpu and options.group_size not in GPU_GROUP_SIZES:
        raise CookbookError(
            f"With a group_size of {options.group_size}, {backend} gives wrong text and no error. "
            "Use 32, 64 or 128, or export for xnnpack alone."
        )


def require_calibration(options: Options) -> None:
    """Refuse a calibration text where nothing would read it."""
    if not options.is_calibrated:
        raise CookbookError("Only the recipe calibrated takes a calibration_text. Leave it empty.")


def longest_call_before_1_5(narrowest_input: int, widest_output: int, fp16: bool) -> int:
    """The most tokens in one Vulkan call that a runtime from before ExecuTorch 1.5 gets right.

    Such a runtime keeps a 32-bit sum for each token in a buffer that has one float for each of a
    layer's inputs. The arguments are the extremes of the linear layers that a prefill runs.
    """
    sums_fit = narrowest_input // 2 if fp16 else narrowest_input
    return min(sums_fit, MAX_VALUES_IN_A_DISPATCH // widest_output)


def plan_variant(shape: Shape, options: Options, backend: str, variant: str) -> Options:
    """The options of a variant such as `calibrated 4w`, keeping what else the user chose."""
    recipe, *words = variant.split()
    keeps_schema = options.json_schema and RECIPES[recipe].takes_a_schema
    quantizations = [word for word in words if word not in ("fp16", "int8")]
    quantization = quantizations[0] if quantizations else USUAL_QUANTIZATION

    own_recipe = RECIPES[options.recipe]
    cpu_chunk, gpu_chunk = _chunks(shape, own_recipe, options.context_length, 0, options.fp16)
    usual_chunk = gpu_chunk if BACKENDS[backend].on_gpu else cpu_chunk
    chose_chunk = options.chunk(backend) != usual_chunk
    turned_cache_off = own_recipe.prompt_cache and not options.prompt_cache
    return plan(
        shape,
        recipe,
        [backend],
        quantization,
        group_size=0 if quantization == "8da8w" else options.group_size,
        context_length=options.context_length,
        prefill_chunk=options.chunk(backend) if chose_chunk else 0,
        fp16="fp16" in words,
        prompt_cache=not turned_cache_off,
        kv_cache="int8" if "int8" in words else "float32",
        json_schema=json.loads(options.json_schema) if keeps_schema else "",
        max_megabytes=options.max_megabytes if recipe == options.recipe else 0,
    )


def _json_schema(recipe: Recipe, given: str | Path | Json) -> str:
    if given == "":
        return ""
    if not recipe.takes_a_schema:
        raise CookbookError(
            "The recipe tutorial is upstream's own graph, so it takes no json_schema. "
            "Use lean or calibrated."
        )
    return read_schema(given)


def _check_fp16(fp16: bool, recipe: Recipe, backends: Sequence[str]) -> None:
    if not fp16:
        return
    if recipe.rounding == "nearest":
        raise CookbookError(
            "fp16 needs the rotated weights of the recipe calibrated. Without them, a few hidden "
            "values are too large for 16 bits, and the text is silently wrong."
        )
    if backends and not any(BACKENDS[name].on_gpu for name in backends):
        raise CookbookError("fp16 changes only a GPU's file. Add vulkan to backends, or drop fp16.")


def _group_size(shape: Shape, recipe: Recipe, quantization: str, wanted: int) -> int:
    if quantization == "8da8w":
        if wanted or recipe.rounding != "nearest":
            raise CookbookError(
                "8da8w has one scale for each row and needs no calibration. "
                "Use it with the recipe lean or tutorial, and leave group_size at 0."
            )
        return 0
    group_size = wanted or USUAL_GROUP_SIZE
    common = math.gcd(*shape.input_widths)
    valid = [size for size in range(32, common + 1, 32) if common % size == 0]
    if group_size not in valid:
        widths = " and ".join(map(str, sorted(shape.input_widths)))
        raise CookbookError(
            f"group_size {group_size} does not suit this model: it must be a multiple of 32 that "
            f"divides {widths}, or layers are silently left unquantized. "
            f"Valid: {', '.join(map(str, valid)) or 'none, so choose another model'}."
        )
    return group_size


def _context_length(shape: Shape, wanted: int) -> int:
    longest = min(shape.max_context or MAX_CONTEXT_LENGTH, MAX_CONTEXT_LENGTH)
    if wanted and not 8 <= wanted <= longest:
        why = ", the most that this model is made for" if longest == shape.max_context else ""
        raise CookbookError(f"context_length must be from 8 to {longest}{why}.")
    return wanted or min(USUAL_CONTEXT_LENGTH, longest)


def _chunks(
    shape: Shape, recipe: Recipe, context_length: int, wanted: int, fp16: bool
) -> tuple[int, int]:
    """The tokens in one prefill call, on the CPU and on the GPU."""
    longest = context_length - 1
    if wanted:
        if not 4 <= wanted <= longest:
            raise CookbookError(
                f"prefill_chunk must be from 4 to {longest}: shorter than the context."
            )
        return wanted, wanted
    narrowest_input = min(shape.input_widths)
    if recipe.gpu_graph == "upstream":
        chunk = min(narrowest_input, longest)
        return chunk, chunk

    # A buffer of exactly the limit is one that the runtime shrinks without a word.
    scores_fit = (MAX_SCORE_BYTES - 1) // score_bytes(shape, 1, context_length)
    runs_everywhere = longest_call_before_1_5(narrowest_input, shape.widest_output, fp16)
    gpu_chunk = min(LONGEST_GPU_CHUNK, scores_fit, runs_everywhere)
    whole_tiles = max(gpu_chunk // 32 * 32, min(32, runs_everywhere))
    return min(CPU_CHUNK, longest), min(whole_tiles, longest)
