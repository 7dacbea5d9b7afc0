"""Size against error, for our recipes and llama.cpp's 4-bit files.

    python benchmarks/recipes.py TEXT IMPORTANCE_TEXT --workspace FOLDER [--chart FILE.png]

TEXT is scored by llama.cpp's protocol: the second halves of passages of 512 tokens. Its importance
matrix comes from IMPORTANCE_TEXT. Finished files and scores are kept in FOLDER.
"""

import argparse
from pathlib import Path

import pandas as pd
import seaborn as sns
from llama_cpp_peer import Peer

from nbhelpers import export, quality
from nbhelpers.model import prepare, source
from nbhelpers.workspace import Workspace, file_sha256

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]
PASSAGES, IMPORTANCE_PASSAGES, PASSAGE_TOKENS = 8, 24, 512
BEST = "IQ4_NL, importance matrix"


def ours(workspace, name, text, recipes):
    model = prepare(workspace, name)
    passages = quality.read_passages(model, text, PASSAGES, PASSAGE_TOKENS)
    for recipe in recipes if name == MODELS[0] else ["calibrated"]:
        options = export.plan(model.shape, recipe)
        weights = export.quantize(workspace, model, options)
        backends = ["xnnpack", "vulkan"] if recipe == "calibrated" else ["xnnpack"]
        cpu, *gpu = export.lower(workspace, model, weights, options, backends)
        scores = quality.summarize(quality.score(workspace, model, cpu, passages))
        sizes = {"MB": cpu.bytes / 1e6, "Vulkan MB": gpu[0].bytes / 1e6 if gpu else None}
        yield {"maker": "ours", "file": recipe, **sizes, **scores}


def theirs(workspace, name, text, importance_text, peer):
    def build(folder):
        floats, logits, matrix, file = (folder / n for n in ("f32", "logits", "matrix.gguf", "q"))
        peer.convert(source.find(name, weights=True).folder, floats)
        model = "-m", floats, "-c", PASSAGE_TOKENS, "--chunks"
        peer.run("llama-perplexity", *model, PASSAGES, "-f", text, "--kl-divergence-base", logits)
        peer.run("llama-imatrix", *model, IMPORTANCE_PASSAGES, "-f", importance_text, "-o", matrix)
        rows = []
        for label in ("Q4_0", "Q4_0, importance matrix", BEST):
            kind, _, guided = label.partition(",")
            peer.run(
                "llama-quantize", *(["--imatrix", matrix] if guided else []), floats, file, kind
            )
            size = {"MB": file.stat().st_size / 1e6}
            rows.append(
                {"maker": "llama.cpp", "file": label} | size | peer.divergence(file, logits)
            )
        for path in folder.iterdir():
            path.unlink()
        return {"rows": rows}

    inputs = {"model": name, "texts": [file_sha256(each) for each in (text, importance_text)]}
    return workspace.make("peers", "llama.cpp", inputs, build).facts["rows"]


def draw(table, path):
    columns = {"x": "MB", "y": "kl", "hue": "file", "style": "maker", "col": "model"}
    grid = sns.relplot(table, **columns, s=80, height=3.4)
    grid.set(yscale="log", ylim=(0.03, 1), xlim=(0, 1.1 * table["MB"].max()))
    grid.set(yticks=(ticks := [0.05, 0.1, 0.2, 0.5]), yticklabels=ticks).set_titles("{col_name}")
    grid.set_axis_labels("file for the CPU, MB", "KL divergence, nats").savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("importance_text", type=Path)
    parser.add_argument("--workspace", type=Workspace, required=True)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--recipes", nargs="*", default=list(export.RECIPES), help="at 135M")
    parser.add_argument("--llama-cpp", type=Path, help="its source folder; default: fetch with pip")
    parser.add_argument("--chart", type=Path)
    arguments = parser.parse_args()
    workspace, tables = arguments.workspace, []
    peer = Peer(arguments.llama_cpp or workspace.root / "llama.cpp")
    for name in arguments.models:
        rows = theirs(workspace, name, arguments.text, arguments.importance_text, peer)
        table = pd.DataFrame([*rows, *ours(workspace, name, arguments.text, arguments.recipes)])
        table["kl / best"] = table["kl"] / table.set_index("file").loc[BEST, "kl"]
        tables.append(table.assign(model=name.rpartition("/")[2]))
    table = pd.concat(tables, ignore_index=True)
    shown = "model|file|MB|^kl|^top_token$"
    print(table.filter(regex=shown).set_index(["model", "file"]).round(3).to_string())
    if arguments.chart:
        draw(table, arguments.chart)


if __name__ == "__main__":
    main()
