"""Seconds that a user waits, for this checkout and, side by side, for another.

    python benchmarks/waits.py NEW_FOLDER [--against CHECKOUT] [--model MODEL] [--only PARTS]

Run it on an idle machine, with the model downloaded. The other checkout, such as a `git worktree`
of the last release, runs in this environment. The parts are:

    first         `nbhelpers run` in an empty workspace, and each of its notebooks
    cached        the same again
    commands      every other command, but for `sweep` and `clean`
    serve         `nbhelpers serve`, until it answers
    second        the export of a second fine-tune of the same shape: see second_fine_tune.py
    export_model  that call, first and again, each in a new process, where the checkout has it

Each checkout calibrates at most once, in `first`, whose workspace the later parts use. So
`export_model` always takes the recipe `lean`. `--model 1B` is Llama 3.2 1B's shape: random floats
for the main job, which wants `--recipe lean`, and made-up quantized weights for `second`.
"""

import argparse
import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import one_b

from nbhelpers import CookbookError
from nbhelpers.serve import launch

HERE = Path(__file__).parents[1].resolve()
PYTHON = [sys.executable, "-P"]
NBHELPERS = [*PYTHON, "-m", "nbhelpers"]
ONE_CALL = "import sys, nbhelpers; nbhelpers.export_model(*sys.argv[1:], recipe='lean')"
EXPORT_MODEL = [*PYTHON, "-c", ONE_CALL]


class Checkout:
    """One version of the cookbook, with a folder to work in and the seconds that it has taken."""

    def __init__(self, source, folder):
        self.source = source
        self.folder = folder
        self.env = os.environ | {"PYTHONPATH": f"{source}{os.pathsep}{source / 'benchmarks'}"}
        self.env["NBHELPERS_TEMPLATES"] = str(folder / "templates")  # not the user's own
        self.waits = {}
        folder.mkdir(parents=True)
        compileall.compile_dir(source / "nbhelpers", quiet=1)  # as pip does when it installs

    def note(self, name, seconds):
        """Keep one sample, and show it at once."""
        self.waits.setdefault(name, []).append(seconds)
        print(f"{self.folder.name}: {name}: {seconds:.1f} s", flush=True)

    def run(self, *argv):
        """Run a command to its end, and return its seconds."""
        start = time.monotonic()
        subprocess.run(argv, cwd=self.folder, env=self.env, check=True, stdout=sys.stderr)
        return time.monotonic() - start


def main_job(checkout, options, name):
    """Time `nbhelpers run`. A notebook's seconds are those that papermill wrote into it."""
    seconds = checkout.run(*NBHELPERS, "run", "--model", options.floats, "--recipe", options.recipe)
    checkout.note(name, seconds)
    last_run = max((checkout.folder / "workspace/runs").iterdir())
    for path in sorted(last_run.glob("*.ipynb")):
        duration = json.loads(path.read_bytes())["metadata"]["papermill"]["duration"]
        checkout.note(f"{name}, {path.stem}", duration)
        if path.stem == "02_export":
            checkout.note(f"{name}, all but 02_export", seconds - duration)


def first(checkout, options):
    """Time the main job in an empty workspace."""
    main_job(checkout, options, "first run")


def cached(checkout, options):
    """Time the main job in the workspace that it has filled."""
    main_job(checkout, options, "cached run")


def commands(checkout, _options):
    """Time each command that needs neither a phone nor a grid."""
    log = HERE / "tests/captures/plain_warmup"
    for words in (
        ["--help"],
        ["doctor"],
        ["explain", log.with_suffix(".stdout"), log.with_suffix(".stderr")],
        ["init", "copies"],
        ["report"],
        ["results", "--merge", HERE / "tests/results/eleven-measurements.jsonl"],
        ["pack", "pack.zip"],
        ["unpack", "pack.zip", "--workspace", "unpacked"],
    ):
        checkout.note(f"nbhelpers {words[0]}", checkout.run(*NBHELPERS, *words))
    (checkout.folder / "pack.zip").unlink()
    shutil.rmtree(checkout.folder / "unpacked")


def serve(checkout, _options):
    """Time the server's start."""
    port = launch.free_port()
    argv = [*NBHELPERS, "serve", f"--port={port}"]
    log = checkout.folder / "serve.log"
    start = time.monotonic()
    server = launch.Server(argv, port, log, env=checkout.env, cwd=checkout.folder)
    checkout.note("nbhelpers serve, until it answers", time.monotonic() - start)
    server.stop()


def second(checkout, options):
    """Time the export of a second fine-tune, without its conversion and its calibration."""
    script = HERE / "benchmarks/second_fine_tune.py"
    checkout.run(*PYTHON, script, "workspace", options.model, options.recipe, "second.json")
    for name, seconds in json.loads((checkout.folder / "second.json").read_bytes()).items():
        checkout.note(name, seconds)


def export_model(checkout, options):
    """Time the one call, from a checkpoint to a checked bundle."""
    if not (checkout.source / "nbhelpers/one_call.py").exists():
        return
    for which in ("first", "again"):
        arguments = options.floats, options.floats, f"bundle-{which}"
        checkout.note(f"export_model, lean, {which}", checkout.run(*EXPORT_MODEL, *arguments))


PARTS = [first, cached, commands, serve, second, export_model]
REPEATED = [cached, serve]
NEED_THE_FIRST_RUN = [cached, commands, serve]


def print_table(ours, theirs):
    """Each wait's median, with its range if it was repeated, and ours as a share of theirs."""

    def cell(samples):
        if not samples:
            return ""
        spread = f" ({min(samples):.1f} to {max(samples):.1f})" if len(samples) > 1 else ""
        return f"{statistics.median(samples):.1f}{spread}"

    print("\n| Seconds | This checkout | The other | Ratio |\n|---|---|---|---|")
    for name, samples in ours.items():
        other = theirs.get(name)
        ratio = f"{statistics.median(samples) / statistics.median(other):.2f}" if other else ""
        print(f"| {name} | {cell(samples)} | {cell(other)} | {ratio} |")


def parse_options():
    """The command line's, with `parts` as functions and paths in full."""
    names = [part.__name__ for part in PARTS]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="must not exist, or nothing would be cold")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or 1B")
    parser.add_argument("--recipe", default="calibrated")
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="PART")
    parser.add_argument("--rounds", type=int, default=3, help="of cached and serve")
    options = parser.parse_args()

    options.parts = [part for part in PARTS if part.__name__ in options.only]
    if first not in options.parts and set(options.parts) & set(NEED_THE_FIRST_RUN):
        options.parts.insert(0, first)
    options.folder = options.folder.resolve()
    if Path(options.model).exists():
        options.model = str(Path(options.model).resolve())
    return options


def main():
    """Run each part in turn, for one checkout and then for the other."""
    options = parse_options()
    checkouts = [Checkout(HERE, options.folder / "ours")]
    if options.against:
        checkouts.append(Checkout(options.against.resolve(), options.folder / "theirs"))
    options.floats = options.model
    if options.model == "1B" and options.parts != [second]:
        options.floats = options.folder / "random-1B/original"
        one_b.write_checkpoint(options.floats)

    failures = []
    for part in options.parts:
        rounds = options.rounds if part in REPEATED else 1
        for checkout in checkouts * rounds:
            try:
                part(checkout, options)
            except (subprocess.CalledProcessError, CookbookError) as error:  # time the rest
                failures.append(f"{checkout.folder.name}, {part.__name__}: {error}")
    print_table(checkouts[0].waits, checkouts[1].waits if options.against else {})
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
