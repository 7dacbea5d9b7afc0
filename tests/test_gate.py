"""Notebook 07's gate. Its own cells run here on stored samples, so no timing can sway a test."""

import json

import nbformat
import pytest
from support import ROOT, last_executed, nbhelpers, outputs_of

from nbhelpers import CookbookError
from nbhelpers.cli import report
from nbhelpers.compare import results
from nbhelpers.notes import Notes, notebook_path
from nbhelpers.workspace import Workspace

RECORDED = results.read(ROOT / "tests/results/eleven-measurements.jsonl")
FIRST, *REPEATS = (RECORDED[start : start + 5] for start in range(0, len(RECORDED), 5))
CELLS = [
    c.source for c in nbformat.read(notebook_path("compare"), 4).cells if c.cell_type == "code"
]


def changed(samples, **fields):
    """Copies of the samples. A number multiplies its field, and anything else replaces it."""
    return [
        each
        | {"id": results.new_sample()["id"]}
        | {n: each[n] * v if isinstance(v, float) else v for n, v in fields.items()}
        for each in samples
    ]


@pytest.fixture
def gate(tmp_path):
    """Run 07 without its charts. Returns `summary.json`, and the refusal if there was one."""

    def run(ours, theirs, **parameters):
        workspace, baseline = Workspace(tmp_path / "w"), tmp_path / "baseline.jsonl"
        for path, samples in ((results.path_in(workspace), ours), (baseline, theirs)):
            path.unlink(missing_ok=True)
            results.append(path, samples)
        variables, refusal = {}, None
        exec(CELLS[0], variables)
        variables |= {"workspace": workspace.root, "baseline": baseline, "measure": "false"}
        variables |= parameters
        try:
            for cell in CELLS[1:]:
                if "figure" not in cell and "bars(" not in cell:
                    exec(cell, variables)
        except CookbookError as error:
            refusal = str(error)
        report.write(Notes(workspace))
        return json.loads((workspace.root / "summary.json").read_text()), refusal

    return run


def verdicts(summary):
    return {row["count"]: row["verdict"] for row in summary["compare"]["differences"]}


def test_ten_recorded_real_repeats_of_one_file_pass(gate):
    assert len(REPEATS) == 10
    for repeat in REPEATS:
        summary, refusal = gate(repeat, FIRST)
        assert (refusal, summary["status"]) == (None, "ok")
        assert verdicts(summary)["decode"] in ("no worse", "within the noise")
        assert summary["compare"]["measurement_id"] == repeat[0]["measurement_id"]


@pytest.mark.parametrize(
    ("count", "fields"),
    [
        ("decode", {"decode_tokens_per_second": 0.1}),
        ("prefill", {"prefill_tokens_per_second": 0.05}),
        ("memory", {"peak_rss_mib": 1.2}),
        ("size", {"program_bytes": 2.0}),
        ("quality", {"kl": 1.2}),
    ],
)
def test_a_file_that_is_worse_on_one_count_fails_on_that_count(gate, count, fields):
    summary, refusal = gate(changed(FIRST, **fields), FIRST)
    assert f"{count} is worse" in refusal
    assert (summary["status"], summary["error"]) == ("failed", refusal)
    assert [name for name, verdict in verdicts(summary).items() if verdict == "worse"] == [count]
    assert gate(FIRST, changed(FIRST, **fields))[1] is None  # the other way round, it is better


def test_the_tolerance_is_a_parameter(gate):
    assert gate(changed(FIRST, kl=1.05), FIRST)[1] is None
    assert "quality is worse" in gate(changed(FIRST, kl=1.05), FIRST, tolerance="0.02")[1]


def test_one_tick_of_the_runners_clock_is_noise(gate):
    def taking(milliseconds):
        rate = {"prefill_tokens_per_second": 200_000 // milliseconds}
        return [each | {"prefill_seconds": milliseconds / 1000} for each in changed(FIRST, **rate)]

    assert verdicts(gate(taking(2), taking(1))[0])["prefill"] == "within the noise"
    assert verdicts(gate(taking(4), taking(1))[0])["prefill"] == "worse"


def test_only_the_newest_measurements_count(gate):
    slow = changed(REPEATS[-1], decode_tokens_per_second=0.1)
    assert "decode is worse" in gate([*slow, *REPEATS[0]], FIRST)[1]
    assert gate(slow, [*FIRST, *changed(REPEATS[1], decode_tokens_per_second=0.1)])[1] is None


def test_the_exported_file_meets_the_one_exported_before_whatever_its_recipe(gate):
    lean = changed(FIRST, recipe="lean", kl=3.0, program_sha256="other")
    assert "quality is worse" in gate(lean, [*FIRST, *changed(lean, exported=False)])[1]


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        (changed(FIRST, device="Pixel 9"), FIRST, "there, Pixel 9 here"),
        (changed(FIRST, cpu_threads=4), FIRST, "cpu_threads: 1 there, 4 here"),
        (changed(FIRST, prompt_length=8), FIRST, "prompt_length: 200 there, 8 here"),
        (REPEATS[0], [*FIRST, *changed(FIRST, backend="vulkan")], "vulkan, xnnpack there"),
        (FIRST, FIRST, "this very measurement"),
        (FIRST, [], "no samples yet"),
        ([], FIRST, "no samples yet"),
        (FIRST, changed(FIRST, concurrency=1), "no measurement"),
        (FIRST, changed(FIRST, check="failed"), "baseline's newest measurement failed"),
        (changed(FIRST, check="failed"), FIRST, "workspace's newest measurement failed"),
        (changed(FIRST, kl=None), FIRST, "quality is missing"),
        (FIRST, changed(FIRST, decode_tokens_per_second=None), "No decode rate"),
        (FIRST, changed(FIRST, throttled=True), "throttled"),
    ],
    ids=range(13),
)
def test_what_cannot_be_compared_does_not_pass(gate, ours, theirs, message):
    assert message in gate(ours, theirs)[1]


def test_a_headless_run_of_a_really_worse_recipe_exits_with_1(complete, tmp_path):
    """The baseline's lean and calibrated files are real, and so are their KL figures."""
    lean = [each for each in results.read(complete) if each["recipe"] == "lean"]
    results.append(tmp_path / "results.jsonl", changed(lean, exported=True))
    options = ["--only", "compare", "-p", "measure", "false", "-p", "baseline", complete]
    result = nbhelpers("run", "--workspace", tmp_path, *options, expect=1)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert "quality is worse" in result.stderr and verdicts(summary)["quality"] == "worse"
    assert [row["recipe"] for row in summary["compare"]["configurations"]] == ["lean"]
    assert "change_percent" in (tmp_path / "report.html").read_text()


def test_the_notebook_prints_the_id_that_resumes_it(complete):
    (name,) = {sample["measurement_id"] for sample in results.read(complete)}
    assert f'measurement_id = "{name}"' in outputs_of(last_executed(complete, "07_compare"))
