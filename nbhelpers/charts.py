"""Chart layouts that several notebooks share."""

import textwrap
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib import pyplot
from matplotlib.patches import Patch


def top_bars(table: pd.DataFrame, count: int = 8) -> Any:
    """A panel for each phase of `profile.per_step(events, [name, "where"])`, longest bar first."""
    name, wheres = table.index.names[0], sorted(set(table.index.get_level_values("where")))
    colours = dict(zip(wheres, sns.color_palette("colorblind"), strict=False))
    figure, panels = pyplot.subplots(
        len(table.columns), figsize=(9, 3 * len(table.columns)), squeeze=False
    )
    for (panel,), phase in zip(panels, table.columns, strict=True):
        rows = table[phase].sort_values(ascending=False).reset_index()
        # The tail is one bar for each place, so that the bars still add up to the whole.
        minor = (rows.index >= count) & (rows["where"] != "remainder")
        rows.loc[minor, name] = "other: " + rows.loc[minor, "where"]
        rows = rows.groupby([name, "where"], sort=False, as_index=False)[phase].sum()
        labels = [textwrap.fill(label, 62) for label in rows[name]]
        bars = panel.barh(labels, rows[phase], color=[colours[where] for where in rows["where"]])
        panel.bar_label(bars, [f" {ms / rows[phase].sum():.0%}" for ms in rows[phase]], fontsize=8)
        panel.set_xlabel("prefill, ms" if phase == "prefill" else "decode, ms per token")
        panel.tick_params(axis="y", labelsize=8)
        panel.margins(x=0.08)
        panel.invert_yaxis()
    handles = [Patch(color=colour, label=where) for where, colour in colours.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    return figure


def line_with_intervals(x: Any, y: Any, low: Any, high: Any, **style: Any) -> None:
    """For `seaborn.FacetGrid.map`, with intervals that were worked out beforehand."""
    pyplot.errorbar(x, y, yerr=[y - low, high - y], marker="o", capsize=4, **style)
