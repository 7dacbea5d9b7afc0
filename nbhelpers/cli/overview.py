"""The report's first screen, for someone who must decide whether the feature can ship."""

from typing import NamedTuple

from nbhelpers._core import Json, size_text
from nbhelpers.backends import BACKENDS
from nbhelpers.notes import Note
from nbhelpers.target import HOST

LONGEST_QUOTATION = 160  # characters
THIS_COMPUTER = "this computer, not a phone"


class Topic(NamedTuple):
    """One question that a lead asks, and the sentences that answer it."""

    title: str
    sentences: list[str]


def overview(notes: dict[str, Note]) -> list[Topic]:
    """Each topic that the notes can speak of. Before an export there is none."""
    facts = {step: note["facts"] for step, note in notes.items()}
    if "export" not in facts:
        return []
    topics = [
        Topic("Feature", _feature(facts)),
        Topic("Right answers", _right_answers(facts)),
        Topic("Time", _time(facts)),
        Topic("Size", _size(facts)),
        Topic("Not run", _not_run(facts, _profiled(notes))),
    ]
    return [topic for topic in topics if topic.sentences]


def _feature(facts: dict[str, Json]) -> list[str]:
    prompts = [each["system_prompt"] for each in facts.values() if each.get("system_prompt")]
    sentences = []
    if prompts:
        start, rest = prompts[-1][:LONGEST_QUOTATION], prompts[-1][LONGEST_QUOTATION:]
        sentences.append(f"“{start}…”" if rest else f"“{start}”")
    if any(program.get("json_schema") for program in _programs(facts)):
        sentences.append("The files can write only JSON that follows your schema.")
    return sentences or ["A chat, with no system prompt."]


def _right_answers(facts: dict[str, Json]) -> list[str]:
    quality = facts.get("quality", {})
    figures = quality.get("recipes", {}).get(quality.get("exported"), {})
    sentences = []
    if "exact_match" in figures:
        sentences.append(
            f"Before export, {_counted(figures, 'float_exact_match')}. "
            f"After it, {_counted(figures, 'exact_match')}."
        )
    if "valid_json" in figures:
        before, after = figures["float_valid_json"], figures["valid_json"]
        sentences.append(f"Valid JSON: {before:.0%} before, and {after:.0%} after.")
    for row in _requests(facts):
        right = round(row["exact_match"] * row["requests"])
        sentences.append(f"{right} of {row['requests']:.0f} {_where(row)}.")
    seen = [figures.get("calibrated_on"), *(r["requests_calibrated_on"] for r in _requests(facts))]
    if any(seen):
        sentences.append("Calibration read some of these chats, so new ones will do worse.")
    return sentences or ["Unknown. Give chats with their right answers to 06, as text_file."]


def _counted(figures: Json, name: str) -> str:
    count = figures["answers"]
    interval = f"{figures[f'{name}_low']:.0%} to {figures[f'{name}_high']:.0%}"
    return f"{round(figures[name] * count)} of {count:.0f} (95% interval: {interval})"


def _time(facts: dict[str, Json]) -> list[str]:
    timed = [row for row in _requests(facts) if row["request_seconds"] is not None]
    if timed:
        return [f"{row['request_seconds']:.2f} s for a request {_where(row)}." for row in timed]
    chats = [run for run in _runs(facts) if run["name"] == "chat"]
    return [
        f"{run['metrics']['total_seconds']:.2f} s for one question {_where(run)}."
        for run in chats
        if run["metrics"].get("total_seconds") is not None
    ]


def _where(row: Json) -> str:
    processor = "GPU" if BACKENDS[row["backend"]].on_gpu else "CPU"
    device = THIS_COMPUTER if row["target"] == HOST else row.get("device", "the phone")
    return f"on the {processor} of {device}"


def _size(facts: dict[str, Json]) -> list[str]:
    programs = _programs(facts)
    sizes = ", ".join(f"{size_text(each['bytes'])} for {each['backend']}" for each in programs)
    reasons = [each.get("why_larger", "") for each in programs]
    return [f"{sizes}.", max(reasons, key=len)] if any(reasons) else [f"{sizes}."]


def _not_run(facts: dict[str, Json], profiled: list[Json]) -> list[str]:
    answered = [*_runs(facts), *facts.get("compare", {}).get("measured", []), *_served(facts)]
    checked = {row["backend"] for row in answered if row.get("check") in ("passed", "failed")}
    sentences = []
    if all(row["target"] == HOST for row in [*answered, *profiled]):
        sentences.append("Nothing here ran on a phone.")
    for program in _programs(facts):
        backend = program["backend"]
        is_checked = facts.get("ship", {}).get("checks", {}).get(f"{backend}.pte") == "passed"
        if not is_checked and backend not in checked:
            sentences.append(f"No answer of the {backend} file was checked.")
    if not facts.get("compare", {}).get("verdict"):
        sentences.append("No gate compared it with an earlier version.")
    if "ship" not in facts:
        sentences.append("No bundle was made.")
    return sentences


def _profiled(notes: dict[str, Note]) -> list[Json]:
    """05's run, unless it only read a dump from elsewhere."""
    note = notes.get("profile")
    return [note["facts"]] if note and not note["parameters"].get("etdump") else []


def _served(facts: dict[str, Json]) -> list[Json]:
    """08's run, if it served one of our files, and that answered."""
    served = facts.get("serve", {})
    is_ours = "program_sha256" in served
    return [served] if is_ours and served["requests"] > served["failed"] else []


def _programs(facts: dict[str, Json]) -> list[Json]:
    return facts["export"]["summaries"]


def _runs(facts: dict[str, Json]) -> list[Json]:
    return facts.get("deploy", {}).get("runs", [])


def _requests(facts: dict[str, Json]) -> list[Json]:
    return facts.get("compare", {}).get("requests", [])
