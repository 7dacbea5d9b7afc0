"""The default Vulkan file beside `tutorial`'s and llama.cpp's Q4_0, on a real GPU.

    python benchmarks/gpu.py FOLDER --runner LLAMA_MAIN --llama-cpp FOLDER_OF_LLAMA_BENCH

That exports, measures and reports. If the GPU is in another computer, run `--stage export` here,
copy FOLDER/files there, run its `gpu_rounds.py`, bring `rounds.json` back and run `--stage report`.
"""

import argparse
import json
import shutil
import subprocess
from pathlib import Path

import gpu_rounds
import made_up
import pandas as pd
from llama_cpp_peer import write_gguf

from nbhelpers import export
from nbhelpers.model import prepare
from nbhelpers.model.convert import read_weights
from nbhelpers.run import check, runlog
from nbhelpers.run.stream import TextStream
from nbhelpers.workspace import Workspace

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def export_files(workspace, files, variants, llama_cpp):
    small, large = prepare(workspace, SMALL), made_up.model(workspace)
    plan = []
    for size, model in {"135M": small, "1B": large}.items():
        prompts = {
            phase: check.exact_prompt(model.tokenizer, length)
            for phase, (length, _) in gpu_rounds.WORKLOADS.items()
        }
        shutil.copyfile(model.tokenizer.runner_path, files / f"{size}.json")
        for variant in variants:
            recipe, *words = variant.split()
            quantization = "4w" if "4w" in words else "8da4w"
            group_size = max((int(word) for word in words if word.isdigit()), default=0)
            if model.shape.dim % (group_size or 1):
                continue
            choices = {"group_size": group_size, "fp16": "fp16" in words}
            options = export.plan(model.shape, recipe, (), quantization, **choices)
            integers = (made_up.integers if model is large else export.quantize)(
                workspace, model, options
            )
            (program,) = export.lower(workspace, model, integers, options, ["vulkan"])
            entry = {
                "size": size,
                "name": variant,
                "file": f"{size}-{'-'.join(variant.split())}.pte",
            }
            (files / entry["file"]).unlink(missing_ok=True)
            (files / entry["file"]).hardlink_to(program.path)
            folder = workspace.relative(program.artifact.folder)
            plan.append(
                entry | {"tokenizer": f"{size}.json", "prompts": prompts, "program": folder}
            )
        if not (q4_0 := files / f"{size}-q4_0.gguf").exists():
            weights = made_up.Floats() if model is large else read_weights(model.weights_path)
            write_gguf(model.shape, weights, floats := files / "floats.gguf")
            argv = [llama_cpp / "llama-quantize", floats, q4_0, "Q4_0"]
            subprocess.run(argv, check=True, capture_output=True)
            floats.unlink()
        plan.append({"size": size, "name": "llama.cpp Q4_0", "file": q4_0.name})
    (files / "plan.json").write_text(json.dumps(plan))
    shutil.copy(gpu_rounds.__file__, files)


def read_runs(workspace, entry, runs):
    """Each run's rate, and one verdict on all of the entry's answers."""
    if "program" not in entry:
        return [json.loads(run["stdout"])[0]["avg_ts"] for run in runs], "not checked"
    program, rates, answers = export.Program.open(workspace, entry["program"]), [], []
    for run in runs:
        stream = TextStream(program.tokenizer, prompt := entry["prompts"][run["phase"]], None, True)
        stream.add(run["stdout"].encode("latin-1"))
        output, summary = stream.finish()
        rates.append(runlog.read(summary.decode()).metrics[f"{run['phase']}_tokens_per_second"])
        answers.append((prompt, output))
    verdicts = check.check_answers(workspace, program, answers, ignore_eos=True)
    passed = sum(verdict.check == "passed" for verdict in verdicts)
    worst = max(verdict.worst_regret or 0 for verdict in verdicts)
    return rates, f"{passed} of {len(verdicts)} passed; worst regret {worst:.2f}"


def report(workspace, files):
    measured, rows = json.loads((files / "rounds.json").read_text()), []
    for entry in json.loads((files / "plan.json").read_text()):
        runs = [run for run in measured["runs"] if run["file"] == entry["file"]]
        rates, verdict = read_runs(workspace, entry, runs)
        by_phase = pd.Series(rates).groupby([run["phase"] for run in runs])
        row = {name: entry[name] for name in ("size", "name")}
        row["MB"] = (files / entry["file"]).stat().st_size / 1e6
        for phase, each in by_phase:
            row |= {phase: each.median(), f"{phase} range": f"{each.min():.0f}-{each.max():.0f}"}
        row["process MiB"] = max(run["peak_rss_mib"] for run in runs)
        rows.append(row | {"GPU MiB": measured["gpu_mib"][entry["file"]], "answers": verdict})
    table = pd.DataFrame(rows).set_index(["size", "name"])
    for peer in ("tutorial", "llama.cpp Q4_0"):
        for phase in gpu_rounds.WORKLOADS:
            table[f"{phase} / {peer}"] = table[phase].div(table[phase].xs(peer, level=1), level=0)
    print(measured["gpu"], table.round(2).T.to_string(), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--runner", type=Path, help="a plain llama_main with Vulkan")
    parser.add_argument("--llama-cpp", type=Path, help="has llama-bench and llama-quantize")
    parser.add_argument("--workspace", type=Path, help="default: FOLDER/workspace")
    usual = "calibrated,calibrated fp16,calibrated 128"
    parser.add_argument("--variants", default=usual, help="a recipe, then 4w, fp16 or a group size")
    parser.add_argument("--stage", choices=["export", "report"])
    arguments = parser.parse_args()
    workspace = Workspace(arguments.workspace or arguments.folder / "workspace")
    (files := arguments.folder / "files").mkdir(parents=True, exist_ok=True)
    if arguments.stage != "report":
        variants = ["tutorial", *arguments.variants.split(",")]
        export_files(workspace, files, variants, arguments.llama_cpp)
    if not arguments.stage:
        gpu_rounds.measure(files, arguments.runner, arguments.llama_cpp / "llama-bench")
    if arguments.stage != "export":
        report(workspace, files)


if __name__ == "__main__":
    main()
