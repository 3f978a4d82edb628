"""`uq region`: where the prediction of a retrained member would lie."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
lazy from matplotlib.figure import Figure

from uqcli.analysis.config import ScoringConfig, validate_ensemble
from uqcli.analysis.leave_one_out import compute_left_out_ratios, fit_effective_alpha
from uqcli.analysis.plan import AnalysisPlan, plan_scoring
from uqcli.analysis.scores import run_scoring
from uqcli.config.types import Columns
from uqcli.engine.scoring import compute_scores
from uqcli.errors import InputError
from uqcli.functional.regions import MIN_MEMBER_COUNT, compute_radius_factor
from uqcli.functional.softmax import log_softmax
from uqcli.report.data import Rate, ReportSpec
from uqcli.report.formatting import format_percentage
from uqcli.report.report import Report
from uqcli.report.serialization import serialize_rows
from uqcli.sources.source import ArraySource, OutputSource
lazy from uqcli.report.plots.regions import RegionPlot, create_region_figure

STABLE = Rate(
    "stable_rate", "stable", "The class is the same throughout the region on {} of the rows."
)
CONTAINED = Rate(
    "contained_rate", "contained", "The region holds the other model on {} of the rows."
)
REGION_SPEC = ReportSpec(
    "region", "Confidence regions", "Widest regions", ["radius"], [STABLE, CONTAINED]
)
_MAX_LISTED_CLASS_COUNT = 10


class RegionConfig(NamedTuple):
    """The miscoverage, whether the radius is corrected, and the stored row to list."""

    alpha: float
    correction: bool
    row: int | None


def plan_regions(source: OutputSource, config: ScoringConfig, region: RegionConfig) -> AnalysisPlan:
    """Plan the region of each row. A second model is the one that the regions should contain."""
    validate_ensemble(source)
    model, has_other = source.sample.models[0], len(source.sample.models) > 1
    if model.member_count < MIN_MEMBER_COUNT and region.correction:
        raise InputError(
            "Two members are too few for regions that reach their coverage.",
            f"Give {MIN_MEMBER_COUNT} or more, or pass --no-correction for the paper's radius.",
        )
    has_options = config.reduce or config.scores or config.predictor is not None
    if model.is_multilabel or config.combine != "logits" or has_options:
        raise InputError(
            "A region lies around one row's mean logits, over classes that exclude each other.",
            "Leave out --multilabel, --reduce, --combine, and any predictor or scores.",
        )
    spec = REGION_SPEC._replace(rates=[STABLE, *[CONTAINED] * has_other])
    columns = ["low", "high", "stable", *["contained"] * has_other, "bi", "lower", "upper"]
    source = source.materialize_outputs()
    row_source = None if region.row is None else _select_row(source, region.row)
    factor, note = _fit_radius_factor(source, region)
    plan = plan_scoring(
        spec, source, config, partial(_run_regions, region, note, row_source), columns
    )
    # The region lies around the members' own prediction, which a temperature would move.
    settings = plan.request.settings._replace(temperature=1.0, radius_factor=factor)
    extra_input = {"alpha": region.alpha, "correction": region.correction, "radius_factor": factor}
    return replace(plan, request=replace(plan.request, settings=settings), extra_input=extra_input)


def _fit_radius_factor(source: ArraySource, region: RegionConfig) -> tuple[float, str]:
    """Return the radius per unit of BI, and a note on its coverage."""
    model, (alpha, correction, _) = source.sample.models[0], region
    note = f"Each region should hold a retrained member {format_percentage(1 - alpha)} of the time."
    if model.member_count >= MIN_MEMBER_COUNT:
        ratios = compute_left_out_ratios(model, corrected=correction)
        alpha = fit_effective_alpha(ratios, alpha) if correction else alpha
        coverage = format_percentage(float((ratios <= (1 + 1e-6) / alpha).mean()))
        note += f" Left out in turn, a member lies in the others' region on {coverage} of the rows."
    return compute_radius_factor(alpha, model.member_count, corrected=correction), note


def _run_regions(
    region: RegionConfig, note: str, row_source: ArraySource | None, plan: AnalysisPlan
) -> Report:
    source = plan.source
    request = plan.request
    row = region.row
    model = plan.source.sample.models[0]
    report = run_scoring(plan)
    data = report.data._replace(notes=[note, *report.data.notes])
    if row_source is None:
        report.data = data
        return report

    names = [*request.column_names, *request.top_column_names, "probabilities"]
    columns = compute_scores(row_source, replace(request, column_names=names, top_count=0)).columns
    row_index = source.metadata.row_index._replace(indices=np.array([row]))
    (record,) = serialize_rows(
        columns | {"row": np.zeros(1, int)}, request.top_column_names, "radius", row_index
    )
    probabilities = columns["probabilities"][0].tolist()
    class_names = row_index.class_names or list(map(str, range(model.class_count)))
    top_classes = np.argsort(-columns["probabilities"][0], kind="stable")[
        :_MAX_LISTED_CLASS_COUNT
    ].tolist()
    class_records = [
        {
            "class": class_names[k],
            "probability": probabilities[k],
            "lower": record["lower"][k],
            "upper": record["upper"][k],
        }
        for k in top_classes
    ]
    data = data._replace(
        extra_keys={"row": record | {"probabilities": probabilities}},
        tables={f"Row {row}": [record], "Its classes": class_records},
        top_rows=[],
    )
    classes = {
        k: class_names[k]
        for k in (sorted(top_classes) if len(top_classes) == model.class_count else top_classes)
    }
    title = f"Row {row}: {format_percentage(1 - region.alpha)} confidence region"
    return Report(
        data, report.rows, partial(_create_row_figure, row_source, columns, classes, title)
    )


def _select_row(source: ArraySource, row: int) -> ArraySource:
    indices, row_count = source.metadata.row_index.indices, source.sample.row_count
    index = row if indices is None else int(indices.searchsorted(row))
    if not 0 <= index < row_count or (indices is not None and indices[index] != row):
        raise InputError(
            f"--row {row} is not among the rows that are scored.",
            f"Give an index from 0 to {row_count - 1 if indices is None else indices[-1]} that no "
            "mask leaves out.",
        )
    return source.replace_batch(source.sample.select_rows(np.array([index])))


def _create_row_figure(
    source: ArraySource, columns: Columns, classes: dict[int, str], title: str
) -> Figure:
    with np.errstate(all="ignore"):
        models = [
            np.exp(log_softmax(logits))[:, 0, [*classes]]
            for (logits,) in source.sample.read_blocks(0, 1)
        ]
    intervals = (columns[name][0, [*classes]] for name in ("probabilities", "lower", "upper"))
    plot = RegionPlot([*classes.values()], columns["radius"].item(), *intervals, *models)
    return create_region_figure(plot, title, on_simplex=columns["lower"].shape[1] == 3)
