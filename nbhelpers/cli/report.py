"""The last run for scripts (`summary.json`) and for people (`report.html`)."""

from pathlib import Path

import jinja2

from nbhelpers._core import read_text
from nbhelpers.notes import FOUNDATIONS, STEPS, TITLES, Notes
from nbhelpers.workspace import Json, now, write_atomically, write_json

PAGE = jinja2.Template(read_text(Path(__file__).with_name("report.html.jinja")), autoescape=True)


def summarize(notes: dict[str, Json], failure: str | None = None) -> Json:
    facts = {step: note["facts"] for step, note in notes.items()}
    programs = facts.get("export", {}).get("summaries", [])
    runs = facts.get("deploy", {}).get("runs", [])
    if not failure and any(run.get("check") == "failed" for run in runs):
        failure = "An answer failed its check: see 04_deploy."
    failure = failure or facts.get("compare", {}).get("problem")
    return {
        "time": now(),
        "status": "failed" if failure else "ok",
        "error": failure,
        "model": programs[0]["model"] if programs else facts.get("setup", {}).get("name"),
        "programs": programs,
        "runs": runs,
        "profile": facts.get("profile"),
        "quality": facts.get("quality", {}).get("recipes"),
        "compare": facts.get("compare"),
        "ship": facts.get("ship"),
    }


def headline(notes: dict[str, Json]) -> str:
    for run in summarize(notes)["runs"]:
        if run["name"] == "chat":
            rate = run["metrics"]["decode_tokens_per_second"]
            speed = f", {rate:.1f} tokens/s" if rate else ""
            origin = "{recipe} · {backend} · {target}".format_map(run)
            return (
                f"Question: {notes['deploy']['parameters']['prompt']}\nAnswer: {run['text']}\n"
                f"({origin}{speed}; stopped by: {run['stop_reason']}; answer check: {run['check']})"
            )
    return "Every step that was asked for finished."


def write(shared: Notes) -> None:
    notes, failure = shared.all(), shared.get("failure") or {}
    if failure.get("step") in FOUNDATIONS:  # from there on, the notes are an earlier run's
        notes = {s: notes[s] for s in STEPS[: STEPS.index(failure["step"])] if s in notes}
    summary = summarize(notes, failure.get("error"))
    sections = [(TITLES[step], note) for step, note in notes.items()]
    write_json(shared.workspace.root / "summary.json", summary)
    page = PAGE.render(summary=summary, headline=headline(notes), sections=sections)
    write_atomically(shared.workspace.root / "report.html", page)
