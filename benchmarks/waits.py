"""Seconds that a user waits: the main job, first and cached, and then each other thing once.

    python benchmarks/waits.py NEW_FOLDER [--against CHECKOUT]

Run it on an idle machine, with the default model downloaded. `--against` times the main job of
another checkout too, such as a `git worktree` of the last release, in this environment.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from nbhelpers.notes import Notes
from nbhelpers.serve import launch
from nbhelpers.workspace import Workspace

HERE, CACHED_ROUNDS = Path(__file__).parents[1].resolve(), 3
COMMAND = [sys.executable, "-P", "-m", "nbhelpers"]


def timed(action, *arguments, **options):
    start = time.monotonic()
    action(*arguments, **options)
    return time.monotonic() - start


def command(*words, checkout=HERE):
    env = os.environ | {"PYTHONPATH": str(checkout)}
    return timed(subprocess.run, [*COMMAND, *words], env=env, check=True, stdout=sys.stderr)


def main_job(jobs, rounds, name):
    waits = {checkout: [] for checkout in jobs}
    for checkout in [*jobs] * rounds:
        waits[checkout].append(command("run", "--workspace", jobs[checkout], checkout=checkout))
    for checkout, seconds in waits.items():
        ratio = statistics.median(waits[HERE]) / statistics.median(seconds)
        print(
            f"RESULT {name}, {checkout.name}: {[*map(round, seconds)]} s; ours / that {ratio:.2f}"
        )


def the_rest(folder):
    workspace, where = Workspace(folder / "workspace"), ("--workspace", folder / "workspace")
    deployment, port = Notes(workspace).deployments()[0], launch.free_port()
    serve = [*COMMAND, "serve", *where, f"--port={port}"]
    waits = {
        "serve, until it answers": timed(launch.Server, serve, port, workspace.new_log("serve"))
    }
    launch.stop_servers()
    for words in (7, 400):
        prompt = deployment.program.tokenizer.chat_prompt("Why? " * (words // 2))
        count = deployment.program.count_prompt(prompt)
        waits[f"generate, {count} + 16 tokens"] = timed(
            deployment.generate, prompt, max_new_tokens=16
        )
    waits["profile of 80 tokens"] = command(
        "run", "--only", "profile", "-p", "profile_tokens", "80", *where
    )
    waits |= {name: command(name) for name in ("--help", "doctor")}
    waits["report"] = command("report", *where)
    waits["pack"] = command("pack", folder / "pack.zip", *where)
    waits["unpack"] = command("unpack", folder / "pack.zip", "--workspace", folder / "unpacked")
    for name, seconds in waits.items():
        print(f"RESULT {name}: {seconds:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="must not exist, or nothing would be cold")
    parser.add_argument("--against", type=Path)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True)
    jobs = {arguments.against.resolve(): arguments.folder / "theirs"} if arguments.against else {}
    jobs[HERE] = arguments.folder / "workspace"
    main_job(jobs, 1, "first run")
    main_job(jobs, CACHED_ROUNDS, "cached run")
    the_rest(arguments.folder)


if __name__ == "__main__":
    main()
