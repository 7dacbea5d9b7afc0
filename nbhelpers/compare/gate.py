"""The gate: is a measurement worse than its baseline? Only evidence that it is not lets it pass."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from nbhelpers._core import Json
from nbhelpers.compare import results, verdicts
from nbhelpers.compare.baseline import Baseline
from nbhelpers.compare.differences import TOO_QUICK, Difference, compare_runs
from nbhelpers.compare.measurement import Measurement, Runs, Setting, newest
from nbhelpers.compare.verdicts import GateRecord, Verdict
from nbhelpers.workspace import Workspace, now

EXAMPLE = Path(__file__).parents[1] / "data" / "made_up_results.jsonl"
MOST_ROUNDS = 60  # that are taken while a verdict is open
WRONG_ANSWERS = "Some answers failed their check, and are marked so in the results. See 04_deploy."


@dataclass(frozen=True)
class Judgement:
    """The gate's verdict, in a word and in a sentence, with the differences behind it."""

    verdict: Verdict
    reason: str
    differences: Sequence[Difference] = ()

    @property
    def open_runs(self) -> list[Runs]:
        """Those of which more samples could change the verdict."""
        if self.verdict != "cannot tell":
            return []
        return [difference.runs for difference in self.differences if difference.is_open]

    def table(self) -> pd.DataFrame:
        """A row for each file and metric, for reading."""
        rows = [
            {
                "file": each.label,
                "metric": each.metric.name,
                "baseline": each.baseline,
                "now": each.now,
                "change_percent": each.change_percent,
                "low": 100 * (each.ratio.low - 1),
                "high": 100 * (each.ratio.high - 1),
                "method": each.method,
                "verdict": each.verdict,
                "why": each.why,
            }
            for each in self.differences
        ]
        return pd.DataFrame(rows)

    def rows(self) -> list[Json]:
        """That table for `summary.json`. There `count` names a metric, and `metric` its field."""
        table = self.table().rename(columns={"metric": "count"})
        table["metric"] = [each.metric.field for each in self.differences]
        return json.loads(table.to_json(orient="records"))


@dataclass(frozen=True)
class Gate:
    """A baseline, and the share by which a rate may fall below it, or a cost rise above it."""

    baseline: Baseline
    tolerance: float

    @classmethod
    def open(cls, workspace: Workspace, baseline: str | Path, tolerance: float) -> "Gate":
        """Read the baseline: an earlier workspace, or a results file."""
        return cls(Baseline.read(baseline, workspace), tolerance)

    @property
    def prompt_lengths(self) -> list[int]:
        """Those at which the baseline was measured."""
        lengths = {runs.setting.prompt_length for runs in self.baseline.measurement.runs}
        return sorted(filter(None, lengths))

    def judge(self, ours: Measurement) -> Judgement:
        """Compare each file with its counterpart. One that is worse outweighs any doubt."""
        if ours.has_wrong_answers:
            return Judgement(
                "worse", f"Worse: this workspace's newest measurement failed. {WRONG_ANSWERS}"
            )
        if obstacle := self.obstacle(ours):
            return Judgement("cannot tell", f"Cannot tell: {obstacle}")
        differences = []
        for new in ours.runs:
            if old := self.baseline.counterpart(new):
                differences += compare_runs(new, old, ours.baseline_samples, self.tolerance)
        return _sum_up(_excuse_quick_prompts(_each_score_once(differences)), self.tolerance)

    def obstacle(self, ours: Measurement) -> str:
        """Why the two measurements cannot be compared at all, or "" if they can."""
        theirs = self.baseline.measurement
        if ours.has_errors:
            return "this workspace's newest measurement failed. Measure it again."
        if theirs.has_errors or theirs.has_wrong_answers:
            return "the baseline's newest measurement failed. Make a new baseline."
        if set(ours.samples["id"]) & set(theirs.samples["id"]):
            return "the baseline is this very measurement. Take a new one to compare."
        if {runs.setting for runs in ours.runs} != {runs.setting for runs in theirs.runs}:
            return (
                f"the baseline was measured differently ({_unlike(ours, theirs)}). "
                "Match it, or make a new baseline."
            )
        unmatched = [new for new in ours.runs if not self.baseline.counterpart(new)]
        if any(new.exported for new in unmatched) or len(unmatched) == len(ours.runs):
            return f"the baseline has no {unmatched[0].variant} file. Make it anew."
        return ""


def record(workspace: Workspace, ours: Measurement, judgement: Judgement) -> None:
    """Keep the verdict for the exported files, and for any other that has a part in it."""
    concerned = [runs for runs in ours.runs if runs.exported]
    concerned += [each.runs for each in judgement.differences if each.verdict == judgement.verdict]
    files = {(runs.sha256, runs.setting.device or "") for runs in concerned if runs.sha256}
    records = [
        GateRecord(sha256, device, judgement.verdict, judgement.reason, ours.id, now())
        for sha256, device in files
    ]
    verdicts.record_gate(workspace, records)


def judge_example(tolerance: float) -> Judgement:
    """The gate on two made-up measurements that ship with the cookbook. Nothing is recorded."""
    samples = results.load(EXAMPLE)
    baseline = Baseline(newest(samples, "accepted"), EXAMPLE.parent)
    return Gate(baseline, tolerance).judge(newest(samples, "new"))


def rehearse(ours: Measurement, tolerance: float) -> Judgement | None:
    """The gate on a measurement's other recipes, with its exported files as the baseline.

    Nothing is recorded. With no other recipe, there is no verdict.
    """
    accepted = {runs.setting: runs for runs in ours.runs if runs.exported}
    differences = []
    for other in ours.runs:
        if other.exported or other.setting not in accepted:
            continue
        old = accepted[other.setting]
        # The two ran in turn, so they are marked as a file and its baseline would be.
        new = replace(other, samples=other.samples.assign(baseline_sha256=old.sha256))
        beside = old.samples.assign(baseline_for=new.sha256)
        differences += compare_runs(new, old, beside, tolerance)
    return _sum_up(_excuse_quick_prompts(differences), tolerance) if differences else None


def _unlike(ours: Measurement, theirs: Measurement) -> str:
    def listed(measurement: Measurement, name: str) -> str:
        return ", ".join(sorted({str(getattr(runs.setting, name)) for runs in measurement.runs}))

    parts = [
        f"{name}: {listed(theirs, name)} there, {listed(ours, name)} here"
        for name in Setting._fields
        if listed(theirs, name) != listed(ours, name)
    ]
    return "; ".join(parts) or "one of them was cut short"


def _each_score_once(differences: list[Difference]) -> list[Difference]:
    """A file's samples have the same scores at each prompt length."""
    scores = {(d.runs.sha256, d.metric): d for d in differences if d.metric.is_score}
    return [each for each in differences if not each.metric.is_score] + list(scores.values())


def _excuse_quick_prompts(differences: list[Difference]) -> list[Difference]:
    """A rate that is too quick to time at one length need not be, if it was timed at another."""
    timed = {(each.runs.sha256, each.metric) for each in differences if each.why != TOO_QUICK}
    return [
        replace(each, verdict="not compared")
        if each.why == TOO_QUICK and (each.runs.sha256, each.metric) in timed
        else each
        for each in differences
    ]


def _sum_up(differences: list[Difference], tolerance: float) -> Judgement:
    margin = f"the baseline's by over {100 * tolerance:g}%"
    worse = [each for each in differences if each.verdict == "worse"]
    if worse:
        found = "; ".join(f"{each.metric.name} is worse ({_details(each)})" for each in worse)
        reason = f"Worse: against the baseline, {found}. If you meant that, make a new baseline."
        return Judgement("worse", reason, differences)
    doubtful = [each for each in differences if each.verdict == "cannot tell"]
    if doubtful:
        found = "; ".join(f"{each.metric.name} ({_details(each)}): {each.why}" for each in doubtful)
        reason = f"Cannot tell whether these are worse than {margin}. {found}. {_remedy(doubtful)}"
        return Judgement("cannot tell", reason, differences)
    return Judgement("passed", f"Passed: nothing compared is worse than {margin}.", differences)


def _details(difference: Difference) -> str:
    if pd.isna(difference.change_percent):
        return difference.label
    return f"{difference.label}, {difference.change_percent:+.0f}%"


def _remedy(doubtful: list[Difference]) -> str:
    if all(each.why == TOO_QUICK for each in doubtful):
        return "Measure both with larger prompt_lengths and generation_length."
    if any(each.metric.is_score for each in doubtful):
        return (
            "Run 06_quality and then 07_compare, with the baseline's chats as text_file, and its "
            "system_prompt and max_answers. Or make a new baseline."
        )
    if any(each.metric.field == "kl" for each in doubtful):
        return "Make a new baseline, or measure both on chats of yours, given as text_file."
    if any(each.method == "stored" for each in doubtful):
        return (
            "Measure again with the baseline's whole workspace as the baseline, so that both files "
            "run in turn, or make a new baseline with more repeats."
        )
    return "Measure again on an idle, cool device, or raise repeats or the tolerance."
