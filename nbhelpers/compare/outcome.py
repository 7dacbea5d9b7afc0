"""What a run of notebook 07 comes to: its table, its choice of file, and whether it fails."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import pandas as pd

from nbhelpers._core import CookbookError, Json
from nbhelpers.compare import results, statistics
from nbhelpers.compare.choice import choose
from nbhelpers.compare.gate import WRONG_ANSWERS, Gate, Judgement, record
from nbhelpers.compare.measurement import Measurement, newest
from nbhelpers.compare.own_requests import RequestFigures
from nbhelpers.compare.sample import with_all_fields, worst_check
from nbhelpers.compare.tables import labels
from nbhelpers.compare.verdicts import Choice
from nbhelpers.export import Program
from nbhelpers.workspace import Workspace

WHERE = ["recipe", "backend", "target", "device"]


@dataclass(frozen=True, eq=False)
class Outcome:
    """One measurement, and all that follows from it."""

    measurement: Measurement
    model: str
    table: pd.DataFrame  # `summarize` on all of that model's samples, from any measurement
    choice: Choice
    judgement: Judgement | None = None  # these two only with a baseline
    baseline_id: str | None = None

    @property
    def problem(self) -> str | None:
        """Why the notebook must fail, or None."""
        if self.judgement and self.judgement.verdict != "passed":
            return self.judgement.reason
        return WRONG_ANSWERS if self.measurement.has_wrong_answers else None

    @property
    def requests(self) -> pd.DataFrame:
        """A row for each file that answered the user's own requests."""
        answered = self.measurement.samples.dropna(subset="requests_id")
        last = answered.drop_duplicates("program_sha256", keep="last")
        return last[[*WHERE, *RequestFigures._fields]].reset_index(drop=True)

    @property
    def curves(self) -> pd.DataFrame:
        """`table` for charts, with one row for each configuration and length, and its `label`.

        Where measurements disagree, this one stands for them, or else the latest.
        """
        is_ours = self.table["measurement"].eq(self.measurement.id)
        ours_last = pd.concat([self.table[~is_ours], self.table[is_ours]])
        rows = ours_last.drop_duplicates(statistics.CONFIGURATION, keep="last").sort_index()
        return rows.assign(label=labels(rows))

    def facts(self) -> Json:
        """What `summary.json` holds under `compare`."""
        checks = self.measurement.samples.groupby(WHERE, dropna=False, sort=False)["check"]
        measured = checks.agg(lambda each: worst_check(each.fillna("unchecked"))).reset_index()
        return {
            "measurement_id": self.measurement.id,
            "configurations": _records(self.table),
            "measured": _records(measured),
            "requests": _records(self.requests),
            "choice": asdict(self.choice),
            "baseline_id": self.baseline_id,
            "verdict": self.judgement.verdict if self.judgement else None,
            "differences": self.judgement.rows() if self.judgement else [],
            "problem": self.problem,
        }


def conclude(
    workspace: Workspace,
    measurement_id: str = "",
    programs: Sequence[Program] = (),
    gate: Gate | None = None,
    participant: str = "",
) -> Outcome:
    """Sum up a measurement, by default the newest, and keep its verdicts for 08 and 09.

    If `programs` are given, only their samples are judged.
    """
    samples = results.load(results.path_in(workspace))
    table = statistics.summarize(samples).query("concurrency.isna()")
    if gate and not measurement_id:
        samples = _only_of(participant, samples)
    files = [program.sha256 for program in programs]
    ours = newest(samples, measurement_id, files, or_merged=gate is None)
    if table.empty:
        raise CookbookError(
            "Every measurement failed. `nbhelpers results --csv FILE` has the causes."
        )
    model = table["model"].iloc[-1] if ours.has_errors else ours.samples["model"].iloc[-1]
    table = table[table["model"] == model]
    choice = choose(workspace, ours)
    if gate is None:
        return Outcome(ours, model, table, choice)
    judgement = gate.judge(ours)
    record(workspace, ours, judgement)
    return Outcome(ours, model, table, choice, judgement, gate.baseline.measurement.id)


def _records(table: pd.DataFrame) -> list[Json]:
    return json.loads(table.to_json(orient="records"))


def _only_of(participant: str, samples: pd.DataFrame) -> pd.DataFrame:
    """That participant's samples, if results of several people were joined by hand.

    Such samples have no mark of a merge, so only their names tell them apart.
    """
    samples = with_all_fields(samples)
    names = samples["participant"].fillna("")
    unmerged_names = set(names[samples["merged"].ne(True)])
    if len(unmerged_names) <= 1:
        return samples
    if not names.eq(participant).any():
        raise CookbookError(
            "These results are several people's. Give your name as participant, or give the "
            "measurement_id to judge."
        )
    return samples[names == participant]
