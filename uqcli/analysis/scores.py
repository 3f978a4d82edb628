"""The analyses of `uq bi`, `uq score` and `uq edl-predict`."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

lazy from matplotlib.figure import Figure

from uqcli.analysis.config import ScoringConfig, validate_ensemble
from uqcli.analysis.plan import ACCURACY, CALIBRATION_RATES, AnalysisPlan, plan_scoring
from uqcli.engine.scoring import ScoreTable, complete_rows, compute_scores
from uqcli.metrics.distribution import Distribution
from uqcli.report.data import Rate, ReportSpec
from uqcli.report.report import Report
from uqcli.runtime.threads import map_columns
from uqcli.scores.registry import SCORES
from uqcli.sources.source import OutputSource
lazy from uqcli.report.plots.evidential import create_evidential_figure, select_example_rows
lazy from uqcli.report.plots.scores import create_score_figure

AGREEMENT = Rate(
    "agreement_rate", "unanimous", "All members predict the same class on {} of the rows."
)

BI_SPEC = ReportSpec("bi", "Bregman Information, in nats", scores=["bi"], rates=[AGREEMENT])
SCORE_SPEC = ReportSpec("score", "Uncertainty scores", rates=[ACCURACY, AGREEMENT])
EVIDENCE_SPEC = ReportSpec(
    "edl-predict", "Evidential uncertainty", scores=["vacuity"], rates=[ACCURACY]
)
_SINGLE_CLUSTER = "A standard error needs two or more rows, sequences or images."

type FigureFactory = Callable[[AnalysisPlan, ScoreTable], Figure]


def list_possible_metrics(spec: ReportSpec) -> list[str]:
    """Return every metric that the command of `spec` has on some input, with some options."""
    scores = {*spec.scores} <= SCORES.keys() and dict.fromkeys([*spec.scores, *SCORES])
    rates = [*spec.rates, *CALIBRATION_RATES]
    return spec._replace(scores=list(scores or spec.scores), rates=rates).metric_names


def plan_ensemble(
    source: OutputSource, config: ScoringConfig, spec: ReportSpec = BI_SPEC
) -> AnalysisPlan:
    """Plan Bregman Information, and any other requested scores."""
    validate_ensemble(source)
    spec = spec._replace(scores=config.select_scores(source, spec.scores))
    return plan_scoring(spec, source, config, run_scoring)


def plan_scores(source: OutputSource, config: ScoringConfig) -> AnalysisPlan:
    """Plan the requested scores, or all that apply."""
    rates = [ACCURACY, *[AGREEMENT] * (source.sample.models[0].member_count > 1)]
    spec = SCORE_SPEC._replace(scores=config.select_scores(source), rates=rates)
    return plan_scoring(spec, source, config, run_scoring)


def plan_evidence(
    source: OutputSource, config: ScoringConfig, spec: ReportSpec = EVIDENCE_SPEC
) -> AnalysisPlan:
    """Plan vacuity, beliefs and probabilities, from one model's evidence or the members' mean."""
    spec = spec._replace(scores=config.select_scores(source, spec.scores))
    config, columns = replace(config, combine="evidence"), ["probabilities", "beliefs", "evidence"]
    return plan_scoring(
        spec, source, config, run_scoring if config.reduce else _run_evidence, columns
    )


def create_histograms(plan: AnalysisPlan, table: ScoreTable) -> Figure:
    """Return the default figure."""
    thresholds = plan.config.calibration.thresholds if plan.config.calibration else {}
    return create_score_figure(plan.spec.scores, table.columns, thresholds)


def run_scoring(plan: AnalysisPlan, create_figure: FigureFactory = create_histograms) -> Report:
    """Score every row, and report the distribution of each score."""
    return summarize_scores(plan, compute_scores(plan.source, plan.request), create_figure)


def summarize_scores(
    plan: AnalysisPlan, table: ScoreTable, create_figure: FigureFactory = create_histograms
) -> Report:
    """Report the distribution of each score. Columns that the report omits may be reordered."""
    (first_name, *_) = plan.spec.scores
    config, cluster_starts = plan.config, table.row_index.find_sequence_starts()

    def summarize_score(name: str) -> tuple[Distribution, dict[str, float]]:
        # A distribution reorders its values.
        values = table.columns[name]
        distribution = Distribution(
            values.copy() if config.retains_rows or config.has_figure else values, cluster_starts
        )
        return distribution, distribution.compute_summary()

    row_count, thread_count = len(table.columns[first_name]), plan.source.execution.thread_count
    summaries = map_columns(plan.spec.scores, summarize_score, row_count, thread_count)
    rates = plan.compute_rates(table)
    metrics = {name: rate for name, rate in rates.items() if name == ACCURACY.name}
    for name, (_, summary) in summaries.items():
        metrics |= {f"{name}.{statistic}": value for statistic, value in summary.items()}
    upper_bound = SCORES[first_name].upper_bound if first_name in SCORES else math.inf
    histogram = summaries[first_name][0].compute_histogram(upper_bound)
    is_single = (row_count if cluster_starts is None else len(cluster_starts)) == 1
    undefined = {f"{name}.standard_error": _SINGLE_CLUSTER for name in summaries if is_single}
    data = plan.build_data(table, metrics | rates)
    data = data._replace(histogram=histogram, undefined=undefined)
    figure = partial(create_figure, plan, table) if config.has_figure else None
    return Report(data, plan.build_rows(table), figure)


def _run_evidence(plan: AnalysisPlan) -> Report:
    # The figure scores its example rows again.
    source = plan.source.materialize_outputs() if plan.config.has_figure else plan.source
    return run_scoring(replace(plan, source=source), _create_example_figure)


def _create_example_figure(plan: AnalysisPlan, table: ScoreTable) -> Figure:
    source = plan.source.materialize_outputs()
    indices = select_example_rows(table.columns["vacuity"])
    rows = {"row": indices} | {name: values[indices] for name, values in table.columns.items()}
    examples = table.row_index.annotate_columns(complete_rows(source, plan.request, rows), indices)
    images = source.metadata.inference and source.metadata.inference.images
    return create_evidential_figure(
        examples, table.columns["vacuity"], table.row_index.class_names, images
    )
