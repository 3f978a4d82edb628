"""The steps of a scoring function: validate the options, open the sources, run the plan."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from uqcli.analysis.config import ScoringConfig, parse_scores
from uqcli.analysis.plan import AnalysisPlan
from uqcli.api.arguments import Options, convert_outputs, is_path
from uqcli.api.inputs import InputOpener
from uqcli.calibration.calibration import Calibration
from uqcli.config.options import to_list
from uqcli.config.types import Columns, InputLayout
from uqcli.engine.scoring import compute_scores
from uqcli.errors import InputError
from uqcli.report.report import Report
from uqcli.report.writer import ReportWriter
lazy from uqcli.inference.dataset_source import DatasetSource

_PER_CLASS_COLUMNS = {"probabilities", "lower"}


def run_analysis(
    command: str,
    metric_names: Sequence[str],
    plan_analysis: Callable[..., AnalysisPlan],
    outputs: Mapping[str, Any],
    labels: Any,
    dataset: Any,
    options: Options,
    *,
    layout: InputLayout = "model",
    secondary: Mapping[Any, Any] = frozendict(),
    validate_paths: Callable[[Sequence[str]], None] = lambda _: None,
) -> Report:
    """Run `plan_analysis(source, config, **secondary sources)`, and apply the report options.

    `outputs` maps argument names to their values. `metric_names` are all that `command` can have.
    """
    writer = ReportWriter(command, metric_names, options)
    calibration, retains_rows = options.get("calibration"), options.get("retain_rows", True)
    if not (calibration is None or is_path(calibration) or isinstance(calibration, Calibration)):
        raise InputError(
            f"--calibration is a {type(calibration).__name__}.", "Pass a Calibration or its path."
        )
    config = ScoringConfig(
        scores=parse_scores(to_list(options.get("scores"))),
        gated_scores=writer.gated_scores,
        combine=options.get("combine", "logits"),
        predictor=options.get("predictor"),
        calibration=Calibration.load(options["calibration"])
        if is_path(calibration)
        else calibration,
        reduce=options.get("reduce"),
        top_count=options.get("top", 5),
        retains_rows=retains_rows or writer.needs_rows,
        has_figure=retains_rows or writer.plot_path is not None,
    )
    with InputOpener(dataset, labels, options) as opener:
        groups = [convert_outputs(value, name) for name, value in outputs.items()]
        if len(groups) > 1 and any(len(group) > 1 for group in groups[layout != "sides" :]):
            raise InputError(
                "A model to compare is one file, array or module.", "Stack its members."
            )
        items = [item for group in groups for item in group]
        opener.add_paths([*items, *(item for data in secondary.values() for item in to_list(data))])
        writer.validate_paths(opener.paths)
        with_checksum = calibration is not None or command == "calibrate"
        source = opener.open_source(
            items, layout, with_checksum=with_checksum, allow_top_class=command == "evaluate"
        )
        others = {
            role: opener.open_secondary_source(source, data, role)
            for role, data in secondary.items()
        }
        writer.validate_paths(opener.paths)
        validate_paths(opener.paths)
        plan = plan_analysis(source, config, **others)
        if _PER_CLASS_COLUMNS & {*plan.request.top_column_names}:
            writer.validate_row_width(source.sample.models[0].class_count)
        writer.validate_gates(plan.spec, plan.serialize_input())
        report = plan.build_report(plan)
        if (
            dataset is not None
            and report.rows
            and len(groups) <= 2
            and isinstance(source, DatasetSource)
        ):
            report.rows = _add_training_rows(source, plan) or report.rows
        return writer.finalize_report(report)


def _add_training_rows(source: DatasetSource, plan: AnalysisPlan) -> Columns | None:
    """Return the per-row results of all rows, with `held_out`, if the metrics left some out."""
    if (full_source := source.include_training_rows()) is None or source.is_selected is None:
        return None
    table = compute_scores(full_source, replace(plan.request, top_count=0))
    rows = plan.build_rows(table)
    return rows | {
        "held_out": source.is_selected[rows["row"] // math.prod(table.row_index.shape[1:])]
    }
