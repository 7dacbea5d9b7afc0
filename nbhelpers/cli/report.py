"""The last run for scripts (`summary.json`) and for people (`report.html`)."""

from datetime import UTC, datetime

import jinja2

from nbhelpers.notes import FOUNDATIONS, STEPS, Notes, notebook_name
from nbhelpers.workspace import Json, write_atomically, write_json

PAGE = jinja2.Environment(autoescape=True).from_string("""<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ summary.model or "Cookbook" }}: run report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
h2 { border-bottom: 1px solid #ccc; margin-top: 2.2rem }
section { overflow-x: auto; margin-bottom: 1.2rem }
table { border-collapse: collapse; font-size: 13px }
th, td { padding: .2rem .6rem; text-align: left; border-bottom: 1px solid #e4e4e4 }
img { width: 100%; max-width: 50rem }
pre, .status { padding: .7rem 1rem; background: #f4f5f7; white-space: pre-wrap }
.ok { border-left: 4px solid #2a7d4f } .failed { border-left: 4px solid #b3261e }
</style>
<h1>{{ summary.model or "Run report" }}</h1>
<p>Written at {{ summary.time }}</p>
<p class="status {{ summary.status }}">{{ summary.error or headline }}</p>
{% for name, note in sections %}<h2>{{ name }}</h2>
{% if note.time %}<p>Finished at {{ note.time }}</p>{% endif %}
{% for exhibit in note.exhibits %}<section>{{ exhibit | safe }}</section>
{% endfor %}{% endfor %}</html>
""")


def summarize(notes: dict[str, Json], failure: str | None = None) -> Json:
    facts = {step: note["facts"] for step, note in notes.items()}
    programs = facts.get("export", {}).get("summaries", [])
    runs = facts.get("deploy", {}).get("runs", [])
    if not failure and any(run.get("check") == "failed" for run in runs):
        failure = "An answer failed its check: see 04_deploy."
    failure = failure or facts.get("compare", {}).get("problem")
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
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
    notes, failure = shared.all(), shared.failure() or {}
    if failure.get("step") in FOUNDATIONS:  # from there on, the notes are an earlier run's
        notes = {s: notes[s] for s in STEPS[: STEPS.index(failure["step"])] if s in notes}
    summary = summarize(notes, failure.get("error"))
    sections = [(notebook_name(step), note) for step, note in notes.items()]
    write_json(shared.workspace.root / "summary.json", summary)
    page = PAGE.render(summary=summary, headline=headline(notes), sections=sections)
    write_atomically(shared.workspace.root / "report.html", page)
