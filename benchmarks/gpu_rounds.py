"""The timed part of `gpu.py`. It needs only Python, so it can run wherever the GPU is.

python gpu_rounds.py LLAMA_MAIN LLAMA_BENCH
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 5
WORKLOADS = {"decode": (64, 128), "prefill": (1024, 8)}  # prompt tokens, and new ones


def command(files, entry, phase, runner, llama_bench):
    length, new = WORKLOADS[phase]
    if entry["file"].endswith(".gguf"):
        lengths = (
            ("-p", 0, "-n", new, "-d", length) if phase == "decode" else ("-p", length, "-n", 0)
        )
        options = ("-m", files / entry["file"], "-ngl", 99, "-fa", 1, "-r", 3, "-o", "json")
        return [llama_bench, *options, *lengths]
    (files / "prompt.txt").write_text(entry["prompts"][phase], encoding="utf-8")
    paths = {"model_path": entry["file"], "tokenizer_path": entry["tokenizer"]}
    flags = [f"--{n}={files / name}" for n, name in (paths | {"prompt_file": "prompt.txt"}).items()]
    return [
        runner,
        *flags,
        f"--max_new_tokens={new}",
        "--temperature=0",
        "--ignore_eos",
        "--warmup",
    ]


def run(argv, watch=None):
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as log:
        child = subprocess.Popen([*map(str, argv)], stdout=out, stderr=log)
        while not (ended := os.wait4(child.pid, os.WNOHANG if watch else 0))[0]:
            watch()
        for file in (out, log):
            file.seek(0)
        if ended[1]:
            sys.exit(f"{argv} failed:\n{log.read().decode(errors='replace')[-2000:]}")
        return {"stdout": out.read().decode("latin-1"), "peak_rss_mib": ended[2].ru_maxrss // 1024}


def gpu_memory(argv):
    """MiB that a run adds, on an NVIDIA GPU. Asking slows the run, so it is not a timed one."""
    if not shutil.which("nvidia-smi"):
        return None

    def used():
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        return int(subprocess.check_output(query).split()[0])

    time.sleep(0.5)  # the last run's memory is given back a little after it ends
    seen = [used()]
    run(argv, lambda: seen.append(used()))
    return max(seen) - seen[0]


def measure(files, runner, llama_bench):
    plan, programs = json.loads((files / "plan.json").read_text()), (runner, llama_bench)
    gpu = subprocess.run([llama_bench, "--list-devices"], capture_output=True, text=True).stdout
    memory = {e["file"]: gpu_memory(command(files, e, "prefill", *programs)) for e in plan}
    results = {"gpu": gpu.strip(), "gpu_mib": memory, "runs": []}
    for number in range(ROUNDS):
        for entry in plan[:: -1 if number % 2 else 1]:
            for phase in WORKLOADS:
                made = run(command(files, entry, phase, *programs))
                results["runs"].append({"file": entry["file"], "phase": phase, **made})
        (files / "rounds.json").write_text(json.dumps(results))
        print(f"Round {number + 1} of {ROUNDS}", flush=True)


if __name__ == "__main__":
    measure(Path(__file__).parent, *sys.argv[1:])
