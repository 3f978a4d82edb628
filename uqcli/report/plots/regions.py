"""One row's confidence region: on the simplex for three classes, and otherwise as intervals."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from uqcli.report.plots.style import BLUE, GRAY, VERMILION, shorten_label

_VERTICES = np.array([[0, 0], [1, 0], [0.5, math.sqrt(3) / 2]])
_RAY_COUNT, _BISECTION_STEP_COUNT = 720, 40


class RegionPlot(NamedTuple):
    """A region, over the displayed classes."""

    class_names: Sequence[str]
    radius: float
    probabilities: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    members: np.ndarray
    other_model: np.ndarray | None = None


def create_region_figure(region: RegionPlot, title: str, *, on_simplex: bool) -> Figure:
    """Return the region, with the ensemble's prediction, its members, and any other model."""
    height = 4.4 if on_simplex else 1.5 + 0.32 * len(region.class_names)
    figure = Figure(figsize=(5.5, height), layout="constrained")
    axes = figure.add_subplot(title=title)
    (_draw_simplex if on_simplex else _draw_intervals)(axes, region)
    figure.legend(loc="outside lower center", ncols=4)
    return figure


def _draw_simplex(axes: Axes, region: RegionPlot) -> None:
    axes.fill(*_VERTICES.T, facecolor="none", edgecolor=GRAY, linewidth=1)
    for midpoint in (_VERTICES + np.roll(_VERTICES, 1, axis=0)) / 2:
        axes.plot(*np.transpose([_VERTICES.mean(axis=0), midpoint]), color=GRAY, lw=0.6, ls=":")
    boundary = _trace_boundary(region.probabilities.astype(float), region.radius) @ _VERTICES
    axes.fill(*boundary.T, color=BLUE, alpha=0.25, linewidth=0, label="region")
    _draw_points(axes, region, lambda probabilities: (probabilities @ _VERTICES).T)
    for name, (x, y), offset in zip(
        region.class_names, _VERTICES, (-0.05, -0.05, 0.04), strict=True
    ):
        axes.text(x, y + offset, shorten_label(name), ha="center", va="center")
    axes.set(aspect="equal", xlim=(-0.12, 1.12), ylim=(-0.09, 0.95))
    axes.set_axis_off()


def _trace_boundary(center: np.ndarray, radius: float) -> np.ndarray:
    """Bisect rays from `center` to the simplex's edges. Each exits the convex region once."""
    weights, vertices = np.linspace(0, 1, _RAY_COUNT // 3, endpoint=False)[:, None], np.eye(3)
    ends = np.concatenate(
        [(1 - weights) * vertices[k - 1] + weights * vertices[k] for k in range(3)]
    )
    fractions, support = np.zeros((len(ends), 1)), center > 0
    for step in range(1, _BISECTION_STEP_COUNT):
        points = center + (fractions + 0.5**step) * (ends - center)
        divergences = np.log(center[support] / points[:, support]) @ center[support]
        fractions[divergences <= radius] += 0.5**step
    return np.asarray(center + fractions * (ends - center))


def _draw_intervals(axes: Axes, region: RegionPlot) -> None:
    positions, widths = np.arange(len(region.class_names)), region.upper - region.lower
    axes.barh(positions, widths, 0.6, region.lower, color=BLUE, alpha=0.25, label="region")
    _draw_points(axes, region, lambda p: (p.ravel(), np.tile(positions, len(p))))
    axes.set_yticks(positions, list(map(shorten_label, region.class_names)))
    axes.set(xlim=(0, 1), xlabel="probability", ylabel="class")
    axes.invert_yaxis()


def _draw_points(
    axes: Axes, region: RegionPlot, project_points: Callable[[np.ndarray], Any]
) -> None:
    for label, probabilities, marker, color, size in (
        ("members", region.members, ".", GRAY, 5),
        ("ensemble", region.probabilities[None], "o", BLUE, 5),
        ("other model", region.other_model, "x", VERMILION, 6),
    ):
        if probabilities is not None:
            points = project_points(probabilities)
            axes.plot(*points, marker, color=color, markersize=size, label=label, clip_on=False)
