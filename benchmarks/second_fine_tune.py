"""Time the export of a second fine-tune of a known shape, for waits.py.

    python benchmarks/second_fine_tune.py WORKSPACE MODEL RECIPE SECONDS.json

Nothing is calibrated for it. Its quantized weights are the first one's, with every tensor's rows
moved by one: other numbers of the same shapes. Only `export.lower` is timed, for both back ends.
This also runs on earlier releases, so it keeps to the calls that they share.
"""

import json
import sys
import time
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file

from nbhelpers import export
from nbhelpers.export.artifacts import WEIGHTS_FILE
from nbhelpers.model import prepare
from nbhelpers.workspace import Workspace

BACKENDS = ["vulkan", "xnnpack"]


def first_fine_tune(workspace, name, recipe):
    """A model, its options and its quantized weights: the workspace's, or made now."""
    if name == "1B":
        import made_up

        takes_a_size = hasattr(made_up, "SHAPES")
        model = made_up.model(workspace, name) if takes_a_size else made_up.model(workspace)
        quantize = made_up.quantize if takes_a_size else made_up.integers
    else:
        model = prepare(workspace, name)
        quantize = export.quantize
    options = export.plan(model.shape, recipe, BACKENDS)
    return model, options, quantize(workspace, model, options)


def with_moved_rows(workspace, weights):
    """Other quantized weights of the same shapes."""

    def build(folder):
        with safe_open(weights.folder / WEIGHTS_FILE, "pt") as stored:
            tensors = {name: stored.get_tensor(name) for name in stored.offset_keys()}
            moved = {name: t.roll(1, 0) if t.dim() else t for name, t in tensors.items()}
            save_file(moved, folder / WEIGHTS_FILE, stored.metadata())
        return weights.facts

    return workspace.make("weights", "second", {"moved": weights.content_id}, build)


def main(folder, name, recipe, results):
    """Export both fine-tunes, and write the seconds of each export that was really made."""
    workspace = Workspace(folder)
    model, options, weights = first_fine_tune(workspace, name, recipe)
    seconds = {}
    for which, each in {"first": weights, "second": with_moved_rows(workspace, weights)}.items():
        start = time.monotonic()
        programs = export.lower(workspace, model, each, options, BACKENDS)
        if not any(program.artifact.reused for program in programs):
            seconds[f"lowering the {which} fine-tune"] = time.monotonic() - start
    Path(results).write_text(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
