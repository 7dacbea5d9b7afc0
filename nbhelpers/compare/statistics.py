"""From raw samples to medians with intervals, and what can be concluded from them."""

from functools import cache

import numpy as np
import pandas as pd
from scipy import stats

# Samples that agree on all of these are repeats of one measurement.
CONFIGURATION = [
    *("participant", "model", "recipe", "backend", "device", "target", "runner"),
    *("quantization", "group_size", "context_length", "prefill_chunk", "program_sha256"),
    *("cpu_threads", "concurrency", "prompt_length", "generation_length"),
]
WORKLOAD = ["model", "concurrency", "prompt_length", "generation_length"]
RATES = {"prefill": "prefill_tokens_per_second", "decode": "decode_tokens_per_second"}
MEDIANS = {
    "first_token_s": "time_to_first_token_seconds",
    "peak_mib": "peak_rss_mib",
    "file_bytes": "program_bytes",
    "weight_bytes": "weight_bytes",
    "kl": "kl",
}
CONFIDENCE = 0.90
FEWEST_FOR_AN_INTERVAL = 5  # the range of 5 samples holds the true median 94% of the time


@cache
def _samples_outside(count: int) -> int:
    """How many samples at each end lie outside the median's interval. It assumes no shape."""
    tails = stats.binom.cdf(np.arange(count), count, 0.5)
    return int((tails <= (1 - CONFIDENCE) / 2).sum()) - 1


def median_interval(values: pd.Series) -> tuple[float, float]:
    ordered = np.sort(values.dropna().to_numpy(float))
    if len(ordered) < FEWEST_FOR_AN_INTERVAL:
        return np.nan, np.nan
    outside = _samples_outside(len(ordered))
    return ordered[outside], ordered[-1 - outside]


def summarize(samples: pd.DataFrame) -> pd.DataFrame:
    """One row for each configuration. Rates are tokens per second."""
    numbers = [*RATES.values(), *MEDIANS.values()]
    samples = samples.reindex(columns=[*CONFIGURATION, *numbers, "check", "throttled", "error"])
    samples = samples[samples["error"].isna()].astype(dict.fromkeys(numbers, float))
    samples["check"] = samples["check"].map({"passed": 0, "failed": 2}).fillna(1)
    samples["throttled"] = samples["throttled"].eq(True)
    groups = samples.groupby(CONFIGURATION, dropna=False, sort=False)
    table = groups.agg(
        samples=("check", "size"),
        **{name: (column, "median") for name, column in (RATES | MEDIANS).items()},
        throttled=("throttled", "sum"),
        check=("check", "max"),
    ).reset_index()
    for name, column in RATES.items():
        bounds = [median_interval(values) for _, values in groups[column]]
        table[[f"{name}_low", f"{name}_high"]] = np.reshape(bounds, (-1, 2))
    table["check"] = table["check"].map({0: "passed", 1: "unchecked", 2: "failed"})
    table["weights_gb_per_s"] = table["weight_bytes"] * table["decode"] / 1e9
    table["unbeaten"], table["decode_vs_best"] = False, ""
    for _, rivals in table.groupby(WORKLOAD, dropna=False):
        right = rivals[rivals["check"] != "failed"]
        table.loc[right.index, "unbeaten"] = _unbeaten(right)
        table.loc[right.index, "decode_vs_best"] = _against_best(right)
    return table


def _unbeaten(rivals: pd.DataFrame) -> np.ndarray:
    """Beaten is: another is clearly better on some count, and is worse on none."""

    def exceeds(these: str, those: str, margin: float = 1.0) -> np.ndarray:
        return rivals[these].to_numpy()[:, None] > rivals[those].to_numpy()[None, :] * margin

    better = np.zeros((len(rivals), len(rivals)), bool)  # better[i, j]: i beats j on some count
    for rate in RATES:
        better |= exceeds(f"{rate}_low", f"{rate}_high")
    for cost in ("peak_mib", "file_bytes", "kl"):
        better |= exceeds(cost, cost, margin=1.05).T
    beats = better & ~better.T
    # Without intervals or a quality figure, nothing shows that the other is no worse.
    known = rivals[["decode_low", "prefill_low"]].notna().all(axis=1).to_numpy()
    has_kl = rivals["kl"].notna().to_numpy()
    same_recipe = rivals["recipe"].to_numpy()[:, None] == rivals["recipe"].to_numpy()[None, :]
    beats &= np.outer(known, known) & (np.outer(has_kl, has_kl) | same_recipe)
    return ~beats.any(axis=0)


def _against_best(rivals: pd.DataFrame) -> list[str]:
    if rivals["decode"].isna().all():
        return [""] * len(rivals)
    best = rivals.loc[rivals["decode"].idxmax()]

    def verdict(row: pd.Series) -> str:
        if row.name == best.name:
            return "fastest"
        if np.isnan(row["decode_high"] + best["decode_low"]):
            return "too few samples to tell"
        if row["decode_high"] >= best["decode_low"]:
            return "within the noise"
        return f"{1 - row['decode'] / best['decode']:.0%} slower"

    return [verdict(row) for _, row in rivals.iterrows()]


def by_phase(table: pd.DataFrame) -> pd.DataFrame:
    """`summarize`'s table with a row for each phase: its `rate`, `low` and `high`."""
    names = {
        phase: {phase: "rate", f"{phase}_low": "low", f"{phase}_high": "high"} for phase in RATES
    }
    rows = [table.rename(columns=names[phase]).assign(phase=phase) for phase in RATES]
    return pd.concat(rows, ignore_index=True).sort_values("prompt_length", kind="stable")


def labels(table: pd.DataFrame, shown: tuple[str, ...] = ()) -> pd.Series:
    """A name for each row: recipe, back end, target, and what else differs and is not `shown`."""
    always = ["recipe", "backend", "target"]
    label = table[always].fillna("").astype(str).agg(" · ".join, axis=1).str.strip(" ·")
    for name in (name for name in CONFIGURATION if name not in (*always, *shown, "prompt_length")):
        values = table[name].map(lambda value: "" if pd.isna(value) else _short(value))
        rivals = [label, *(table[name] for name in shown)]
        ambiguous = values.groupby(rivals, dropna=False).transform("nunique") > 1
        prefix = f" · {name} " if pd.api.types.is_numeric_dtype(table[name]) else " · "
        label = label.where(~ambiguous | (values == ""), label + prefix + values.astype(str))
    return label


def _short(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value).rpartition("/")[2][:28]


def leaderboard(table: pd.DataFrame) -> pd.DataFrame:
    """`summarize`'s table for reading: right answers first, then the fastest, by workload."""

    def with_interval(rate: str) -> list[str]:
        rows = table[[rate, f"{rate}_low", f"{rate}_high"]].to_numpy()
        return [
            ""
            if np.isnan(mid)
            else f"{mid:.1f}" + ("" if np.isnan(low) else f" ({low:.1f}–{high:.1f})")
            for mid, low, high in rows
        ]

    table = table.assign(wrong=table["check"] == "failed", slowness=-table["decode"])
    table = table.sort_values(["wrong", *WORKLOAD, "slowness"])
    board = pd.DataFrame(
        {
            "participant": table["participant"].replace("", None),
            "model": table["model"].map(_short),
            "device": table["device"],
            "configuration": labels(table, ("participant", "device", *WORKLOAD)),
            "prompt": table["prompt_length"].astype("Int64"),
            "new": table["generation_length"].astype("Int64"),
            "clients": table["concurrency"].astype("Int64"),
            "samples": table["samples"],
            "check": table["check"],
            "prefill tok/s": with_interval("prefill"),
            "decode tok/s": with_interval("decode"),
            "decode vs best": table["decode_vs_best"],
            "first token s": table["first_token_s"].round(3),
            "peak MiB": table["peak_mib"].round(),
            "file MB": (table["file_bytes"] / 1e6).round(1),
            "KL": table["kl"].round(3),
            "throttled": table["throttled"],
            "unbeaten": table["unbeaten"].map({True: "yes", False: "no"}),
        }
    )
    return board.dropna(axis=1, how="all").reset_index(drop=True)
