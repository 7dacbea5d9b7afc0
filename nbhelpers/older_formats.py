"""Brings what earlier releases stored up to today's shape, as it is read.

No other module knows what older data lacks. Nothing on the disk is changed. When you add a
field to a record, a note or a sample, say here what its absence means.
"""

import json
from pathlib import Path

from markupsafe import escape

from nbhelpers._core import Json

# What an artifact's facts meant before they had these keys, by the kind of artifact.
ARTIFACT_FACTS: dict[str, Json] = {
    "tokenizers": {"thinking": False, "runner_reads_ids": False, "app": None},
    "models": {"licence": None, "base_model": None},
}
# The same for the options that a program was exported with.
EXPORT_OPTIONS: Json = {
    "gpu_graph": "upstream",
    "fp16": False,
    "prompt_cache": False,
    "kv_cache": "float32",
    "json_schema": "",
    "max_megabytes": 0.0,
    "upgrades": [],
}
# The same for a notebook's note, and for its facts.
NOTE: Json = {"time": "", "parameters": {}, "exhibits": []}
NOTE_FACTS: dict[str, Json] = {
    "deploy": {"runs": []},
    "compare": {"problem": None},
}
# The `code_id` of each notebook that release 0.3's `init` copied, before copies had a stamp.
UNSTAMPED_NOTEBOOKS = (
    "b11c6e2bef946287",
    "32735b942c4e7949",
    "0b5a63cc1940c453",
    "7760e047b7c79941",
    "033f9cd8740e650b",
    "f1d39266931a1310",
    "60ca0fe683c9bad7",
    "c87a2e620238ef17",
    "a8436bdbf2dbed97",
)
MAX_REPORT_BYTES = 10**8


def record(kind: str, stored: Json) -> Json:
    """An artifact's record. `kind` is the workspace's folder that holds it, such as "models"."""
    facts = ARTIFACT_FACTS.get(kind, {}) | stored["facts"]
    if kind == "tokenizers" and "eos_ids" in facts:
        facts.setdefault("turn_end_id", facts["eos_ids"][0])
    if kind == "programs" and "model.pte" in stored["files"]:
        facts.setdefault("run_bytes", stored["files"]["model.pte"]["bytes"])
    if kind == "programs" and "options" in facts:  # a file from elsewhere has none
        facts["options"] = EXPORT_OPTIONS | facts["options"]
        facts["options"].setdefault("gpu_prefill_chunk", facts["options"]["prefill_chunk"])
    return stored | {"facts": facts}


def note(step: str, stored: Json) -> Json:
    """The note that the notebook `step` left."""
    return NOTE | stored | {"facts": NOTE_FACTS.get(step, {}) | stored["facts"]}


def sample(stored: Json) -> Json:
    """One line of a results file."""
    runner = stored.get("runner")
    if isinstance(runner, str) and runner.startswith("wheel "):
        return stored | {"runner": runner.replace("wheel", "Python runtime", 1)}
    return stored


def unrecorded_runs(deploy_facts: Json) -> list[Json]:
    """The runs in a note of 04_deploy whose verdicts were kept nowhere else.

    Left out are those that failed for another answer's fault, and those that passed their own
    check but did not repeat.
    """
    runs = [{"reason": "", "mean_regret": None} | run for run in deploy_facts["runs"]]
    return [run for run in runs if "program_sha256" not in run and _is_its_own_verdict(run)]


def _is_its_own_verdict(run: Json) -> bool:
    if run["reason"] == "two greedy runs differed":
        return run["mean_regret"] is None  # a file from elsewhere, which nothing could check
    return run["reason"] != "another answer of this file failed"


def question_of(run: Json, parameters: Json) -> str:
    """What a run of 04_deploy was asked. Before runs said so, only the note's parameters did."""
    return run.get("question") or parameters.get("prompt", "")


def is_unremembered_report(path: Path) -> bool:
    """Whether `path` is a summary or a report from before a workspace remembered what it wrote."""
    if path.name not in ("summary.json", "report.html") or path.stat().st_size > MAX_REPORT_BYTES:
        return False
    content = path.read_bytes()
    if path.name == "report.html":
        head = content[:1000]
        return b": run report</title>" in head and b'name="generator"' not in head
    try:
        keys = set(json.loads(content))
    except (ValueError, TypeError):
        return False
    first_keys = {"format", "status", "error", "model", "programs", "runs", "profile", "quality"}
    return first_keys <= keys <= first_keys | {"time", "compare", "ship"}


def manifest_is_unedited(stored: Json, readme: str) -> bool:
    """Whether a bundle's manifest from before it had a `checksum` looks as it was written.

    It must have just the keys that it had then, and say what the bundle's README says.
    """
    programs, tokenizer = stored["programs"], stored["tokenizer"]
    if [len(stored), len(stored["runtime"]), len(tokenizer)] != [9, 2, 7]:
        return False
    if programs.keys() != {name for name in stored["files"] if name.endswith(".pte")}:
        return False
    licence, release = stored["licence"], stored["runtime"]["release"]
    said = [
        f"# {escape(stored['model'])}, for ExecuTorch",
        f"**{escape(licence)}**" if licence else "licence is unknown",
        f"**ExecuTorch {release}**" if release else "exported elsewhere",
        "as text: " + ", ".join(f"`{token}`" for token in tokenizer["stop_tokens"]) + ".",
    ]
    for name, entry in programs.items():
        if len(entry) != 12:
            return False
        memory = entry["least_memory_bytes"]
        said.append(
            f"| {entry['recipe']} | {entry['bytes'] / 1e6:.1f} | {memory / 1e6:.1f} | "
            f"{entry['context_length']} | {entry['max_prompt_tokens']} | {entry['check']} |"
        )
        for run in entry["checks"]:
            said.append(f"`{name}`: {run['check']} on {escape(run['on'])}")
    if "xnnpack.pte" in programs:
        said.append(f", {tokenizer['stop_ids']}\n")
        said.append(f'"enable_thinking": {tokenizer["thinking"]}')
    return all(statement in readme for statement in said)
