"""From raw samples to medians with intervals, and what can be concluded from them."""

import numpy as np
import pandas as pd
from scipy import special

from nbhelpers._core import CookbookError
from nbhelpers.compare.sample import with_all_fields

# Samples that agree on all of these did the same work.
CONFIGURATION = [
    *("participant", "model", "recipe", "backend", "device", "target", "runner"),
    *("quantization", "fp16", "group_size", "context_length", "prefill_chunk", "program_sha256"),
    *("cpu_threads", "concurrency", "prompt_length", "generation_length"),
]
WORKLOAD = ["model", "concurrency", "prompt_length", "generation_length"]
ROUNDING = ["recipe", "quantization", "fp16", "group_size"]
RATES = {"prefill": "prefill_tokens_per_second", "decode": "decode_tokens_per_second"}
MEDIANS = {
    "first_token_s": "time_to_first_token_seconds",
    "peak_mib": "peak_rss_mib",
    "file_bytes": "program_bytes",
    "weight_bytes": "weight_bytes",
    "kl": "kl",
}
CONFIDENCE = 0.90
DRIFT = 0.10  # how far one device's medians move from day to day


def noise(values: pd.Series) -> tuple[float, float]:
    """The median's interval or, where there are too few samples for one, their whole range."""
    known = np.sort(values.dropna().to_numpy(float))
    # How many samples fall below the true median is binomial, whatever their distribution.
    chances = special.bdtr(np.arange(len(known)), len(known), 0.5)
    rank = max(1, np.sum(chances <= (1 - CONFIDENCE) / 2))
    return (known[rank - 1], known[-rank]) if len(known) else (np.nan, np.nan)


def median_interval(values: pd.Series) -> tuple[float, float]:
    """Two of the samples. It assumes no shape, and is NaN for fewer than 5."""
    return noise(values) if values.count() >= 5 else (np.nan, np.nan)


def unthrottled(samples: pd.DataFrame) -> pd.DataFrame:
    """A throttled sample times the heat, so it counts only where there is no other."""
    hot = samples["throttled"].eq(True)
    return samples if hot.all() else samples[~hot]


def _pools(samples: pd.DataFrame) -> list[pd.DataFrame]:
    """One configuration's samples, with measurements together only where they agree."""
    founders: list[np.ndarray] = []  # for each pool, the figures of its first measurement
    pools: list[list[int]] = []
    columns = samples[[*RATES.values(), "peak_rss_mib"]].assign(failed=samples["check"] == "failed")
    for _, taken in columns.groupby(samples["measurement_id"], dropna=False, sort=False):
        failed = taken.pop("failed").any()
        figures = [(*noise(values), values.median()) for _, values in taken.items()]
        ours = np.array([*figures, [failed] * 3], float).T
        alike = (n for n, theirs in enumerate(founders) if not _apart(ours, theirs))
        if (number := next(alike, len(pools))) == len(pools):
            founders.append(ours)
            pools.append([])
        pools[number] += list(taken.index)
    return [samples.loc[pool] for pool in pools]


def _apart(one: np.ndarray, other: np.ndarray) -> bool:
    """Each has three rows: the lows, highs and medians of its figures."""
    orders = ((one, other), (other, one))
    return any(((a[0] > b[1]) & (a[2] > b[2] * (1 + DRIFT))).any() for a, b in orders)


def _row(pool: pd.DataFrame, apart: bool) -> dict[str, object]:
    counted, checks = unthrottled(pool), set(pool["check"].fillna("unchecked"))
    row = {
        **pool[CONFIGURATION].iloc[0],
        "measurement": pool["measurement_id"].iloc[-1] if apart else None,
        "samples": len(pool),
        **counted[[*(RATES | MEDIANS).values()]].set_axis([*RATES, *MEDIANS], axis=1).median(),
        "throttled": pool["throttled"].eq(True).sum(),
        "check": next(check for check in ("failed", "unchecked", "passed") if check in checks),
    }
    for name, column in RATES.items():
        row[f"{name}_low"], row[f"{name}_high"] = median_interval(counted[column])
    return row


def summarize(samples: pd.DataFrame) -> pd.DataFrame:
    """A row for each configuration, or more if its measurements disagree. Rates are tokens/s."""
    samples = with_all_fields(samples).query("error.isna()")
    if samples.empty:
        raise CookbookError("Every stored sample is a failure. `--csv FILE` writes their causes.")
    used = [*CONFIGURATION, *(RATES | MEDIANS).values(), "measurement_id", "check", "throttled"]
    samples = samples[used].assign(fp16=samples["fp16"].eq(True)).reset_index(drop=True)
    groups = [_pools(each) for _, each in samples.groupby(CONFIGURATION, dropna=False, sort=False)]
    table = pd.DataFrame([_row(pool, len(pools) > 1) for pools in groups for pool in pools])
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
    recipe = rivals.groupby(ROUNDING, dropna=False).ngroup().to_numpy()
    same_recipe = recipe[:, None] == recipe[None, :]
    beats &= np.outer(known, known) & (np.outer(has_kl, has_kl) | same_recipe)
    return ~beats.any(axis=0)


def _against_best(rivals: pd.DataFrame) -> pd.Series:
    best = rivals.nlargest(1, "decode").dropna(subset="decode")
    best_low, share = best["decode_low"].max(), 1 - rivals["decode"] / best["decode"].max()
    verdicts = share.map("{:.0%} slower".format).astype(object)
    verdicts[rivals["decode_high"] >= best_low] = "within the noise"
    verdicts[(rivals["decode_high"] + best_low).isna()] = "too few samples to tell"
    verdicts[best.index] = "fastest"
    return verdicts.where(share.notna(), "")
