"""The figures of `uq evaluate` and `uq calibrate`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from uqcli.config.types import Columns
from uqcli.report.data import ReportData
from uqcli.report.formatting import format_number, format_percentage
from uqcli.report.plots.scores import create_panels, draw_histogram
from uqcli.report.plots.style import BLUE, COLORS, GRAY
from uqcli.scores.registry import SCORES


class _Panel(NamedTuple):
    """A line per score, from the lists `x` and `y` of a curve."""

    title: str
    curve: str
    x: str
    y: str
    legend_metric: str | None = None


_Z_SCORE = 1.96
_PANELS = (
    _Panel("Selective prediction", "risk_coverage", "coverage", "risk", "aurc"),
    _Panel("Error detection", "error_roc", "fpr", "tpr", "error_auroc"),
    _Panel("Out-of-distribution detection", "ood_roc", "fpr", "tpr", "ood_auroc"),
)
# Without a reference, the quantile is the coverage, and these repeat the risk-coverage curve.
_REFERENCE_PANELS = (
    _Panel("Accuracy of the accepted rows", "rejection", "quantile", "accuracy"),
    _Panel("NLL of the accepted rows", "rejection", "quantile", "nll"),
    _Panel("Coverage", "rejection", "quantile", "kept"),
)
_AXIS_LABELS = {
    "risk": "risk (error rate)",
    "fpr": "false positive rate",
    "tpr": "true positive rate",
    "quantile": "quantile of the reference's scores",
    "nll": "NLL (nats)",
    "kept": "fraction of rows accepted",
}


def create_evaluation_figure(data: ReportData, columns: Columns, ood: Columns | None) -> Figure:
    """Return the first score's histogram, the reliability diagram, and each kind of curve."""
    curves, score_name = data.extra_keys["curves"], data.spec.scores[0]
    candidates = (*_PANELS, *(_REFERENCE_PANELS if "reference" in data.input else ()))
    line_panels = [panel for panel in candidates if panel.curve in curves]
    figure, (first, *panels) = create_panels(1 + ("reliability" in curves) + len(line_panels))
    groups = {"": columns} if ood is None else {"in-distribution": columns, "OOD": ood}
    draw_histogram(first, score_name, groups)
    first.set_title(f"Distribution of {score_name}")
    if "reliability" in curves:
        _draw_reliability(panels.pop(0), curves["reliability"], "Reliability", data.metrics["ece"])
    for axes, panel in zip(panels, line_panels, strict=True):
        _draw_curves(axes, panel, curves[panel.curve], data.metrics)
    return figure


def create_calibration_figure(data: ReportData, columns: Columns) -> Figure:
    """Return the rejecting score with its threshold, and the reliability before and after."""
    curves = data.extra_keys.get("curves", {})
    score_name = data.spec.scores[0]
    metrics = data.metrics
    figure, (first, *panels) = create_panels(1 + len(curves))
    draw_histogram(
        first, score_name, {"": columns}, threshold := metrics[f"thresholds.{score_name}"]
    )
    first.set_title(f"Threshold: {score_name} {format_number(threshold)}")
    if panels:
        title = f"At temperature {metrics['temperature']:.3g}"
        _draw_reliability(
            panels[0], curves["reliability_before"], "Uncalibrated", metrics["ece_before"]
        )
        _draw_reliability(panels[1], curves["reliability"], title, metrics["ece"])
    return figure


def _draw_reliability(
    axes: Axes, bins: Mapping[str, Sequence[float]], title: str, ece: float
) -> None:
    counts = np.array(bins["rows"])
    confidence, accuracy = (np.array(bins[name])[counts > 0] for name in ("confidence", "accuracy"))
    edges = [*bins["low"], bins["high"][-1]]
    axes.stairs(counts / counts.sum(), edges, fill=True, color="#dddddd", label="fraction of rows")
    axes.plot([0, 1], [0, 1], color=GRAY, linewidth=0.8, linestyle=":", label="calibrated")
    # Wilson's interval shows which bins have too few rows to be reliable.
    weight = _Z_SCORE**2 / counts[counts > 0]
    half_width = np.sqrt(weight * accuracy * (1 - accuracy) + weight**2 / 4)
    low, high = ((accuracy + weight / 2 + sign * half_width) / (1 + weight) for sign in (-1, 1))
    axes.vlines(confidence, low, high, color=BLUE, alpha=0.35, label="95% interval")
    axes.plot(confidence, accuracy, "o", color=BLUE, markersize=4, label="accuracy", clip_on=False)
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="confidence", ylabel="accuracy")
    axes.set_title(f"{title}: ECE {format_percentage(ece)}")
    axes.legend(loc="upper left")


def _draw_curves(
    axes: Axes, panel: _Panel, curves: Mapping[str, Any], metrics: Mapping[str, float]
) -> None:
    title, _, x, y, metric = panel
    for index, (name, curve) in enumerate(curves.items()):
        label = f"{name} {metrics[f'scores.{name}.{metric}']:#.3g}" if metric else name
        color, width = COLORS[list(SCORES).index(name)], 1.1 if index else 1.8
        axes.plot(curve[x], curve[y], color=color, lw=width, label=label, zorder=3 - index / 100)
    axes.set(xlim=(0, 1), xlabel=_AXIS_LABELS.get(x, x), ylabel=_AXIS_LABELS.get(y, y), title=title)
    if any(np.isinf(curve[y]).any() for curve in curves.values()):
        text = "infinite where no line is drawn"
        axes.text(0.5, 0.9, text, ha="center", color=GRAY, transform=axes.transAxes)
    if metric:
        location: Any = "lower right" if x == "fpr" else "best"
        name = metric.rpartition("_")[2].upper()
        axes.legend(title=name, loc=location, fontsize=7, title_fontsize=7, labelspacing=0.25)
