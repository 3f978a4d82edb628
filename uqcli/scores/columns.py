"""The formula of every per-row column, by name, and the function that computes a selection."""

import math
from collections.abc import Callable, Sequence

from uqcli.config.types import NO_PREDICTION, PREDICTION_COLUMNS, Columns
from uqcli.functional import conformal, losses, regions
from uqcli.functional.arrays import Array, cast_array, get_namespace, sum_classes
from uqcli.functional.dirichlet import compute_dissonance
from uqcli.functional.ensemble import MemberGroups
from uqcli.functional.entropy import compute_entropy
from uqcli.scores.statistics import BatchStatistics, ScoreSettings


def score_block(
    groups: MemberGroups,
    other: MemberGroups | None = None,
    *,
    labels: Array = None,
    column_names: Sequence[str],
    settings: ScoreSettings,
) -> Columns:
    """Compute `column_names` for a block of rows. `other` is a second model to compare."""
    if (output_count := settings.multilabel_count) and labels is not None:
        labels = labels.reshape(-1)
    batch, formulas = BatchStatistics(groups, other, labels, settings), _FORMULAS
    if settings.combine == "evidence" and settings.temperature == 1:
        formulas = _FORMULAS | _EVIDENCE_FORMULAS
    elif settings.is_top_class:
        formulas = _FORMULAS | _TOP_CLASS_FORMULAS
    columns = {name: formulas[name](batch) for name in column_names}
    if output_count:
        columns = {name: _reduce_multilabel(name, columns[name], output_count) for name in columns}
    return {
        name: cast_array(values, settings.precision) if "float" in str(values.dtype) else values
        for name, values in columns.items()
    }


def _fill_masked_rows(batch: BatchStatistics, values: Array, fill_value: float = math.nan) -> Array:
    """Replace `values` in the rows without a prediction, in which every class is masked."""
    is_masked = batch.p.max_logit == -math.inf
    return get_namespace(values).where(is_masked, fill_value, values) if is_masked.any() else values


def _compute_prediction(batch: BatchStatistics) -> Array:
    return _fill_masked_rows(batch, cast_array(batch.p.top_class, "int32"), NO_PREDICTION)


def _compute_margin(batch: BatchStatistics) -> Array:
    log_ratio = batch.second_log_weight / batch.settings.temperature
    margin = abs(get_namespace(log_ratio).expm1(log_ratio)) * batch.p.confidence
    return _fill_masked_rows(batch, margin)


def _compute_margin_complement(batch: BatchStatistics) -> Array:
    log_ratio = batch.second_log_weight / batch.settings.temperature
    return (batch.p.tail_sum + get_namespace(log_ratio).exp(log_ratio)) * batch.p.confidence


def _compute_total_entropy(batch: BatchStatistics) -> Array:
    return batch.entropies.total if batch.is_ensemble else compute_entropy(batch.p)


def _compute_expected_entropy(batch: BatchStatistics) -> Array:
    if batch.is_ensemble:
        return batch.entropies.expected
    return compute_entropy(batch.center) - batch.mutual_information


def _compute_disagreement(batch: BatchStatistics) -> Array:
    mismatch_count = (batch.member_predictions != batch.unscaled_p.top_class).sum(axis=0)
    return cast_array(mismatch_count, "float64") / batch.groups.member_count


def _compute_vacuity(batch: BatchStatistics) -> Array:
    vacuity = batch.opinion.vacuity
    if (is_infinite := get_namespace(vacuity).isinf(batch.opinion.strength)).any():
        vacuity[is_infinite] = math.nan
    return vacuity


def _compute_other_nll(batch: BatchStatistics) -> Array:
    return losses.compute_nll(batch.other_p, batch.labels)


def _compute_delta_probability(batch: BatchStatistics) -> Array:
    """Return the second model's probability of the label, minus the first model's."""
    nll, xp = losses.compute_nll(batch.p, batch.labels), get_namespace(batch.p.tail_sum)
    return xp.exp(-_compute_other_nll(batch)) - xp.exp(-nll)


_FORMULAS: dict[str, Callable[[BatchStatistics], Array]] = {
    "valid": lambda batch: batch.valid_mask,
    "prediction": _compute_prediction,
    "probabilities": lambda batch: batch.p.probabilities,
    "logits": lambda batch: batch.unscaled_p.log_weights,
    # Uncertainty scores
    "confidence": lambda batch: _fill_masked_rows(batch, batch.p.confidence),
    "confidence_complement": lambda batch: batch.p.confidence_complement,
    "margin": _compute_margin,
    "margin_complement": _compute_margin_complement,
    "entropy": _compute_total_entropy,
    "expected_entropy": _compute_expected_entropy,
    "mutual_information": lambda batch: batch.mutual_information,
    "energy": lambda batch: -batch.log_sum_exp,
    "bi": lambda batch: batch.bi,
    "disagreement": _compute_disagreement,
    "unanimous": lambda batch: (batch.member_predictions == batch.member_predictions[0]).all(0),
    "vacuity": _compute_vacuity,
    "dissonance": lambda batch: compute_dissonance(batch.opinion.beliefs),
    "beliefs": lambda batch: batch.opinion.beliefs,
    "evidence": lambda batch: batch.evidence,
    # Comparison with a second model
    "divergence": lambda batch: batch.divergence,
    "prediction_b": lambda batch: cast_array(batch.other_prediction, "int32"),
    "flipped": lambda batch: batch.other_prediction != batch.p.top_class,
    "nll_b": _compute_other_nll,
    "delta_probability": _compute_delta_probability,
    # Comparison with labels
    "correct": lambda batch: losses.is_correct(batch.p.top_class, batch.labels),
    "nll": lambda batch: losses.compute_nll(batch.p, batch.labels),
    "ensemble_nll": lambda batch: losses.compute_nll(batch.center, batch.labels),
    "brier": lambda batch: losses.compute_brier_score(batch.p, batch.labels),
    "noise": lambda batch: losses.compute_label_entropy(batch.labels),
    "nll_slope": lambda batch: batch.nll_derivatives[0],
    "nll_curvature": lambda batch: batch.nll_derivatives[1],
    # Conformal prediction
    "nonconformity": lambda batch: conformal.compute_nonconformity(
        batch.unscaled_p, batch.labels, batch.settings.conformal_rule.method
    ),
    "prediction_set": lambda batch: batch.prediction_sets,
    "set_size": lambda batch: batch.prediction_sets.sum(axis=-1),
    "covered": lambda batch: losses.gather_labels(batch.prediction_sets, batch.labels),
    # Confidence regions
    "radius": lambda batch: batch.radius,
    "stable": lambda batch: (
        regions.compute_distance_to_tie(batch.center, batch.second_log_weight) > batch.radius
    ),
    "contained": lambda batch: batch.divergence <= batch.radius,
    "lower": lambda batch: batch.intervals[0],
    "upper": lambda batch: batch.intervals[1],
    "low": lambda batch: losses.gather_labels(batch.intervals[0], batch.center.top_class),
    "high": lambda batch: losses.gather_labels(batch.intervals[1], batch.center.top_class),
}

# These columns follow from evidence without a logarithm or an exponential.
_EVIDENCE_FORMULAS: dict[str, Callable[[BatchStatistics], Array]] = {
    "valid": lambda batch: get_namespace(batch.evidence).isfinite(batch.opinion.strength),
    "prediction": lambda batch: cast_array(batch.top_evidence[0], "int32"),
    "confidence": lambda batch: batch.opinion.compute_probability(batch.top_evidence[1]),
    "probabilities": lambda batch: batch.opinion.probabilities,
    "correct": lambda batch: losses.is_correct(batch.top_evidence[0], batch.labels),
}

_TOP_CLASS_FORMULAS: dict[str, Callable[[BatchStatistics], Array]] = {
    "confidence": lambda batch: batch.p.probabilities[:, 1],
    "confidence_complement": lambda batch: batch.p.probabilities[:, 0],
    "correct": lambda batch: batch.labels == 1,
}


def _reduce_multilabel(name: str, values: Array, output_count: int) -> Array:
    """Reduce per-output values of a multi-label model to those of the product distribution."""
    xp, values = get_namespace(values), values.reshape(-1, output_count, *values.shape[1:])
    if name in PREDICTION_COLUMNS:
        return values
    if values.dtype == xp.bool:
        return values.any(axis=1) if name == "flipped" else values.all(axis=1)
    if name == "confidence_complement":
        return abs(xp.expm1(sum_classes(xp.log1p(-values))))
    return values.prod(axis=1) if name == "confidence" else values.sum(axis=1)
