"""The gates, the baseline and the output files of one run."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from uqcli.config.options import to_list
from uqcli.errors import InputError
from uqcli.io.atomic import validate_output_path
from uqcli.report.data import ReportSpec
from uqcli.report.gates import evaluate_gate, parse_gate
from uqcli.report.report import Report
from uqcli.scores.registry import SCORES
lazy from uqcli.io.row_writers import get_row_writer, validate_table_width
lazy from uqcli.report.baseline import Baseline, build_baseline_fix, load_baseline, parse_baseline
lazy from uqcli.report.plots.style import validate_plot_format

_REQUIREMENTS = {
    "ood_": ("out-of-distribution inputs", "Give them with --ood."),
    "intervals.": ("--bootstrap", "Add --bootstrap 1000."),
    "contained_rate": ("another model", "Give it with --contains."),
    "rejected_rate": ("a calibration", "Give the result of uq calibrate with --calibration."),
    "set_size": ("prediction sets", "Calibrate with labels that give one class per row."),
    "coverage": ("sets and labels", "Give one class per row as --labels, also to uq calibrate."),
    "agreement_rate": ("an ensemble", "Give two or more members."),
    **dict.fromkeys(
        (".noise", ".bias", ".variance"),
        ("label distributions", "Give a probability per class as --labels."),
    ),
    **dict.fromkeys(
        ("perplexity", "delta_probability", "by_confidence"),
        ("a causal language model", "Give the model itself, and a text as --dataset."),
    ),
    "size_bytes": ("the files of models", "Give them with --dataset."),
    "decomposition.": ("an ensemble with labels", "Give two or more members, and --labels."),
}
"""By a part of a metric's name, what a run needs in order to have that metric."""
_LABEL_REQUIREMENT = ("labels", "Name their file, tensor or column with --labels.")


class ReportWriter:
    """Validates its options before the computation starts, so that a mistake costs no waiting."""

    def __init__(
        self, command: str, metric_names: Sequence[str], options: Mapping[str, Any]
    ) -> None:
        """`metric_names` are all that `command` can report, on any input."""
        self._gates = [parse_gate(rule, metric_names) for rule in to_list(options.get("fail_if"))]
        self._format = options.get("format", "table")
        self._overwrite = options.get("overwrite", False)
        self._output_path, self.plot_path = (
            os.fspath(options[name]) if name in options else None for name in ("output", "plot")
        )
        self._write_rows = None if self._output_path is None else get_row_writer(self._output_path)
        if self.plot_path is not None:
            validate_plot_format(self.plot_path)
        self._baseline: Baseline | None = None
        self._baseline_metrics: dict[str, float] = {}
        if isinstance(baseline := options.get("baseline"), Report):
            self._baseline = parse_baseline(
                json.loads(baseline.to_json()), "report", command, self._gates
            )
        elif baseline is not None:
            if not isinstance(baseline, str | os.PathLike) or "\n" in os.fspath(baseline):
                raise InputError("--baseline is not a path.", "Pass a Report or its JSON file.")
            self._baseline = load_baseline(os.fspath(baseline), command, self._gates)
        elif gate := next((gate for gate in self._gates if gate.is_relative), None):
            raise InputError(
                f"The gate '{gate.rule}' needs --baseline.", build_baseline_fix(command)
            )

    @property
    def needs_rows(self) -> bool:
        return self._output_path is not None or self._format in ("csv", "jsonl")

    @property
    def gated_scores(self) -> list[str]:
        metrics = (gate.metric for gate in self._gates if "decomposition" not in gate.metric)
        return [part for metric in metrics for part in metric.split(".") if part in SCORES]

    def validate_paths(self, input_paths: Sequence[str]) -> None:
        """Reject output paths that cannot be written, or that would replace an input."""
        for path in filter(None, (self._output_path, self.plot_path)):
            validate_output_path(path, input_paths, overwrite=self._overwrite)

    def validate_row_width(self, class_count: int) -> None:
        """Reject per-row results with a value per class that are too wide for their format."""
        if self.needs_rows:
            validate_table_width(self._output_path, self._format, class_count)

    def validate_gates(self, spec: ReportSpec, serialized_input: Mapping[str, Any]) -> None:
        """Reject a gate on a metric that this run lacks, or that is not on the baseline's scale."""
        names = spec.metric_names if self._gates else []
        for gate in (gate for gate in self._gates if not gate.expand_wildcards(names)):
            missing = (part for part in _REQUIREMENTS if not any(part in name for name in names))
            requirements = (_REQUIREMENTS[part] for part in missing if part in gate.metric)
            requirement, fix = next(requirements, _LABEL_REQUIREMENT)
            raise InputError(
                f"The gate '{gate.rule}' needs {requirement}, and this run has none.", fix
            )
        self._gates = [match for gate in self._gates for match in gate.expand_wildcards(names)]
        if self._baseline is not None:
            self._baseline_metrics = self._baseline.select_comparable_metrics(
                serialized_input, self._gates
            )

    def finalize_report(self, report: Report) -> Report:
        """Evaluate the gates, and write the figure and the per-row results."""
        data, baseline = report.data, self._baseline_metrics
        metrics = dict.fromkeys(data.spec.undefined, math.nan) | dict(data.metrics)
        report.data = data._replace(
            metrics=metrics,
            undefined={**data.spec.undefined, **data.undefined},
            baseline=baseline,
            gates=[evaluate_gate(gate, metrics, baseline) for gate in self._gates],
        )
        if self.plot_path is not None:
            report.plot(self.plot_path)
        if self._write_rows is not None:
            self._write_rows(report.rows)
        return report
