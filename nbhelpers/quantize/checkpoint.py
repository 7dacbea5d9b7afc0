"""From a model in the workspace to its file of integers. Runs in a worker."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from nbhelpers._core.worker import advance
from nbhelpers.model import Model
from nbhelpers.model.chats import Text
from nbhelpers.model.convert import read_weights
from nbhelpers.model.transformer import Transformer, fastest_device
from nbhelpers.quantize import fidelity
from nbhelpers.quantize.calibration import calibrate
from nbhelpers.quantize.integers import Rounded
from nbhelpers.quantize.nearest import round_each
from nbhelpers.quantize.text import calibration_rows, excerpt
from nbhelpers.workspace import Json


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
    probe = model.tokenizer.encode(model.tokenizer.plain_prompt(fidelity.PROBE))
    error = fidelity.require_close(Transformer(shape, weights), Rounded(shape, stored), probe)
    save_file({name: tensor.contiguous() for name, tensor in stored.items()}, path)
    return {"kl": round(error, 4), "device": device.type, "chats": chats}
