"""Histograms of scores."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from uqcli.config.types import Columns
from uqcli.report.plots.style import BLUE, GRAY, VERMILION
from uqcli.scores.registry import COMPLEMENTS

_BIN_COUNT, _MAX_DECADE_COUNT, _MAX_PANELS_PER_ROW = 40, 12, 4
_SCORES_IN_NATS = (
    "bi",
    "divergence",
    "radius",
    "entropy",
    "expected_entropy",
    "mutual_information",
)
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def create_panels(count: int) -> tuple[Figure, list[Axes]]:
    """Return a figure of `count` equal panels, in rows that are about equally full."""
    row_count = math.ceil(count / _MAX_PANELS_PER_ROW)
    column_count = math.ceil(count / row_count)
    size = (5.5, 3.4) if count == 1 else (3.5 * column_count, 3.0 * row_count)
    figure = Figure(figsize=size, layout="constrained")
    return figure, [figure.add_subplot(row_count, column_count, n + 1) for n in range(count)]


def create_score_figure(
    score_names: Sequence[str], columns: Columns, thresholds: Mapping[str, float]
) -> Figure:
    """Return a histogram per score, with its threshold if it has one."""
    figure, panels = create_panels(len(score_names))
    for name, axes in zip(score_names, panels, strict=True):
        draw_histogram(axes, name, {"": columns}, thresholds.get(name))
    return figure


def draw_histogram(
    axes: Axes, score_name: str, groups: Mapping[str, Columns], threshold: float | None = None
) -> None:
    """Draw each group's fraction of rows per bin, on a logarithmic axis if the score is skewed."""
    column, label = score_name, score_name + " (nats)" * (score_name in _SCORES_IN_NATS)
    if all(COMPLEMENTS.get(score_name) in columns for columns in groups.values()):
        column, label = COMPLEMENTS[score_name], f"1 \N{MINUS SIGN} {score_name}"
        threshold = None if threshold is None else 1 - threshold
    finite = {name: group[column][np.isfinite(group[column])] for name, group in groups.items()}
    pooled = np.concatenate([*finite.values(), []])
    low, high = (pooled.min(), pooled.max()) if len(pooled) else (0, 1)
    median = min((np.median(values) for values in finite.values() if len(values)), default=0)
    if is_logarithmic := low >= 0 and 0 < median < high / 20:
        low = max(pooled[pooled > 0].min(), min(high * 10.0**-_MAX_DECADE_COUNT, median / 100))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.xaxis.set_major_formatter(lambda x, _: f"10{f'{x:g}'.translate(_SUPERSCRIPTS)}")

    def scale_values(values: Any) -> Any:
        return np.log10(np.maximum(values, low)) if is_logarithmic else values

    limits = scale_values(np.array([low, high], float))
    if limits[1] - limits[0] <= 1e-6 * abs(limits[1]):
        limits += np.array([-0.5, 0.5]) * max(1, abs(limits[1]) / 10)
    edges = np.linspace(limits[0], limits[1], _BIN_COUNT + 1)
    for (name, values), color in zip(finite.items(), (BLUE, VERMILION), strict=False):
        row_count = len(groups[name][column])
        counts, _ = np.histogram(scale_values(values.astype(float)).clip(*limits), edges)
        axes.stairs(
            counts / row_count, edges, fill=True, color=color, alpha=0.65, label=name or None
        )
        if row_count > len(values):
            label += f"; {row_count - len(values):,} infinite"
    if threshold is not None and math.isfinite(threshold):
        axes.axvline(scale_values(threshold), color=GRAY, ls="--", lw=1, label="threshold")
    axes.set(xlabel=label, ylabel="fraction of rows")
    axes.yaxis.set_major_formatter(lambda y, _: f"{100 * y:g}%")
    if axes.get_legend_handles_labels()[0]:
        axes.legend()
