"""The divergence of several candidates against their size on disk."""

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from uqcli.report.data import CANDIDATE_PREFIX, ReportData
from uqcli.report.formatting import format_model_names
from uqcli.report.plots.style import COLORS, GRAY

_INTERVAL_STANDARD_ERRORS = 1.96
_MARKERS = "osD^vP*"


def create_candidate_figure(data: ReportData) -> Figure:
    """Return the mean and the 99th percentile of each candidate. Saved outputs have no size."""
    _, *names = format_model_names(data.input)
    reference_size = data.metrics.get(f"{CANDIDATE_PREFIX}0.size_bytes.reference")
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    panels = {"mean": "Mean, with its 95% interval", "p99": "99th percentile"}
    for axes, (statistic, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        values, handles = [], []
        for index, name in enumerate(names):
            prefix = f"{CANDIDATE_PREFIX}{index}."
            error = _INTERVAL_STANDARD_ERRORS * data.metrics[f"{prefix}divergence.standard_error"]
            values.append(data.metrics[f"{prefix}divergence.{statistic}"])
            handle = axes.errorbar(
                data.metrics[f"{prefix}size_bytes.candidate"] / 1e6 if reference_size else index,
                values[-1],
                error if statistic == "mean" else None,
                marker=_MARKERS[index % len(_MARKERS)],
                color=COLORS[index % len(COLORS)],
                linestyle="",
                capsize=3,
            )
            handles.append((handle, f"{index}: {name}"))
        if reference_size:
            line = axes.axvline(reference_size / 1e6, color=GRAY, linestyle="--", linewidth=1)
            handles.append((line, "size of the reference"))
            axes.set(xlabel="size on disk (MB)")
        else:
            axes.set(xlabel="candidate", xticks=range(len(names)))
        if 0 < 10 * min(values) < max(values):
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator())
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(NullFormatter())
        else:
            axes.set_ylim(bottom=0)
        axes.set(title=title, ylabel="divergence (nats)")
        axes.margins(x=0.1)
    figure.legend(*zip(*handles, strict=True), loc="outside right upper")
    return figure
