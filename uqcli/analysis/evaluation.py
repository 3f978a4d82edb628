"""`uq evaluate`: the quality of the predictions, and of each score as a detector."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from uqcli.analysis.config import ScoringConfig
from uqcli.analysis.plan import (
    CALIBRATION_RATES,
    REJECTED,
    AnalysisPlan,
    plan_same_scoring,
    plan_scoring,
    remove_undefined_energy,
)
from uqcli.config.types import Columns
from uqcli.engine.scoring import ScoreTable, compute_scores
from uqcli.errors import InputError, format_count, format_list
from uqcli.metrics import quality
from uqcli.metrics.calibration import DEFAULT_BIN_COUNT, compute_reliability_curve
from uqcli.metrics.ranking import ERROR_METRICS, OOD_METRICS, compute_rejection_curve
from uqcli.report.data import ReportSpec
from uqcli.report.report import Report
from uqcli.report.serialization import serialize_input
from uqcli.runtime.threads import get_core_count, map_columns
from uqcli.scores.registry import SCORES, get_uncertainty
from uqcli.sources.source import OutputSource
lazy from uqcli.report.plots.evaluation import create_evaluation_figure

EVALUATION_SPEC = ReportSpec("evaluate", "Evaluation", has_statistics=False)
_QUANTILES = [step / 50 for step in range(1, 51)]
_TABLE_QUANTILE = 0.9
_MIN_RESAMPLE_COUNT = 100
_OOD_REJECTED = f"ood_{REJECTED.name}"
_PERPLEXITY = "perplexity"
_ROLE_HEADINGS = {"ood": "Out-of-distribution inputs", "reference": "Reference"}


class EvaluationConfig(NamedTuple):
    """What the scores are evaluated against, besides the labels."""

    sources: Mapping[str, OutputSource]
    """By role: "ood", and "reference", whose quantiles are the rejection thresholds."""
    resample_count: int = 0
    bin_count: int = DEFAULT_BIN_COUNT


def list_evaluation_metrics() -> list[str]:
    """Return every metric that the command has on some input, with some options."""
    names = quality.list_metric_names(is_ensemble=True, has_soft_labels=True)
    names += _list_score_metrics(list(SCORES), [*ERROR_METRICS, *OOD_METRICS])
    rate_names = [rate.name for rate in CALIBRATION_RATES]
    return [*names, *rate_names, _OOD_REJECTED, _PERPLEXITY, *_list_interval_metrics(names)]


def plan_evaluation(
    source: OutputSource, config: ScoringConfig, evaluation: EvaluationConfig
) -> AnalysisPlan:
    """Plan one pass over the input, and one over each of `evaluation.sources`."""
    metadata, model, others = source.metadata, source.sample.models[0], evaluation.sources
    label_format, scores = metadata.get_label_format(), config.select_scores(source)
    if label_format is None and ("ood" not in others or "reference" in others):
        unknown = metadata.inference.unknown_labels if metadata.inference else ()
        detail = f": the model lacks {format_list(unknown, 5)}" if unknown else ""
        raise InputError(
            f"{metadata.name} has no labels of the model's classes to evaluate against{detail}.",
            "Name their file, tensor or column with --labels"
            + ("." if others else ", or give out-of-distribution inputs with --ood."),
        )
    for role, other in others.items():
        _validate_same_model(source, other, role)
    names, loss_columns, label_columns = [], [], []
    if label_format is not None:
        form = {
            "is_ensemble": model.member_count > 1,
            "has_soft_labels": label_format == "matrix" and not model.is_multilabel,
        }
        names = quality.list_metric_names(**form)
        loss_columns = quality.list_required_columns(**form)
        label_columns = ["correct", "nll"]
        if metadata.is_top_class:
            names = ["accuracy", "ece"]
            loss_columns = ["correct", "confidence"]
            label_columns = ["correct"]
        names += _list_score_metrics(scores, ERROR_METRICS)
    names += _list_score_metrics(scores, OOD_METRICS if "ood" in others else ())
    names += _list_interval_metrics(names) if evaluation.resample_count else ()
    names += [_OOD_REJECTED] * ("ood" in others and config.calibration is not None)
    names += [_PERPLEXITY] * (metadata.has_next_tokens and label_format is not None)
    spec = EVALUATION_SPEC._replace(scores=scores, extra_metrics=names)
    spec = remove_undefined_energy(spec, *others.values())
    plan = plan_scoring(spec, source, config, partial(_run_evaluation, evaluation), label_columns)
    columns = [*dict.fromkeys([*plan.request.column_names, *label_columns])]
    return replace(
        plan,
        request=replace(plan.request, column_names=columns, unreduced_column_names=loss_columns),
        extra_input={"bins": evaluation.bin_count}
        if evaluation.bin_count != DEFAULT_BIN_COUNT
        else {},
    )


def _run_evaluation(evaluation: EvaluationConfig, plan: AnalysisPlan) -> Report:
    plans = {role: plan_same_scoring(plan, source) for role, source in evaluation.sources.items()}
    table, scores = compute_scores(plan.source, plan.request), plan.spec.scores
    tables = {role: compute_scores(other.source, other.request) for role, other in plans.items()}
    losses = {name: table.unreduced_columns[name] for name in plan.request.unreduced_column_names}
    labeled = {"correct": table.columns["correct"]} if losses else {}
    uncertainties = _get_uncertainties(table, scores) | labeled
    ood = _get_uncertainties(tables["ood"], scores) if "ood" in tables else {}

    _, resample_count, bin_count = evaluation
    thread_count = plan.source.execution.thread_count or get_core_count()
    rankings = quality.compute_rankings(uncertainties, ood, thread_count)
    metrics = quality.compute_prediction_metrics(losses, bin_count)
    if _PERPLEXITY in plan.spec.extra_metrics:
        metrics[_PERPLEXITY] = quality.compute_perplexity(metrics["nll"])
    metrics |= quality.collect_score_metrics(rankings) | plan.compute_rates(table)
    if _OOD_REJECTED in plan.spec.extra_metrics:
        metrics[_OOD_REJECTED] = plans["ood"].compute_rates(tables["ood"])[REJECTED.name]
    if resample_count:
        metrics |= quality.compute_intervals(
            losses, uncertainties, ood, resample_count, thread_count, bin_count
        )

    curves = quality.compute_curves(rankings)
    if losses:
        curves["reliability"] = compute_reliability_curve(
            losses["confidence"], losses["correct"], bin_count
        )
        reference = _get_uncertainties(tables.get("reference", table), scores)
        means = {"accuracy": labeled["correct"]}
        means["nll"] = table.columns.get("nll", np.broadcast_to(math.nan, means["accuracy"].shape))
        curves["rejection"] = map_columns(
            scores,
            lambda name: compute_rejection_curve(
                uncertainties[name], reference[name], _QUANTILES, **means
            ),
            len(labeled["correct"]),
            thread_count,
        )

    data, notes, sizes = plan.build_data(table, metrics), [], {}
    if 0 < resample_count < _MIN_RESAMPLE_COUNT:
        notes.append(f"Intervals from fewer than {_MIN_RESAMPLE_COUNT} resamples are too narrow.")
    for role, other in plans.items():
        name, row_count = other.source.metadata.name, len(tables[role].columns[scores[0]])
        sizes[role] = {"name": name, "rows": row_count}
        notes.append(f"{_ROLE_HEADINGS[role]}: {format_count(row_count, 'row')} of {name}")
        if (text := other.source.metadata.text) and text.truncated_count:
            sizes[role]["truncated_texts"] = text.truncated_count
            notes[-1] += f", with {format_count(text.truncated_count, 'text')} truncated"
    data = data._replace(
        input={**data.input, **sizes},
        notes=[*data.notes, *notes],
        extra_keys={"curves": curves},
        undefined=_explain_undefined_metrics(metrics) if losses else {},
        tables=_tabulate_rejection(curves["rejection"]) if "reference" in plans else {},
    )
    ood_columns = tables["ood"].columns if "ood" in tables else None
    return Report(
        data,
        plan.build_rows(table),
        lambda: create_evaluation_figure(data, table.columns, ood_columns),
    )


def _get_uncertainties(table: ScoreTable, score_names: Sequence[str]) -> Columns:
    return {name: get_uncertainty(table.columns, name) for name in score_names}


def _validate_same_model(source: OutputSource, other: OutputSource, role: str) -> None:
    expected, actual = serialize_input(source), serialize_input(other)
    for key in ("members", "classes", "kind"):
        if actual[key] != expected[key]:
            raise InputError(
                f"{source.metadata.name} has {key} {expected[key]}, but --{role} "
                f"{other.metadata.name} has {actual[key]}.",
                f"Give outputs of the same model. With a file per member, give --{role} for each.",
            )


def _list_score_metrics(score_names: Sequence[str], metric_names: Sequence[str]) -> list[str]:
    return [f"scores.{score}.{metric}" for score in score_names for metric in metric_names]


def _list_interval_metrics(metric_names: Sequence[str]) -> list[str]:
    return [f"intervals.{name}.{end}" for name in metric_names for end in ("low", "high")]


def _explain_undefined_metrics(metrics: Mapping[str, float]) -> dict[str, str]:
    reasons = {}
    for name, value in metrics.items():
        if math.isfinite(value) or name.startswith("intervals."):
            continue
        if name.endswith("error_auroc"):
            outcome = "correct" if metrics["accuracy"] == 1 else "wrong"
            reasons[name] = f"The error AUROC is undefined, because every prediction is {outcome}."
        elif name == _PERPLEXITY:
            reasons[name] = "The perplexity is infinite, because the NLL is above 709."
        elif name.endswith("nll") and not math.isfinite(metrics["nll"]):
            rows = format_count(int(metrics[quality.ZERO_PROBABILITY_ROWS]), "row")
            reasons[name] = (
                f"The NLL is infinite, because the true class has a probability of 0 in {rows}. "
                "--floor 1e-12 lifts zeros."
            )
        else:
            reasons[name] = "The decomposition is infinite where a member masks the true class."
    return reasons


def _tabulate_rejection(curves: Mapping[str, Any]) -> dict[str, list[dict[str, Any]]]:
    index = _QUANTILES.index(_TABLE_QUANTILE)
    records = [
        {"score": score, **{name: curve[name][index] for name in ("kept", "accuracy", "nll")}}
        for score, curve in curves.items()
    ]
    return {f"Selective prediction at the reference's {_TABLE_QUANTILE} quantile": records}
