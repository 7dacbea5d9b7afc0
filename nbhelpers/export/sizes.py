"""Estimates of a file's size and of the memory that it needs, from a model's shape alone."""

import math

from nbhelpers._core import size_text
from nbhelpers.backends import BACKENDS, VULKAN
from nbhelpers.export.options import Options
from nbhelpers.model.shape import Shape
from nbhelpers.quantize import precision
from nbhelpers.quantize.precision import output_rows, upgrade_sizes, usual_upgrades

TABLE, LINEARS, REST = "embedding table", "linear layers", "graph and the rest"
LONG_BYTES, FLOAT_BYTES, HALF_BYTES = 8, 4, 2
# Bounds, from files of several shapes.
GRAPH_BYTES, GRAPH_BYTES_PER_BLOCK, GRAPH_BYTES_PER_UPGRADE = 30_000, 16_000, 3_000
SPARE_ROWS = 8  # that fill a kernel's last tile
RUNTIME_BYTES = 30_000_000  # the runner's code and stacks
TOKENIZER_BYTES_PER_TOKEN = 1000


def estimate_parts(
    shape: Shape, options: Options, backend: str, shares_table: bool | None = None
) -> dict[str, int]:
    """The bytes of a file's embedding table, of its linear layers, and of the rest.

    For `calibrated`, their sum is a little over the real size, and never under it. Unless told,
    it takes a tied model's embedding to share the output layer's weights.
    """
    if shares_table is None:
        shares_table = _usually_shares_table(shape, options)
    estimate = _gpu_parts if BACKENDS[backend].on_gpu else _cpu_parts
    parts = estimate(shape, options, shares_table)
    parts[REST] += _graph_bytes(shape, options, backend)
    if options.is_calibrated:
        costs = upgrade_bytes(shape, options, backend, shares_table)
        if options.upgrades is not None:
            parts[LINEARS] += sum(costs[name] for name in options.upgrades)
        elif options.max_megabytes:
            room = options.max_megabytes * 1e6 - sum(parts.values())
            parts[LINEARS] += max(0, min(room, sum(costs.values())))
        else:
            usual = usual_upgrades(shape, BACKENDS[backend].on_gpu)
            parts[LINEARS] += sum(costs[name] for name in usual)
    return {name: round(size) for name, size in parts.items()}


def _usually_shares_table(shape: Shape, options: Options) -> bool:
    has_own_table = precision.TABLE in (options.upgrades or [])
    return options.is_calibrated and shape.tied and not has_own_table


def upgrade_bytes(
    shape: Shape, options: Options, backend: str, shares_table: bool
) -> dict[str, int]:
    """What each upgrade from 4 bits to 8 adds to a file."""
    on_gpu = BACKENDS[backend].on_gpu
    in_4_bits = _bytes_per_weight(options, on_gpu)
    costs = {}
    for name, (rows, inputs) in upgrade_sizes(shape).items():
        if name == precision.TABLE:
            size = 0 if shares_table else _table_bytes(shape, options, on_gpu)
        elif name in output_rows(shape):
            size = rows * inputs * in_4_bits
            if shares_table:
                size += _row_scale_bytes(rows, shape, options)
        elif on_gpu:
            size = rows * inputs * in_4_bits
        else:  # a byte for each weight and a scale for each row, in place of what it had
            size = rows * inputs * (1 - in_4_bits) + rows * FLOAT_BYTES
        if size:
            costs[name] = math.ceil(size) + GRAPH_BYTES_PER_UPGRADE
    return costs


def _cpu_parts(shape: Shape, options: Options, shares_table: bool) -> dict[str, float]:
    finer_rows = _finer_rows(shape, options)
    weights = shape.linear_weights + finer_rows * shape.dim
    linears = weights * _bytes_per_weight(options, on_gpu=False)
    if shares_table:
        table = _row_scale_bytes(shape.vocab_size + finer_rows, shape, options)
        linears += shape.dim * (shape.dim + 2 * FLOAT_BYTES)  # the 8-bit layer after it
    else:
        table = _table_bytes(shape, options, on_gpu=False)
    rope_tables = 2 * options.context_length * shape.head_dim * FLOAT_BYTES
    return {TABLE: table, LINEARS: linears, REST: rope_tables}


def _gpu_parts(shape: Shape, options: Options, shares_table: bool) -> dict[str, float]:
    finer_rows = _finer_rows(shape, options)
    weights = shape.linear_weights + finer_rows * shape.dim
    if shares_table:
        table = _row_scale_bytes(shape.vocab_size + finer_rows, shape, options)
        weights += 2 * shape.dim**2  # the two layers after it
    else:
        table = _table_bytes(shape, options, on_gpu=True)

    sums = _summed_weights(shape, options) / (options.group_size or shape.dim) * 4  # int32
    rope_tables = options.context_length * shape.head_dim * _gpu_float_bytes(options)
    # The file holds one empty cache, which the keys and the values of all blocks start from.
    empty_cache = kv_cache_bytes(shape, options, VULKAN.name) / (2 * shape.n_layers)
    return {
        TABLE: table,
        LINEARS: weights * _bytes_per_weight(options, on_gpu=True) + sums,
        REST: rope_tables + empty_cache,
    }


def _graph_bytes(shape: Shape, options: Options, backend: str) -> int:
    """The instructions, and the small constants: norms, biases and what counts positions."""
    floats_in_a_block = 2 * shape.dim  # its two norms
    if shape.qkv_bias:
        floats_in_a_block += 2 * shape.widest_output
    if shape.qk_norm:
        floats_in_a_block += 2 * shape.widest_output
    if BACKENDS[backend].on_gpu:
        floats_in_a_block += 2 * options.gpu_prefill_chunk  # the norms' input scales
    block = GRAPH_BYTES_PER_BLOCK + floats_in_a_block * FLOAT_BYTES

    bytes_per_position = FLOAT_BYTES  # the CPU's attention mask
    if options.prompt_cache:
        bytes_per_position += LONG_BYTES
    if options.json_schema:
        bytes_per_position += LONG_BYTES
    positions = bytes_per_position * (options.context_length + 2 * options.chunk(backend))

    rope_matrix = shape.head_dim**2 * FLOAT_BYTES
    return GRAPH_BYTES + shape.n_layers * block + positions + rope_matrix


def _bytes_per_weight(options: Options, on_gpu: bool) -> float:
    """A linear layer's weight, with its share of a scale. XNNPACK keeps that as a bfloat16."""
    scale_bytes = _gpu_float_bytes(options) if on_gpu else HALF_BYTES
    return options.bits / 8 + (scale_bytes / options.group_size if options.group_size else 0)


def _gpu_float_bytes(options: Options) -> int:
    return HALF_BYTES if options.fp16 else FLOAT_BYTES


def _table_bytes(shape: Shape, options: Options, on_gpu: bool) -> float:
    float_bytes = _gpu_float_bytes(options) if on_gpu else FLOAT_BYTES
    if options.embedding_group_size is None:
        return shape.embedding_weights * float_bytes
    scale_bytes = HALF_BYTES if on_gpu and options.is_calibrated else float_bytes
    weights = (shape.vocab_size + SPARE_ROWS) * shape.dim
    return weights * (1 / 2 + scale_bytes / options.embedding_group_size)


def _row_scale_bytes(rows: int, shape: Shape, options: Options) -> float:
    """An embedding that reads the output layer's weights needs its own copy of their scales."""
    return rows * shape.dim / options.group_size * HALF_BYTES


def _finer_rows(shape: Shape, options: Options) -> int:
    """The rows of the second layer that calibration gives the commonest tokens."""
    return shape.frequent_tokens + 2 * SPARE_ROWS if options.is_calibrated else 0


def _summed_weights(shape: Shape, options: Options) -> int:
    """The weights whose groups' sums Vulkan stores."""
    if not options.rounds_inputs:
        return 0
    if options.gpu_graph == "upstream":
        return shape.linear_weights
    in_blocks = shape.linear_weights - shape.embedding_weights
    # Calibrated files' sums are zeros, which are stored once for each size of layer.
    return 2 * in_blocks // shape.n_layers if options.is_calibrated else in_blocks


def score_bytes(shape: Shape, chunk: int, context_length: int) -> int:
    """The 32-bit attention scores of a chunk at the end of the context."""
    return 4 * shape.n_heads * chunk * context_length


def file_bytes(shape: Shape, options: Options, backend: str) -> int:
    """The size of the whole file."""
    return sum(estimate_parts(shape, options, backend).values())


def weights_bytes(shape: Shape, options: Options) -> int:
    """The size of the quantized weights. Calibrated ones hold each layer in three forms."""
    if options.is_calibrated:
        return round(2.2 * shape.linear_weights) + _graph_bytes(shape, options, VULKAN.name)
    return file_bytes(shape, options, VULKAN.name)


def kv_cache_bytes(shape: Shape, options: Options, backend: str) -> int:
    """The size of a full KV cache, in the type that the file keeps it in."""
    in_floats = shape.kv_cache_bytes(options.context_length)
    if BACKENDS[backend].on_gpu:
        return in_floats // FLOAT_BYTES * _gpu_float_bytes(options)
    if options.kv_cache == "int8":
        heads = in_floats // (FLOAT_BYTES * shape.head_dim)
        return heads * (shape.head_dim + FLOAT_BYTES + 1)  # with a scale and a zero point
    return in_floats


def buffer_bytes(shape: Shape, options: Options, backend: str) -> int:
    """The tensors that a whole chunk needs on its way through a block, at the context's end."""
    chunk = options.chunk(backend)
    activations = chunk * (3 * shape.hidden_dim + 8 * shape.dim) * FLOAT_BYTES
    scores_and_softmax = 2 * score_bytes(shape, chunk, options.context_length)
    if BACKENDS[backend].on_gpu:
        return (activations + scores_and_softmax) // FLOAT_BYTES * _gpu_float_bytes(options)
    if options.cpu_graph == "exact" or options.kv_cache == "int8":
        return activations  # upstream's kernels attend in small tiles
    one_blocks_cache = kv_cache_bytes(shape, options, backend) // shape.n_layers
    return activations + scores_and_softmax + 2 * one_blocks_cache  # copied, then packed


def run_bytes(shape: Shape, options: Options, backend: str, size: int | None = None) -> int:
    """A runner's memory with a full context, a GPU's included. `size` is the file's, if known."""
    weights = size or file_bytes(shape, options, backend)
    if _usually_shares_table(shape, options) and not BACKENDS[backend].on_gpu:
        # The file holds those 4-bit rows once, but XNNPACK packs a copy of its own.
        weights += (shape.vocab_size + _finer_rows(shape, options)) * shape.dim // 2
    runner = RUNTIME_BYTES + TOKENIZER_BYTES_PER_TOKEN * shape.vocab_size
    caches = kv_cache_bytes(shape, options, backend)
    return weights + caches + buffer_bytes(shape, options, backend) + runner


def estimates(shape: Shape, options: Options, backend: str) -> dict[str, str]:
    """The file's size and its memory, for people to read."""
    return {
        "file": size_text(file_bytes(shape, options, backend)),
        "memory to run": size_text(run_bytes(shape, options, backend)),
    }


def export_bytes(shape: Shape, options: Options) -> int:
    """One export's peak: Python and torch, two bytes for each weight, and copies of the result."""
    caches = shape.kv_cache_bytes(options.context_length)
    result = file_bytes(shape, options, VULKAN.name) + caches
    return round(1.2e9 + 2 * shape.linear_weights + 2 * result)
