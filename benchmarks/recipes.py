"""Error against size, for our files and llama.cpp's, on texts that neither was fitted to.

    python benchmarks/recipes.py TEXT [TEXT ...] --workspace FOLDER [--chart FILE.png]

Each TEXT is a file of text or chats. llama.cpp's importance matrix comes from our calibration
text. Every file's own weights are scored in PyTorch on the same tokens, with each layer's inputs
rounded as its runtime rounds them. Finished files and scores are kept in FOLDER.
"""

import argparse
from functools import cached_property
from pathlib import Path

import pandas as pd
import seaborn as sns
import torch
from llama_cpp_peer import GgufModel, Peer

from nbhelpers import export, quality
from nbhelpers.export.artifacts import WEIGHTS_FILE
from nbhelpers.model import prepare, source
from nbhelpers.quality.divergence import FloatPredictions
from nbhelpers.quantize import text as calibration_text
from nbhelpers.run.regret import ReferenceModel
from nbhelpers.workspace import Workspace, digest

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]
BACKENDS = ["xnnpack", "vulkan"]
PASSAGES, PASSAGE_TOKENS, CONTEXT_TOKENS = 4, 512, 128
ANSWERS, ANSWER_TOKENS = 16, 128
BEST, LARGER = "IQ4_NL", "Q4_K_M"
ROOM_FOR_ALL = 10**6  # megabytes


class Judge:
    """Gives a model's mean KL divergence on each text."""

    def __init__(self, workspace, model, paths):
        self.workspace, self.model = workspace, model
        self.cases, self.text_of_token = [], []
        for path in paths:
            passages = quality.read_passages(model, path, PASSAGES, PASSAGE_TOKENS, ANSWERS)
            for context, scored in passages.cases:
                if passages.requests:
                    case = context, scored[:ANSWER_TOKENS]
                else:
                    case = context[:CONTEXT_TOKENS], context[CONTEXT_TOKENS:] + scored
                self.cases.append(case)
                self.text_of_token += [path.stem] * len(case[1])

    @cached_property
    def expected(self):
        return FloatPredictions(self.model, self.cases)

    def score(self, sha256, load):
        """`load` gives the model, which is needed only if that file has no score yet."""

        def build(_):
            tokens = pd.Series(self.expected.score_model(load())["kl"])
            return {"kl": tokens.groupby(self.text_of_token).mean().to_dict()}

        inputs = {"file": sha256, "cases": digest(self.cases)}
        return self.workspace.make("peers", "scores", inputs, build).facts["kl"]


def theirs(workspace, model, name, peer, judge, row_count):
    rows = calibration_text.calibration_rows(model.tokenizer, count=row_count).tolist()

    def build(folder):
        floats, text, matrix = folder / "floats", folder / "text", folder / "matrix.gguf"
        text.write_text("".join(map(model.tokenizer.decode, rows)), encoding="utf-8")
        peer.convert(source.find(name, weights=True).folder, floats)
        reading = "-f", text, "--parse-special", "--no-ppl", "-c", PASSAGE_TOKENS
        peer.run("llama-imatrix", "-m", floats, *reading, "-o", matrix)
        for kind in (BEST, LARGER):
            peer.run("llama-quantize", "--imatrix", matrix, floats, folder / kind, kind)
        floats.unlink()

    made = workspace.make("peers", "llama.cpp", {"model": name, "text": digest(rows)}, build)
    for kind in (BEST, LARGER):
        path = made.folder / kind
        scores = judge.score(made.sha256(kind), lambda path=path: GgufModel(model.shape, path))
        yield {"runtime": "llama.cpp", "file": kind, "MB": path.stat().st_size / 1e6, **scores}


def ours(workspace, model, judge, label, recipe="calibrated", backends=BACKENDS, megabytes=0):
    options = export.plan(model.shape, recipe, backends, max_megabytes=megabytes)
    weights = export.quantize(workspace, model, options)
    for program in export.lower(workspace, model, weights, options, backends):

        def load(program=program):
            precision = program.options.precision(program.backend)
            return ReferenceModel(model.shape, weights.folder / WEIGHTS_FILE, precision, True)

        scores = judge.score(program.sha256, load)
        yield {"runtime": program.backend, "file": label, "MB": program.bytes / 1e6, **scores}


def measure(workspace, name, texts, peer):
    """A row for each file, with its size and its KL divergence on each text."""
    model = prepare(workspace, name)
    judge = Judge(workspace, model, texts)
    usual = list(ours(workspace, model, judge, "default"))
    device = export.quantize(workspace, model, export.plan(model.shape, "calibrated")).facts[
        "device"
    ]
    row_count = calibration_text.CPU_ROWS if device == "cpu" else calibration_text.GPU_ROWS
    best, larger = theirs(workspace, model, name, peer, judge, row_count)

    rows = [best, larger, *usual]
    rows += ours(workspace, model, judge, f"{BEST}'s size", megabytes=int(best["MB"] * 10) / 10)
    for row in usual:
        size = round(1.25 * row["MB"] - 0.05, 1)
        rows += ours(
            workspace, model, judge, "1.25 × default", "calibrated", [row["runtime"]], size
        )
    rows += ours(workspace, model, judge, "8 bits everywhere", megabytes=ROOM_FOR_ALL)
    if name == MODELS[0]:
        rows += ours(workspace, model, judge, "tutorial", "tutorial", ["xnnpack"])
    return pd.DataFrame(rows).set_index(["runtime", "file"])


def report(name, table):
    scores = table.drop(columns="MB")
    to_best = scores / scores.loc["llama.cpp", BEST]
    to_default = scores.div(scores.xs("default", level="file"), level="runtime").reindex(
        scores.index
    )
    ratios = {
        f"÷ {BEST}, least": to_best.min(axis=1),
        "most": to_best.max(axis=1),
        "÷ default, most": to_default.max(axis=1),
    }
    print(f"\n{name}\n{table.round(4).join(pd.DataFrame(ratios).round(2)).to_string()}", flush=True)


def draw(tables, path):
    table = pd.concat(tables, names=["model"]).drop("tutorial", level="file")
    points = pd.DataFrame({"MB": table.pop("MB"), "kl": table.mean(axis=1)}).reset_index()
    axes = {"x": "MB", "y": "kl", "hue": "runtime", "col": "model"}
    grid = sns.relplot(
        points, kind="line", marker="o", **axes, height=3.4, facet_kws={"sharex": False}
    )
    grid.set(ylim=(0, None)).set_titles("{col_name}")
    grid.set_axis_labels("file, MB", "mean KL divergence, nats").savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--workspace", type=Workspace, required=True)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--llama-cpp", type=Path, help="its source folder; default: fetch with pip")
    parser.add_argument("--chart", type=Path)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    peer = Peer(arguments.llama_cpp or arguments.workspace.root / "llama.cpp")
    tables = {}
    for name in arguments.models:
        table = measure(arguments.workspace, name, arguments.texts, peer)
        tables[name.rpartition("/")[2]] = table
        report(name, table)
    if arguments.chart:
        draw(tables, arguments.chart)


if __name__ == "__main__":
    main()
