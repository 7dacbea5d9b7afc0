"""Time and memory at Llama 3.2 1B's size, with random weights and Meta's real tokenizer.

    python benchmarks/one_b.py FOLDER [RECIPE ...]

Each recipe goes through the five notebooks. The text is noise, but sizes and memory are real.
"""

import json
import shutil
import sys
from pathlib import Path

import llama_models

from nbhelpers.cli import pipeline
from nbhelpers.model.shape import from_meta_params
from nbhelpers.notes import Notes
from nbhelpers.workspace import Workspace

PARAMS = {
    **{"dim": 2048, "n_layers": 16, "n_heads": 32, "n_kv_heads": 8, "vocab_size": 128256},
    **{"ffn_dim_multiplier": 1.5, "multiple_of": 256, "norm_eps": 1e-5},
    **{"rope_theta": 500000.0, "use_scaled_rope": True},
}


def write_checkpoint(folder):
    import torch

    torch.manual_seed(0)
    weights = {
        name: (torch.randn(size) * 0.02 if len(size) == 2 else torch.ones(size)).bfloat16()
        for name, size in from_meta_params(PARAMS).tensor_shapes.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(weights, folder / "consolidated.00.pth")
    shutil.copy(Path(llama_models.__path__[0]) / "llama3/tokenizer.model", folder)
    (folder / "params.json").write_text(json.dumps(PARAMS))


def main(folder, *recipes):
    checkpoint, workspace = Path(folder, "random-1B/original"), Workspace(Path(folder, "workspace"))
    if not (checkpoint / "params.json").exists():
        write_checkpoint(checkpoint)
    for recipe in recipes or ("tutorial", "lean", "calibrated"):
        pipeline.run(workspace.root, {"model": str(checkpoint), "recipe": recipe})
        programs = Notes(workspace).programs()
        stages = {"quantizing": workspace.open(programs[0].artifact.facts["weights"])}
        stages |= {f"{p.backend} ({p.bytes:,} bytes)": p.artifact for p in programs}
        for stage, artifact in stages.items():
            seconds, mib = artifact.facts["seconds"], artifact.facts["peak_rss_mib"]
            print(f"RESULT {recipe}, {stage}: {seconds:.0f} s, {mib / 1024:.1f} GiB", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
