"""The metrics of an earlier run, and which of them are comparable with this run's."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from uqcli.errors import InputError
from uqcli.io.json_files import open_json_document
from uqcli.report.data import CANDIDATE_PREFIX, SCHEMA_VERSION
from uqcli.report.gates import Gate

# Metrics that judge predictions against labels, or only rank rows, mean the same for any model.
_RANK_METRICS = r"(intervals\.)?(accuracy|scores\.|flip_rate|coverage|stable_rate|contained_rate)"
_LABEL_METRICS = rf"{_RANK_METRICS}|(intervals\.)?(nll|brier|ece|set_size|.*rejected_rate)"
_SCALE_KEYS = {
    **dict.fromkeys(("classes", "multilabel", "reduce"), r"(intervals\.)?accuracy"),
    **dict.fromkeys(("members", "sampling"), rf"{_LABEL_METRICS}|divergence"),
    **dict.fromkeys(("combine", "predictor"), rf"{_LABEL_METRICS}|divergence|bi\."),
    "floor": _RANK_METRICS,
    **dict.fromkeys(
        ("alpha", "correction"), r"(?!radius|stable_rate|contained_rate|set_size|coverage)"
    ),
    "keep": r"(?!thresholds|.*rejected_rate)",
    "bins": r"(?!(intervals\.)?ece)",
    **dict.fromkeys(("context", "skip_tokens"), "size_bytes"),
}
"""Keys of a report's `input` that change the scale of metrics, with a pattern for the others."""
# Saved outputs do not say how they were computed, and earlier calibration reports lack the others.
_OPTIONAL_KEYS = ("sampling", "context", "skip_tokens", "alpha", "keep")


class Baseline(NamedTuple):
    """An earlier report. Null metrics are NaN."""

    name: str
    command: str
    input: Mapping[str, Any]
    metrics: Mapping[str, float]

    def select_comparable_metrics(
        self, actual_input: Mapping[str, Any], gates: Sequence[Gate]
    ) -> dict[str, float]:
        """Return the metrics that have the same scale on `actual_input`. Gates must use those."""
        metrics = dict(self.metrics)
        for gate in gates:
            if gate.is_relative and gate.metric not in metrics:
                raise _build_missing_metric_error(self.name, gate, self.command)
        for key, unaffected in _SCALE_KEYS.items():
            expected, actual = self.input.get(key), actual_input.get(key)
            if expected == actual or (key in _OPTIONAL_KEYS and None in (expected, actual)):
                continue
            pattern = rf"(?:{re.escape(CANDIDATE_PREFIX)}\d+\.)?+(?:{unaffected})"
            metrics = {name: value for name, value in metrics.items() if re.match(pattern, name)}
            for gate in gates:
                if gate.is_relative and gate.metric not in metrics:
                    raise InputError(
                        f"The baseline {self.name} has {key} {self.input.get(key, 'none')}, but "
                        f"this run has {actual_input.get(key, 'none')}, which changes the scale of "
                        f"{gate.metric}.",
                        "Run with the baseline's settings, or save a new baseline with these.",
                    )
        return metrics


def load_baseline(path: str, command: str, gates: Sequence[Gate]) -> Baseline:
    """Read a JSON report."""
    with open_json_document(path, "baseline", build_baseline_fix(command)) as document:
        return parse_baseline(document, path, command, gates)


def parse_baseline(
    document: Mapping[str, Any], name: str, command: str, gates: Sequence[Gate]
) -> Baseline:
    """Validate a report of `command` that has the metric of every relative gate."""
    fix, schema = build_baseline_fix(command), document.get("schema")
    if isinstance(schema, int) and schema > SCHEMA_VERSION:
        raise InputError(
            f"The baseline {name} has schema {schema}, and this release reads {SCHEMA_VERSION}.",
            "Upgrade uq.",
        )
    if schema != SCHEMA_VERSION or not isinstance(document.get("metrics"), dict):
        raise InputError(f"The baseline {name} is not a report of uq.", fix)
    if document.get("command") != command:
        raise InputError(f"The baseline {name} is from uq {document.get('command')}.", fix)
    metrics = dict(_flatten_metrics(document["metrics"]))
    for gate in gates:
        if gate.is_relative and not gate.expand_wildcards(metrics):
            raise _build_missing_metric_error(name, gate, command)
    return Baseline(name, command, dict(document["input"]), metrics)


def build_baseline_fix(command: str) -> str:
    """Return the advice on how to create a baseline."""
    return f"Save the JSON report of an earlier run of uq {command}, and pass it as --baseline."


def _build_missing_metric_error(name: str, gate: Gate, command: str) -> InputError:
    cause = f"The baseline {name} has no number for {gate.metric}."
    return InputError(cause, build_baseline_fix(command))


def _flatten_metrics(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in node.items():
        if isinstance(value, dict):
            yield from _flatten_metrics(value, f"{prefix}{key}.")
        elif value is None or type(value) in (int, float):
            yield prefix + key, math.nan if value is None else float(value)
