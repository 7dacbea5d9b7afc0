"""Chart layouts that several notebooks share."""

from typing import Any

from matplotlib import pyplot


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
