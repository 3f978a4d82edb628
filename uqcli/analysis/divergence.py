"""`uq divergence`: one candidate against a reference, or several side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from uqcli.analysis.config import ScoringConfig
from uqcli.analysis.plan import AnalysisPlan, plan_scoring
from uqcli.analysis.scores import list_possible_metrics, run_scoring, summarize_scores
from uqcli.config.types import Columns
from uqcli.engine.scoring import compute_scores
from uqcli.metrics.quality import compute_perplexity
from uqcli.report.data import CANDIDATE_PREFIX, Rate, ReportData, ReportSpec
from uqcli.report.report import Report
from uqcli.sources.source import OutputSource
lazy from uqcli.report.plots.candidates import create_candidate_figure

FLIPS = Rate("flip_rate", "flipped", "A and B predict different classes on {} of the rows.")
DIVERGENCE_SPEC = ReportSpec(
    "divergence",
    "Bregman divergence KL(A || B), in nats",
    "Most divergent rows",
    ["divergence"],
    [FLIPS],
)
_TOKEN_FLIPS = FLIPS._replace(sentence="A and B predict different tokens at {} of the positions.")

_CONFIDENCE_PERCENTAGES = (0, 25, 50, 75, 95, 100)
_CONFIDENCE_BINS = [f"{low}-{high}" for low, high in pairwise(_CONFIDENCE_PERCENTAGES)]
_BIN_STATISTICS = ("rows", "divergence", "flip_rate")
_TEXT_METRICS = (
    *("perplexity.reference", "perplexity.candidate", "perplexity.ratio"),
    *("delta_probability.mean", "delta_probability.rms"),
    *(f"by_confidence.{name}.{key}" for name in _CONFIDENCE_BINS for key in _BIN_STATISTICS),
)
_TEXT_COLUMNS = ("nll", "nll_b", "delta_probability")
_SIZE_METRICS = ("size_bytes.reference", "size_bytes.candidate")
# The other columns of the per-row output are the same for every candidate.
_CANDIDATE_COLUMNS = ("divergence", "prediction_b", "nll_b", "delta_probability")


def list_divergence_metrics(candidate_count: int) -> list[str]:
    """Return every metric that the command has on some input, with some options."""
    names = [*list_possible_metrics(DIVERGENCE_SPEC), *_TEXT_METRICS, *_SIZE_METRICS]
    return names if candidate_count == 1 else _prefix_names([names] * candidate_count)


def plan_divergence(source: OutputSource, config: ScoringConfig) -> AnalysisPlan:
    """Plan the divergence of each further model from the first."""
    candidate_count = len(source.metadata.files) - 1
    if candidate_count == 1:
        return _plan_pair(source, config)
    pair_config = replace(config, has_figure=False)
    plans = [_plan_pair(source.select_candidate(i), pair_config) for i in range(candidate_count)]
    names = _prefix_names([plan.spec.metric_names for plan in plans])
    inputs = [plan.serialize_input() for plan in plans]
    return replace(
        plans[0],
        spec=DIVERGENCE_SPEC._replace(scores=(), rates=(), extra_metrics=names),
        config=config,
        build_report=partial(_run_candidates, plans),
        extra_input={
            key: [inputs[0][key][0], *(entries[key][1] for entries in inputs)]
            for key in ("files", "sides", "compute_dtypes")
            if key in inputs[0]
        },
    )


def _plan_pair(source: OutputSource, config: ScoringConfig) -> AnalysisPlan:
    spec = DIVERGENCE_SPEC._replace(extra_metrics=list(_get_sizes(source)))
    if not source.metadata.has_next_tokens:
        return plan_scoring(spec, source, config, _run_pair, ["prediction_b"])
    spec = spec._replace(
        top_title="Most divergent texts" if config.reduce else "Most divergent tokens",
        rates=[_TOKEN_FLIPS],
        extra_metrics=[*_TEXT_METRICS, *spec.extra_metrics],
    )
    plan = plan_scoring(spec, source, config, _run_text_pair, ["prediction_b", *_TEXT_COLUMNS])
    columns = [*_TEXT_COLUMNS, "confidence", "divergence", "flipped"]
    return replace(plan, request=replace(plan.request, unreduced_column_names=columns))


def _get_sizes(source: OutputSource) -> dict[str, int]:
    inference = source.metadata.inference
    return dict(zip(_SIZE_METRICS, inference.model_sizes if inference else (), strict=False))


def _run_pair(plan: AnalysisPlan) -> Report:
    report = run_scoring(plan)
    report.data = report.data._replace(metrics=report.metrics | _get_sizes(plan.source))
    return report


def _run_text_pair(plan: AnalysisPlan) -> Report:
    table = compute_scores(plan.source, plan.request)
    # The summary may reorder the divergences, so it comes last.
    metrics = _compute_text_metrics(table.unreduced_columns)
    bins = _compute_confidence_bins(table.unreduced_columns)
    report = summarize_scores(plan, table)
    undefined = dict(report.data.undefined)
    for name, statistics in bins.items():
        metrics |= {f"by_confidence.{name}.{key}": value for key, value in statistics.items()}
        if not statistics["rows"]:
            names = (f"by_confidence.{name}.{key}" for key in _BIN_STATISTICS[1:])
            undefined |= dict.fromkeys(names, f"No token has a confidence of {name}%.")
    report.data = report.data._replace(
        metrics=report.metrics | metrics | _get_sizes(plan.source), undefined=undefined
    )
    return report


def _compute_text_metrics(columns: Columns) -> dict[str, float]:
    reference_nll, candidate_nll = (columns[n].mean(dtype=np.float64) for n in ("nll", "nll_b"))
    delta = columns["delta_probability"].astype(np.float64)
    return {
        "perplexity.reference": compute_perplexity(reference_nll),
        "perplexity.candidate": compute_perplexity(candidate_nll),
        "perplexity.ratio": compute_perplexity(float(candidate_nll) - float(reference_nll)),
        "delta_probability.mean": float(delta.mean()),
        "delta_probability.rms": float(np.sqrt(np.square(delta).mean())),
    }


@np.errstate(invalid="ignore")
def _compute_confidence_bins(columns: Columns) -> dict[str, dict[str, float]]:
    """Group the tokens by the reference's confidence. A bin includes its lower edge."""
    indices = np.digitize(columns["confidence"], np.divide(_CONFIDENCE_PERCENTAGES[1:-1], 100))
    sum_bins = partial(np.bincount, indices, minlength=len(_CONFIDENCE_BINS))
    counts = sum_bins()
    values = (counts, *(sum_bins(columns[name]) / counts for name in ("divergence", "flipped")))
    return {
        name: {key: column[i].item() for key, column in zip(_BIN_STATISTICS, values, strict=True)}
        for i, name in enumerate(_CONFIDENCE_BINS)
    }


def _run_candidates(plans: Sequence[AnalysisPlan], plan: AnalysisPlan) -> Report:
    reports = [pair.build_report(pair) for pair in plans]
    data = ReportData(
        plan.spec._replace(top_title=plans[0].spec.top_title),
        {**reports[0].data.input, **plan.extra_input},
        _prefix_keys([report.metrics for report in reports]),
        [
            {"candidate": index, **record}
            for index, report in enumerate(reports)
            for record in report.data.top_rows
        ],
        list(dict.fromkeys(note for report in reports for note in report.notes)),
        undefined=_prefix_keys([report.undefined for report in reports]),
    )
    rows = {
        f"{name}_{index}" if name in _CANDIDATE_COLUMNS else name: values
        for index, report in enumerate(reports)
        for name, values in report.rows.items()
    }
    return Report(data, rows, partial(create_candidate_figure, data))


def _prefix_names(names: Sequence[Sequence[str]]) -> list[str]:
    return list(_prefix_keys(list(map(dict.fromkeys, names))))


def _prefix_keys(mappings: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {
        f"{CANDIDATE_PREFIX}{index}.{name}": value
        for index, mapping in enumerate(mappings)
        for name, value in mapping.items()
    }
