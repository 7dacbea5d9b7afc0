"""From a model in the workspace to its file of integers, held to the float model. For a worker."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from nbhelpers._core import CookbookError, Json, advance
from nbhelpers.model import Model
from nbhelpers.model.chats import Text
from nbhelpers.model.convert import read_weights
from nbhelpers.model.transformer import Transformer, divergence, fastest_device
from nbhelpers.quantize.calibration import calibrate
from nbhelpers.quantize.integers import Rounded
from nbhelpers.quantize.nearest import round_each
from nbhelpers.quantize.text import calibration_rows, excerpt

PROBE = (
    "The ferry leaves at seven, and takes forty minutes to reach the island. In winter it carries "
    "mostly post and bread; in summer, bicycles. Ask the captain why the water is green, and she "
    "will tell you about the glacier, which grinds the rock under it into a fine flour."
)


def write_integers(model: Model, settings: Json, text: Text | None, path: Path) -> Json:
    torch.set_grad_enabled(False)
    shape, weights = model.shape, read_weights(model.weights_path)
    groups = settings["group_size"], settings["embedding_group_size"]
    device, text = torch.device("cpu"), text and excerpt(model.tokenizer, text)
    chats = [chat.id for chat in text] if isinstance(text, list) else []
    if settings["rounding"] == "nearest":
        stored = round_each(weights, settings["bits"], *groups)
    else:
        with (device := fastest_device(shape.calibration_bytes)):
            near = {name: tensor.to(device) for name, tensor in weights.items()}
            rows = calibration_rows(model.tokenizer, text)
            stored = {name: t.cpu() for name, t in calibrate(shape, near, rows, *groups).items()}
    advance(0.98, "comparing with the float model")
    probe = model.tokenizer.encode(model.tokenizer.plain_prompt(PROBE))
    error = require_close(Transformer(shape, weights), Rounded(shape, stored), probe)
    save_file({name: tensor.contiguous() for name, tensor in stored.items()}, path)
    return {"kl": round(error, 4), "device": device.type, "chats": chats}


def require_close(exact: Transformer, rounded: Transformer, tokens: list[int]) -> float:
    """The second link of the answer check. Returns the mean KL divergence."""
    expected, found = (m.all_logits(torch.tensor([tokens]))[0] for m in (exact, rounded))
    error = float(divergence(expected, found).mean())
    # What broken integers would score: the predictions for other places in the text.
    unrelated = float(divergence(expected, found.roll(len(tokens) // 2, 0)).mean())
    if not error <= max(unrelated / 2, 0.05):
        raise CookbookError(
            "The link from the float model to its integers broke: their predictions differ by "
            f"{error:.2f} nats, and unrelated ones by {unrelated:.2f}. Use the recipe calibrated, "
            "a group_size of 32, or 8da8w."
        )
    return error
