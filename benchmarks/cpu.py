"""The default CPU file beside llama.cpp's Q4_0, early and late in a text, at two sizes.

    python benchmarks/cpu.py --workspace FOLDER [--also FILE.pte]

Run it on an idle machine. Ours is timed in a Python loop around ExecuTorch's runtime, not in
`llama_main`. `--also` adds another XNNPACK file of the small model, such as an earlier release's.
"""

import argparse
import time
from functools import partial
from itertools import product
from pathlib import Path

import made_up
import pandas as pd
import psutil
from llama_cpp_peer import Peer, write_gguf

from nbhelpers import export
from nbhelpers._core.upstream import use_threads
from nbhelpers.model import prepare
from nbhelpers.model.convert import read_weights
from nbhelpers.run.logits import Engine
from nbhelpers.target import Host
from nbhelpers.workspace import Workspace

SMALL, PEER = "HuggingFaceTB/SmolLM2-135M-Instruct", "llama.cpp Q4_0"
THREADS, NEW_TOKENS = psutil.cpu_count(logical=False), 32
WORK = {"prefill": None, "decode at 128": 128, "decode at 1,900": 1900}
TEXT = list(range(1000, 2900))


def our_rate(engine, depth):
    start = time.perf_counter()
    if depth is None:
        engine.feed(TEXT[:128], 0)
        return 128 / (time.perf_counter() - start)
    token = TEXT[0]
    for position in range(depth, depth + NEW_TOKENS):
        token = int(engine.feed([token], position).numpy().argmax())
    return NEW_TOKENS / (time.perf_counter() - start)


def their_rate(peer, path, depth):
    lengths = ("-p", 128, "-n", 0) if depth is None else ("-p", 0, "-n", NEW_TOKENS, "-d", depth)
    return peer.rate(path, THREADS, *lengths)


def contestants(workspace, peer, model, also):
    real = model.name == SMALL
    options = export.plan(model.shape, "calibrated")
    integers = (export.quantize if real else made_up.integers)(workspace, model, options)
    (program,) = export.lower(workspace, model, integers, options, ["xnnpack"])

    def build(folder):
        weights = read_weights(model.weights_path) if real else made_up.Floats()
        write_gguf(model.shape, weights, folder / "floats")
        peer.run("llama-quantize", folder / "floats", folder / "q4_0", "Q4_0")
        (folder / "floats").unlink()

    q4_0 = workspace.make("peers", "q4_0", {"model": model.name}, build).folder / "q4_0"
    found = {PEER: partial(their_rate, peer, q4_0)}
    for name, path in {"calibrated": program.path, **{str(p): p for p in also if real}}.items():
        (engine := Engine(str(path))).feed(TEXT, 0)  # fills the cache, and warms it up
        found[name] = partial(our_rate, engine)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workspace", type=Workspace, required=True)
    parser.add_argument("--llama-cpp", type=Path, help="its source folder; default: fetch with pip")
    parser.add_argument("--also", type=Path, nargs="*", default=[])
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    workspace, rows = arguments.workspace, []
    peer = Peer(arguments.llama_cpp or workspace.root / "llama.cpp")
    use_threads(THREADS)
    for model in (prepare(workspace, SMALL), made_up.model(workspace)):
        racing = contestants(workspace, peer, model, arguments.also)
        for number, work in product(range(arguments.rounds), WORK):
            order = [*racing][:: -1 if number % 2 else 1]  # whatever follows llama.cpp runs slower
            rows += [(model.name, work, name, racing[name](WORK[work])) for name in order]
    rates = pd.DataFrame(rows, columns=["model", "work", "file", "rate"])
    table = rates.groupby(["model", "work", "file"])["rate"].agg(["median", "min", "max"])
    table["/ llama.cpp"] = table["median"] / table["median"].xs(PEER, level="file")
    print(Host().describe()["chip"], table.round(2).to_string(), sep="\n")


if __name__ == "__main__":
    main()
