"""The figure of `uq edl-predict`: example rows, above the histogram of the vacuity."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from uqcli.config.types import Columns
from uqcli.errors import format_count
from uqcli.report.formatting import format_number, format_percentage
from uqcli.report.plots.style import BLUE, VERMILION, shorten_label

_EXAMPLE_COUNT, _EXAMPLES_PER_ROW, _MAX_BAR_COUNT = 6, 3, 4


def select_example_rows(scores: np.ndarray) -> np.ndarray:
    """Return a few rows that are evenly spread over the range of `scores`, in ascending order."""
    indices: list[int] = []
    for target in np.linspace(scores.min(), scores.max(), min(_EXAMPLE_COUNT, len(scores))):
        distances = abs(scores - scores.dtype.type(target))
        distances[indices] = math.inf
        indices.append(int(distances.argmin()))
    return np.array(sorted(indices, key=scores.item))


def create_evidential_figure(
    examples: Columns, vacuity: np.ndarray, class_names: Sequence[str], images: np.ndarray | None
) -> Figure:
    """Return each example's image beside its beliefs and vacuity, above the histogram."""

    def get_label(index: int) -> str:
        return shorten_label(class_names[index]) if class_names else str(index)

    row_count = math.ceil(len(examples["row"]) / _EXAMPLES_PER_ROW)
    figure = Figure(figsize=(11, 1.75 * row_count + 2.6), layout="constrained")
    grid = figure.add_gridspec(row_count + 1, 1, height_ratios=[*[1.75] * row_count, 2.6])
    cells = figure.add_subfigure(grid[:-1]).subfigures(row_count, _EXAMPLES_PER_ROW, squeeze=False)
    for index, (row, cell) in enumerate(zip(examples["row"], cells.flat, strict=False)):
        prediction, confidence = examples["prediction"][index], examples["confidence"][index]
        title = f"Row {row}: predicts {get_label(prediction)}, {format_percentage(confidence)}"
        cell.suptitle(title, size=10)
        if images is None:
            bar_axes = cell.subplots()
        else:
            image_axes, bar_axes = cell.subplots(1, 2, width_ratios=[1, 1.5])
            _draw_image(image_axes, images[row])
        beliefs = examples["beliefs"][index]
        top_classes = np.argsort(-beliefs, kind="stable")[:_MAX_BAR_COUNT]
        bars = [(get_label(class_index), beliefs[class_index]) for class_index in top_classes]
        if len(beliefs) > _MAX_BAR_COUNT:
            bars.append(("others", np.delete(beliefs, top_classes).sum()))
        _draw_opinion(bar_axes, bars, examples["vacuity"][index])
    _draw_histogram(figure.add_subfigure(grid[-1]).subplots(), vacuity)
    return figure


def _draw_image(axes: Axes, channels_first: np.ndarray) -> None:
    pixels = np.moveaxis(channels_first, 0, -1).astype(np.float64)
    low, high = (0, 255) if channels_first.dtype == np.uint8 else (pixels.min(), pixels.max())
    pixels = (pixels - low) / (high - low or 1)
    pixels = pixels[..., :3] if len(channels_first) in (3, 4) else pixels.mean(axis=-1)
    axes.imshow(pixels, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    axes.set_axis_off()


def _draw_opinion(axes: Axes, beliefs: Sequence[tuple[str, float]], vacuity: float) -> None:
    names, values = zip(*beliefs, ("vacuity", vacuity), strict=True)
    bars = axes.barh(range(len(values)), values, color=[*[BLUE] * len(beliefs), VERMILION])
    axes.bar_label(bars, fmt="%.2f", padding=2, size=8)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlim=(0, 1.25), xticks=[], xlabel="belief")
    axes.spines["bottom"].set_visible(False)
    axes.tick_params(length=0)
    axes.invert_yaxis()


def _draw_histogram(axes: Axes, vacuity: np.ndarray) -> None:
    counts, edges = np.histogram(vacuity, bins=50, range=(0, 1))
    axes.stairs(counts, edges, fill=True, color=VERMILION)
    mean = format_number(float(vacuity.mean(dtype=np.float64)))
    axes.set(xlim=(0, 1), xlabel="vacuity", ylabel="rows, log scale", yscale="log")
    axes.set_ylim(0.6, max(10, 1.5 * counts.max()))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_minor_formatter("")
    axes.set_title(f"Vacuity of {format_count(len(vacuity), 'row')}: mean {mean}", size=10)
