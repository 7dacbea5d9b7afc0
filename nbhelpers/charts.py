"""Chart layouts that several notebooks share."""

from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib import pyplot
from matplotlib.patches import Patch

from nbhelpers import profile

_PLACES = (profile.DELEGATED, profile.PORTABLE, profile.GPU, profile.COPIES, profile.HOST_SIDE)
COLOURS = dict(zip(_PLACES, sns.color_palette("colorblind"), strict=False))
COLOURS[profile.REMAINDER] = "darkgrey"


def top_bars(table: pd.DataFrame, count: int = 8) -> Any:
    """A panel for each phase of `profile.per_step(events, [name, "where"])`, longest bar first."""
    name, wheres = table.index.names[0], table.index.get_level_values("where")
    colours = {where: colour for where, colour in COLOURS.items() if where in wheres}
    figure, panels = pyplot.subplots(
        len(table.columns), figsize=(9, 3 * len(table.columns)), squeeze=False
    )
    for (panel,), phase in zip(panels, table.columns, strict=True):
        rows = table[phase].sort_values(ascending=False).reset_index()
        # The tail is one bar for each place, so that the bars still add up to the whole.
        minor = (rows.index >= count) & (rows["where"] != profile.REMAINDER)
        rows.loc[minor, name] = "other: " + rows.loc[minor, "where"]
        rows = rows.groupby([name, "where"], sort=False, as_index=False)[phase].sum()
        labels = [label if len(label) < 62 else f"{label[:60]}…" for label in rows[name]]
        bars = panel.barh(
            rows.index, rows[phase], tick_label=labels, color=[*rows["where"].map(colours)]
        )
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


def finished(grid: Any, x: str, y: str = "") -> Any:
    """A seaborn grid whose panels start at zero, with plain titles and its legend below."""
    for panel in grid.axes.flat:
        panel.set_ylim(0, panel.get_ylim()[1] * 1.05)
    handles, names = panel.get_legend_handles_labels()
    if grid.legend:
        grid.legend.remove()
    if names:
        grid.figure.legend(handles, names, loc="outside lower center", ncols=2, frameon=False)
    grid.figure.set_size_inches(9, 3.6 + 0.12 * len(names))
    return grid.set_titles("{col_name}").set_axis_labels(x, y)
