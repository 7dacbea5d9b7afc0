"""From a float model to a file of quantized weights, compared with that model."""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from nbhelpers._core import CookbookError, advance
from nbhelpers.model.chats import Text
from nbhelpers.model.shape import Shape
from nbhelpers.model.tokenizer import Tokenizer
from nbhelpers.model.transformer import Transformer, Weights, divergence, fastest_device
from nbhelpers.quantize.calibration import calibrate
from nbhelpers.quantize.file_weights import file_weights
from nbhelpers.quantize.nearest import round_each
from nbhelpers.quantize.precision import Precision
from nbhelpers.quantize.settings import Settings
from nbhelpers.quantize.text import CPU_ROWS, GPU_ROWS, calibration_rows, excerpt
from nbhelpers.quantize.weights import QuantizedTransformer

PROBE = (
    "The ferry leaves at seven, and takes forty minutes to reach the island. In winter it carries "
    "mostly post and bread; in summer, bicycles. Ask the captain why the water is green, and she "
    "will tell you about the glacier, which grinds the rock under it into a fine flour."
)
HARMLESS_NATS = 0.05


class Outcome(NamedTuple):
    """What is worth keeping of how weights were quantized."""

    kl: float  # from the float model, on `PROBE`
    device: str
    chats: list[str]  # the ids of the chats that calibration read


@torch.no_grad()
def write_quantized(
    shape: Shape,
    weights: Weights,
    tokenizer: Tokenizer,
    settings: Settings,
    text: Text | None,
    path: Path,
) -> Outcome:
    """Quantize `weights` into the file `path`. With no `text`, calibration reads our own."""
    if settings.rounding == "nearest":
        device = torch.device("cpu")
        stored = round_each(
            weights, settings.bits, settings.group_size, settings.embedding_group_size
        )
    else:
        device = fastest_device(shape.calibration_bytes)
        row_count = CPU_ROWS if device.type == "cpu" else GPU_ROWS
        if text is not None:
            text = excerpt(tokenizer, text, row_count)
        rows = calibration_rows(tokenizer, text, row_count)
        stored = _calibrate_on(device, shape, weights, rows, settings)

    advance(0.98, "comparing with the float model")
    probe = tokenizer.encode(tokenizer.plain_prompt(PROBE))
    smallest = QuantizedTransformer(shape, file_weights(shape, stored, Precision()))
    error = require_close(Transformer(shape, weights), smallest, probe)
    save_file({name: tensor.contiguous() for name, tensor in stored.items()}, path)
    chats = [chat.id for chat in text] if isinstance(text, list) else []
    return Outcome(round(error, 4), device.type, chats)


def _calibrate_on(
    device: torch.device, shape: Shape, weights: Weights, rows: Tensor, settings: Settings
) -> dict[str, Tensor]:
    assert settings.embedding_group_size, "calibration always quantizes the table"
    moved = {name: tensor.to(device) for name, tensor in weights.items()}
    stored = calibrate(
        shape, moved, rows.to(device), settings.group_size, settings.embedding_group_size
    )
    return {name: tensor.cpu() for name, tensor in stored.items()}


def require_close(float_model: Transformer, quantized: Transformer, tokens: list[int]) -> float:
    """Their mean KL divergence on `tokens`, unless it shows that quantizing broke the model."""
    expected = float_model.all_logits(torch.tensor([tokens]))[0]
    found = quantized.all_logits(torch.tensor([tokens]))[0]
    error = float(divergence(expected, found).mean())
    # What a broken model would score: the predictions for other places in the text.
    unrelated = float(divergence(expected, found.roll(len(tokens) // 2, 0)).mean())
    if not error <= max(unrelated / 2, HARMLESS_NATS):
        raise CookbookError(
            "Quantizing broke this model. Compared with the float model, its predictions differ "
            f"by {error:.2f} nats, where unrelated ones differ by {unrelated:.2f}. Use the recipe "
            "calibrated, a group_size of 32, or 8da8w."
        )
    return error
