"""Quality, size, export time and speed of the recipes, beside llama.cpp and upstream's exporter.

    python benchmarks/recipes.py TEXT --workspace NEW_FOLDER

Run it on an idle machine. It takes about half an hour on two cores, much of it upstream's exporter.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

import llama_cpp_peer
import psutil

from nbhelpers import export, quality
from nbhelpers._core import process
from nbhelpers.cli import pipeline
from nbhelpers.export.program import FILE_NAME
from nbhelpers.model import source
from nbhelpers.notes import Notes
from nbhelpers.run.check import exact_prompt
from nbhelpers.run.generate import Deployment
from nbhelpers.run.runner import Runner
from nbhelpers.target import Host
from nbhelpers.workspace import Workspace

PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 128, 64, 11


def report(name, value):
    print(f"RESULT {name}: {json.dumps(value)}", flush=True)


def measure_quality(notes, text, recipes):
    """llama.cpp's protocol: the second halves of four passages of 512 tokens."""
    model, default = notes.model(), notes.programs()[-1]
    passages = quality.read_passages(model, text, 4, 512)
    for recipe in recipes:
        program = export.with_recipe(notes.workspace, default, recipe)
        scores = quality.summarize(quality.score(notes.workspace, model, program, passages))
        report(f"{recipe} xnnpack", {"bytes": program.bytes, **scores})


def rates(notes, program, threads):
    deployment = Deployment(notes.workspace, Host(), Runner(), program, threads)
    prompt = exact_prompt(program.tokenizer, PROMPT_TOKENS)
    metrics = deployment.generate(
        prompt, max_new_tokens=NEW_TOKENS, ignore_eos=True, warmup=True
    ).metrics
    return metrics["prefill_tokens_per_second"], metrics["decode_tokens_per_second"]


def race(contestants):
    """Interleaved rounds; each contestant returns its prefill and decode rates."""
    rounds = [{name: run() for name, run in contestants.items()} for _ in range(ROUNDS)]
    for name in contestants:
        for phase, values in zip(
            ("prefill", "decode"), zip(*(r[name] for r in rounds), strict=True), strict=True
        ):
            spread = [round(f(values), 1) for f in (statistics.median, min, max)]
            report(f"{name} {phase} tokens/s (median, min, max)", spread)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="to measure quality on")
    parser.add_argument("--workspace", type=Path, required=True, help="must not exist yet")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama-cpp", type=Path, help="its source folder; default: fetch with pip")
    parser.add_argument("--quality-only", action="store_true", help="of tutorial and calibrated")
    arguments = parser.parse_args()
    if arguments.workspace.exists():
        parser.error("the workspace must be new, or nothing would be timed")
    checkpoint = source.find(arguments.model, weights=True)
    notes = Notes(Workspace(arguments.workspace))
    if arguments.quality_only:
        given = {"model": arguments.model, "backends": "xnnpack"}
        pipeline.run(arguments.workspace, given, ["setup", "export"])
        return measure_quality(notes, arguments.text, ["tutorial", "calibrated"])

    start = time.monotonic()
    pipeline.run(arguments.workspace, {"model": arguments.model})
    report("first run, seconds", round(time.monotonic() - start))
    start = time.monotonic()
    pipeline.run(arguments.workspace, {"model": arguments.model})
    report("second run, seconds", round(time.monotonic() - start))

    vulkan, default = notes.programs()
    weights = notes.workspace.open(default.artifact.facts["weights"])
    stages = {"calibration": weights, "vulkan": vulkan.artifact, "xnnpack": default.artifact}
    report("of the first run, seconds", {n: round(a.facts["seconds"]) for n, a in stages.items()})
    start = time.monotonic()
    lean = export.with_recipe(notes.workspace, default, "lean")
    report("our xnnpack export, rounding included, seconds", round(time.monotonic() - start))
    measure_quality(notes, arguments.text, export.RECIPES)
    report("calibrated vulkan bytes", vulkan.bytes)
    report("tutorial vulkan bytes", export.with_recipe(notes.workspace, vulkan, "tutorial").bytes)

    threads = psutil.cpu_count(logical=False)
    peer = llama_cpp_peer.Peer(
        arguments.workspace / "llama.cpp", checkpoint.folder, arguments.llama_cpp
    )
    report("llama.cpp Q4_0", peer.quality(arguments.text))

    options, plain = (
        export.Options(**lean.artifact.facts["options"]),
        arguments.workspace / FILE_NAME,
    )
    _, *flags = export.upstream_command(notes.model(), options, "xnnpack")
    start = time.monotonic()
    result = process.run(
        [sys.executable, *flags, "--output_name", plain], log=notes.workspace.new_log("upstream")
    )
    assert result.exit_code == 0, "upstream's exporter failed: see the workspace's logs"
    report("upstream's xnnpack export, seconds", round(time.monotonic() - start))
    theirs = export.adopt(notes.workspace, str(plain), str(checkpoint.tokenizer_file()))
    passages = quality.read_passages(notes.model(), arguments.text, 4, 512)
    scores = [quality.score(notes.workspace, notes.model(), p, passages) for p in (lean, theirs)]
    report("same score for every token as upstream's file", scores[0].equals(scores[1]))
    race(
        {
            "calibrated": lambda: rates(notes, default, threads),
            "our lean": lambda: rates(notes, lean, threads),
            "upstream's lean": lambda: rates(notes, theirs, threads),
            "llama.cpp Q4_0": lambda: peer.rates(PROMPT_TOKENS, NEW_TOKENS, threads),
        }
    )


if __name__ == "__main__":
    main()
