"""Pair a measurement's samples with a baseline's. Notebook 07 judges the pairs."""

from collections.abc import Iterator

import pandas as pd

from nbhelpers._core.errors import CookbookError
from nbhelpers.compare.sample import with_all_fields
from nbhelpers.compare.statistics import unthrottled

# The model, its recipe and the runner may differ: a change to those is what is being judged.
ALIKE = ["device", "chip", "backend", "cpu_threads", "prompt_length", "generation_length"]
VARIANT = ["recipe", "quantization", "fp16"]


def newest(samples: pd.DataFrame, measurement_id: str = "") -> pd.DataFrame:
    """The samples of the last measurement that 07_compare or a sweep took, or of the one named."""
    timed = with_all_fields(samples).query("concurrency.isna() and measurement_id.notna()")
    timed = timed[timed["measurement_id"] == measurement_id] if measurement_id else timed
    if timed.empty:
        raise CookbookError(
            f"Those results hold no measurement {measurement_id or 'of 07_compare'}. "
            "Run it with measure on."
        )
    last = timed.sort_values("time", kind="stable", na_position="first").iloc[-1]
    return timed[timed["measurement_id"] == last["measurement_id"]]


def pairs(ours: pd.DataFrame, theirs: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """For each file and prompt length: our samples, and those of the baseline's counterpart.

    The file that 02 exported meets the one exported then, whatever their recipes.
    """
    for whose, samples in (("This workspace's", ours), ("The baseline's", theirs)):
        if samples["error"].notna().any() or samples["check"].eq("failed").any():
            raise CookbookError(f"{whose} newest measurement failed, so it cannot be compared.")
    if ours["throttled"].eq(True).all() != theirs["throttled"].eq(True).all():
        raise CookbookError("Only one of the two was throttled throughout. Measure it again, cool.")
    if ours.dropna(axis=1).to_dict("records") == theirs.dropna(axis=1).to_dict("records"):
        raise CookbookError("The baseline is this very measurement. Take a new one to compare.")
    ours, theirs = _marked(ours), _marked(theirs)
    if set(ours["setting"]) != set(theirs["setting"]):
        raise CookbookError(
            f"The baseline was measured differently ({_differences(ours, theirs)}). "
            "Measure on its device with its settings, or make a new baseline."
        )
    for (setting, variant, exported), new in ours.groupby(["setting", "variant", "exported"]):
        alike = theirs[theirs["setting"] == setting]
        by_role = exported and alike["exported"].any()
        old = alike[alike["exported"] if by_role else alike["variant"] == variant]
        if len(old):
            yield unthrottled(new), unthrottled(old)
        elif exported:
            raise CookbookError(f"The baseline has no {variant} file. Make a new baseline.")


def _marked(samples: pd.DataFrame) -> pd.DataFrame:
    def joined(table: pd.DataFrame) -> pd.Series:
        return table.apply(lambda row: " ".join(map(str, row.dropna())), axis=1)

    variant = joined(samples.assign(fp16=samples["fp16"].map({True: "fp16"}))[VARIANT])
    # Samples from before there was a gate do not say which file was the exported one.
    exported = samples["exported"].eq(True) | (variant.nunique() == 1)
    return samples.assign(setting=joined(samples[ALIKE]), variant=variant, exported=exported)


def _differences(ours: pd.DataFrame, theirs: pd.DataFrame) -> str:
    def listed(values: pd.Series) -> str:
        return ", ".join(sorted({str(value).removesuffix(".0") for value in values}))

    found = [(name, listed(theirs[name]), listed(ours[name])) for name in ALIKE]
    return "; ".join(f"{name}: {old} there, {new} here" for name, old, new in found if old != new)
