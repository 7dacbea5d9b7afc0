"""The time to calibrate random weights of Llama 3.2 1B's shape, on the fastest device here.

    python benchmarks/calibration.py WORKSPACE

It needs PyTorch but not ExecuTorch. The workspace lends its model's tokenizer, for the text.
"""

import sys
import time
from dataclasses import replace

import torch

from nbhelpers._core.worker import peak_rss_mib
from nbhelpers.model import StoredTokenizer
from nbhelpers.model.shape import KNOWN_SHAPES
from nbhelpers.model.transformer import fastest_device
from nbhelpers.quantize.calibration import calibrate
from nbhelpers.quantize.text import CPU_ROWS, GPU_ROWS, calibration_rows
from nbhelpers.workspace import Workspace

shape = replace(KNOWN_SHAPES["meta-llama/Llama-3.2-1B-Instruct"], tied=True)
tokenizer = StoredTokenizer(Workspace(sys.argv[1]).artifacts("tokenizers")[0])
torch.set_grad_enabled(False)
with fastest_device(shape.calibration_bytes) as device:
    weights = {
        name: (torch.randn(size) * 0.02 if len(size) == 2 else torch.ones(size)).bfloat16()
        for name, size in shape.tensor_shapes.items()
    }
    weights["output.weight"] = weights["tok_embeddings.weight"]
    rows = calibration_rows(tokenizer, count=CPU_ROWS if device.type == "cpu" else GPU_ROWS)
start = time.monotonic()
calibrate(shape, weights, rows, 64, 32)
print(f"RESULT {time.monotonic() - start:.0f} s on {device}")
if device.type == "cuda":
    peak = torch.cuda.max_memory_allocated() / 2**30
    print(f"RESULT {torch.cuda.get_device_name()}, {peak:.1f} GiB")
else:
    print(f"RESULT {peak_rss_mib() / 2**10:.1f} GiB")
