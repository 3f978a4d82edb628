"""`uq calibrate`: rejection thresholds, temperature scaling and conformal prediction."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from uqcli.analysis.config import ScoringConfig, list_applicable_scores
from uqcli.analysis.plan import AnalysisPlan, plan_scoring
from uqcli.calibration.calibration import INPUT_KEYS, Calibration
from uqcli.calibration.fitting import fit_conformal_threshold, fit_temperature
from uqcli.config.types import Columns, ConformalMethod
from uqcli.engine.scoring import compute_scores
from uqcli.errors import InputError
from uqcli.functional.conformal import ConformalRule
from uqcli.metrics import quality
from uqcli.metrics.calibration import compute_reliability_curve
from uqcli.metrics.ranking import compute_coverage_threshold
from uqcli.report.data import ReportSpec
from uqcli.report.formatting import format_percentage
from uqcli.report.report import Report
from uqcli.scores.registry import COMPLEMENTS, SCORES, get_uncertainty
from uqcli.scores.request import ScoreRequest
from uqcli.scores.statistics import ScoreSettings
from uqcli.sources.model_outputs import MemberArray, ModelOutputs
from uqcli.sources.source import ArraySource, OutputSource
lazy from uqcli.report.plots.evaluation import create_calibration_figure

CALIBRATION_SPEC = ReportSpec("calibrate", "Calibration", has_statistics=False)
DEFAULT_ALPHA = 0.1
_TEMPERATURE_METRICS = ("temperature", "nll_before", "nll", "ece_before", "ece")
_SET_METRICS = ("set_size", "coverage")
CALIBRATION_METRICS = (*_TEMPERATURE_METRICS, *_SET_METRICS, *(f"thresholds.{n}" for n in SCORES))
_MAX_CACHED_VALUE_COUNT = 1 << 27
_UNDEFINED_REASONS = {
    "temperature": "Temperature scaling and conformal prediction need --labels.",
    "nll": "The NLL is infinite, because some true classes have a probability of 0.",
    "thresholds": "A threshold is infinite, and rejects nothing. --floor 1e-12 lifts zeros.",
}


class CalibrationConfig(NamedTuple):
    """The fraction of rows that a threshold accepts, and the miscoverage of the sets."""

    keep: float = 0.9
    alpha: float | None = None
    method: ConformalMethod | None = None


class CalibrationReport(Report):
    """A report with the calibration that it describes."""

    calibration: Calibration


class _LabelFit(NamedTuple):
    metrics: dict[str, float]
    temperature: float | None = None
    conformal_rule: ConformalRule | None = None
    curves: Any = None
    notes: tuple[str, ...] = ()


def plan_calibration(
    source: OutputSource, config: ScoringConfig, targets: CalibrationConfig
) -> AnalysisPlan:
    """Plan the fit of a threshold per score and, given labels, of a temperature and sets."""
    label_format = source.metadata.get_label_format()
    if label_format == "classes":
        targets = CalibrationConfig(
            targets.keep, targets.alpha or DEFAULT_ALPHA, targets.method or "lac"
        )
    elif targets.alpha is not None or targets.method is not None:
        raise InputError(
            f"Prediction sets need a class for each row, and {source.metadata.name} has none.",
            "Name such labels with --labels, or leave out --alpha and --method.",
        )
    scores = [*dict.fromkeys([list_applicable_scores(source)[0], *config.select_scores(source)])]
    names = [
        *(_TEMPERATURE_METRICS if label_format else ["temperature"]),
        *_SET_METRICS * bool(targets.alpha),
    ]
    spec = CALIBRATION_SPEC._replace(
        scores=scores, extra_metrics=[*names, *(f"thresholds.{n}" for n in scores)]
    )
    config = replace(config, top_count=0, retains_rows=False)
    plan = plan_scoring(spec, source, config, partial(_run_calibration, targets))
    return replace(
        plan,
        extra_input={"keep": targets.keep} | ({"alpha": targets.alpha} if targets.alpha else {}),
    )


def _run_calibration(targets: CalibrationConfig, plan: AnalysisPlan) -> Report:
    fit = _LabelFit({"temperature": math.nan})
    if plan.source.metadata.label_format is not None:
        # The temperature comes first, since it changes the confidence that a threshold applies to.
        source = plan.source.materialize_outputs()
        fit = _fit_to_labels(source, plan.request.settings, targets)
        settings = plan.request.settings._replace(temperature=fit.temperature or 1.0)
        plan = replace(plan, source=source, request=replace(plan.request, settings=settings))
    table = compute_scores(plan.source, plan.request)
    thresholds, complements = {}, {}
    for name in plan.spec.scores:
        value = compute_coverage_threshold(
            np.sort(get_uncertainty(table.columns, name)), targets.keep
        )
        thresholds[name] = -value if name in COMPLEMENTS else value
        if COMPLEMENTS.get(name) in table.columns:
            thresholds[name], complements[name] = 1 - value, value
    metrics = fit.metrics | {f"thresholds.{name}": value for name, value in thresholds.items()}
    keep = format_percentage(targets.keep)
    note = f"Each threshold keeps {keep} of these rows. {plan.spec.scores[0]} rejects."
    data = plan.build_data(table, metrics)
    data = data._replace(
        notes=[*data.notes, note, *fit.notes],
        extra_keys={"curves": fit.curves} if fit.curves else {},
        undefined={
            name: reason
            for prefix, reason in _UNDEFINED_REASONS.items()
            for name, value in metrics.items()
            if name.startswith(prefix) and not math.isfinite(value)
        },
    )
    report = CalibrationReport(data, None, lambda: create_calibration_figure(data, table.columns))
    fitted_input = {key: value for key, value in data.input.items() if key in INPUT_KEYS}
    report.calibration = Calibration(
        fitted_input,
        targets.keep,
        thresholds,
        complements,
        fit.temperature,
        targets.alpha,
        fit.conformal_rule,
        report,
    )
    return report


def _fit_to_labels(
    source: ArraySource, settings: ScoreSettings, targets: CalibrationConfig
) -> _LabelFit:
    source, settings = _cache_predictions(source, settings)
    rule = ConformalRule(targets.method, math.inf) if targets.method else None
    settings = settings._replace(conformal_rule=rule or settings.conformal_rule)
    names, notes = quality.list_required_columns(), []
    before = _compute_columns(source, settings, [*names, *["nonconformity"] * bool(rule)])
    if rule and targets.alpha:
        threshold = fit_conformal_threshold(before.pop("nonconformity"), targets.alpha)
        rule, coverage = rule._replace(threshold=threshold), format_percentage(1 - targets.alpha)
        settings = settings._replace(conformal_rule=rule)
        notes.append(
            f"{rule.method.upper()} sets hold the label with a probability of at least {coverage}."
            if threshold < math.inf
            else f"Only sets of every class reach {coverage} coverage. That needs "
            f"{np.ceil(1 / targets.alpha) - 1:,.9g} rows or more, and few zeros on true classes."
        )
    has_soft_labels = source.sample.labels is not None and source.sample.labels.dtype.kind == "f"
    if before["correct"][np.isfinite(before["nll"])].all() and not has_soft_labels:
        temperature = 1.0
        notes.append("Every prediction with a finite NLL is correct, so the temperature stays 1.")
    else:
        temperature = fit_temperature(partial(_compute_derivatives, source, settings))
    settings = settings._replace(temperature=temperature)
    after = _compute_columns(source, settings, [*names, *["set_size", "covered"] * bool(rule)])
    old, new = quality.compute_prediction_metrics(before), quality.compute_prediction_metrics(after)
    values = temperature, old["nll"], new["nll"], old["ece"], new["ece"]
    metrics = dict(zip(_TEMPERATURE_METRICS, values, strict=True))
    if rule:
        metrics |= {
            "set_size": float(after["set_size"].mean()),
            "coverage": float(after["covered"].mean()),
        }
    curves = {
        name: compute_reliability_curve(columns["confidence"], columns["correct"])
        for name, columns in (("reliability_before", before), ("reliability", after))
    }
    return _LabelFit(metrics, temperature, rule, curves, tuple(notes))


def _cache_predictions(
    source: ArraySource, settings: ScoreSettings
) -> tuple[ArraySource, ScoreSettings]:
    """Return a source with the same predictions, as one model's logits, for repeated passes."""
    model = source.sample.models[0]
    is_plain = model.member_count == 1 and model.kinds == ["logits"]
    if (
        is_plain
        or model.is_multilabel
        or model.row_count * model.class_count > _MAX_CACHED_VALUE_COUNT
    ):
        return source, settings
    logits = _compute_columns(source, settings, ["logits", "confidence"])["logits"]
    batch = source.sample._replace(
        models=[ModelOutputs([MemberArray(logits[None], settings.precision)])]
    )
    return source.replace_batch(batch), ScoreSettings(settings.precision)


def _compute_columns(source: ArraySource, settings: ScoreSettings, names: list[str]) -> Columns:
    request = ScoreRequest(settings=settings, column_names=names, score_names=["confidence"])
    return compute_scores(source, request).columns


def _compute_derivatives(
    source: ArraySource, settings: ScoreSettings, temperature: float
) -> tuple[float, float]:
    settings, names = settings._replace(temperature=temperature), ("nll_slope", "nll_curvature")
    means = compute_scores(
        source, ScoreRequest(settings=settings, mean_column_names=names)
    ).column_means
    return means["nll_slope"], means["nll_curvature"]
