"""From raw samples to medians with intervals, and what can be concluded from them."""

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


def median_interval(values: pd.Series) -> tuple[float, float]:
    """Two of the samples. It assumes no shape, and is NaN for fewer than 5."""
    known = values.dropna().to_numpy(float)
    if not len(known):
        return np.nan, np.nan
    return stats.quantile_test(known).confidence_interval(CONFIDENCE)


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
