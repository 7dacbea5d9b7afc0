"""`statistics.summarize`'s table, shaped for charts and for reading."""

import pandas as pd

from nbhelpers.compare.statistics import CONFIGURATION, RATES, WORKLOAD


def by_phase(table: pd.DataFrame) -> pd.DataFrame:
    """The table with a row for each phase: its `rate`, `low` and `high`."""
    names = {p: {p: "rate", f"{p}_low": "low", f"{p}_high": "high"} for p in RATES}
    rows = [table.rename(columns=names[phase]).assign(phase=phase) for phase in RATES]
    return pd.concat(rows, ignore_index=True).sort_values("prompt_length", kind="stable")


def labels(table: pd.DataFrame, shown: tuple[str, ...] = ()) -> pd.Series:
    """A name for each row: recipe, back end, target, and what else differs and is not `shown`."""
    always = ["recipe", "backend", "target"]
    label = table[always].fillna("").astype(str).agg(" · ".join, axis=1).str.strip(" ·")
    label += table["fp16"].map({True: " · fp16", False: ""})
    for name in [*CONFIGURATION, "measurement"]:
        if name in (*always, *shown, "prompt_length", "fp16"):
            continue
        values = table[name].map(lambda value: "" if pd.isna(value) else _short(value))
        rivals = [label, *(table[name] for name in shown)]
        ambiguous = values.groupby(rivals, dropna=False).transform("nunique") > 1
        if name == "quantization":  # or a reader would credit its effect to the recipe
            ambiguous |= table[name].nunique() > 1
        prefix = f" · {name} " if pd.api.types.is_numeric_dtype(table[name]) else " · "
        label = label.where(~ambiguous | (values == ""), label + prefix + values.astype(str))
    return label


def _short(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value).rpartition("/")[2][:28]


def leaderboard(table: pd.DataFrame) -> pd.DataFrame:
    """Right answers first, then the fastest, by workload."""

    def with_interval(rate: str) -> list[str]:
        rows = table[[rate, f"{rate}_low", f"{rate}_high"]].to_numpy()
        texts = ("{:.1f} ({:.1f}–{:.1f})".format(*row) for row in rows)
        return [text.removesuffix(" (nan–nan)").removeprefix("nan") for text in texts]

    table = table.assign(wrong=table["check"] == "failed", slowness=-table["decode"])
    table = table.sort_values(["wrong", *WORKLOAD, "slowness"])
    columns = {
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
    return pd.DataFrame(columns).dropna(axis=1, how="all").reset_index(drop=True)
