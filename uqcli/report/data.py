"""What a report holds, and its JSON form, which is also the form of a baseline."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from uqcli.io.json_files import format_json
from uqcli.metrics.distribution import STATISTICS, Bin
from uqcli.report.gates import GateResult

SCHEMA_VERSION = 1
CANDIDATE_PREFIX = "candidates."
"""With several candidates, it and an index precede the name of each metric."""


class Rate(NamedTuple):
    """A metric that is the mean of a per-row column."""

    name: str
    column: str
    sentence: str = ""
    """Describes the metric, with {} for its value as a percentage."""


class ReportSpec(NamedTuple):
    """What a command measures, which is known before any row is scored."""

    command: str
    title: str
    top_title: str = "Most uncertain rows"
    scores: Sequence[str] = ()
    """The first has the histogram, and ranks the top rows."""
    rates: Sequence[Rate] = ()
    extra_metrics: Sequence[str] = ()
    has_statistics: bool = True
    """Whether the summary statistics of the scores are metrics."""
    undefined: Mapping[str, str] = frozendict()
    """Metrics that have no value on this input, with the reason."""

    @property
    def metric_names(self) -> list[str]:
        """The dotted names that gates can use."""
        scores = self.scores if self.has_statistics else ()
        statistics = (f"{score}.{name}" for score in scores for name in STATISTICS)
        rate_names = (rate.name for rate in self.rates)
        return [*self.extra_metrics, *statistics, *rate_names, *self.undefined]


class ReportData(NamedTuple):
    """Everything that a renderer shows."""

    spec: ReportSpec
    input: Mapping[str, Any]
    """The result of `serialize_input`."""
    metrics: Mapping[str, Any]
    """By dotted name."""
    top_rows: Sequence[Mapping[str, Any]] = ()
    notes: Sequence[str] = ()
    """Sentences. User text appears only in the form "Heading: text"."""
    histogram: Sequence[Bin] = ()
    extra_keys: Mapping[str, Any] = frozendict()
    """Of the JSON report."""
    undefined: Mapping[str, str] = frozendict()
    """Why a metric has no finite value."""
    tables: Mapping[str, Sequence[Mapping[str, Any]]] = frozendict()
    """Records by title, for the terminal and Markdown."""
    baseline: Mapping[str, float] = frozendict()
    gates: Sequence[GateResult] = ()


def render_json(data: ReportData) -> str:
    """Return the report as one strict JSON object."""
    bins = data.histogram
    return format_json(
        {
            "schema": SCHEMA_VERSION,
            "command": data.spec.command,
            "input": data.input,
            **data.extra_keys,
            "metrics": _nest_metrics(data.metrics),
            **({"undefined": data.undefined} if data.undefined else {}),
            **({"notes": data.notes} if data.notes else {}),
            "histogram": [{"low": low, "high": high, "rows": count} for low, high, count in bins],
            "top": data.top_rows,
            "gates": [
                {"rule": gate.rule, "value": gate.value, "failed": gate.failed}
                | ({"bound": gate.bound} if gate.is_relative else {})
                for gate in data.gates
            ],
        }
    )


def _nest_metrics(metrics: Mapping[str, float]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in metrics.items():
        *parents, leaf = name.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = value
    return tree
