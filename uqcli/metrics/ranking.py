"""Metrics of how a score ranks positive above negative rows. Ties are averaged over all orders."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

ERROR_METRICS = ("error_auroc", "aurc", "augrc")
OOD_METRICS = ("ood_auroc", "ood_aupr", "ood_aupr_in", "ood_fpr95")
_CURVE_POINT_COUNT = 100


def compute_coverage_threshold(sorted_values: np.ndarray, coverage: float) -> float:
    """Return the lowest threshold that at least the fraction `coverage` of values do not exceed."""
    return float(sorted_values[max(1, math.ceil(coverage * len(sorted_values) * (1 - 1e-12))) - 1])


class Ranking:
    """The scores of negative rows, which should be low, and of positive rows, which should be high.

    All metrics and curves derive from the counts of scores below and up to each positive.
    """

    def __init__(self, negatives: np.ndarray, positives: np.ndarray) -> None:
        self._negatives, self._positives = np.sort(negatives), np.sort(positives)
        self._row_count = len(negatives) + len(positives)
        self.has_both_classes = bool(len(negatives) and len(positives))

    @cached_property
    def _counts(self) -> list[np.ndarray]:
        """Per positive, the counts of negatives below and up to it, and then those of positives."""
        return [
            scores.searchsorted(self._positives, side)
            for scores in (self._negatives, self._positives)
            for side in ("left", "right")
        ]

    @cached_property
    def _rank_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Per positive, the counts of all rows below it and up to it."""
        negatives_below, negatives_up_to, positives_below, positives_up_to = self._counts
        return negatives_below + positives_below, negatives_up_to + positives_up_to

    def compute_auroc(self) -> float:
        """Return the probability that a positive scores higher than a negative."""
        if not self.has_both_classes:
            return math.nan
        below, up_to, *_ = self._counts
        return int(below.sum() + up_to.sum()) / (2 * len(self._negatives) * len(self._positives))

    def compute_average_precision(self) -> float:
        """Return the mean precision, with each positive's score as the threshold."""
        negatives_below, _, positives_below, _ = self._counts
        true_positives = len(self._positives) - positives_below
        predicted_positives = true_positives + len(self._negatives) - negatives_below
        return float((true_positives / predicted_positives).mean())

    def compute_false_negative_rate(self, specificity: float) -> float:
        """Return the fraction of positives accepted by the lowest threshold with `specificity`."""
        threshold = compute_coverage_threshold(self._negatives, specificity)
        return float((self._positives <= np.float64(threshold)).mean())

    def compute_aurc(self) -> float:
        """Return the area under the risk-coverage curve: the mean risk of the k lowest rows."""
        if not len(self._positives):
            return 0.0
        # A positive of rank j adds H(n) - H(j - 1), and a tie averages that over (first, last].
        first, last = self._rank_bounds
        harmonic = np.concatenate([[0], np.cumsum(1 / np.arange(1, self._row_count + 1))])
        tie_means = harmonic[last] - 1 + first * (harmonic[last] - harmonic[first]) / (last - first)
        return float((harmonic[-1] - tie_means).sum()) / self._row_count

    def compute_augrc(self) -> float:
        """Return the area under the generalized risk-coverage curve (Traub et al., 2024)."""
        first, last = self._rank_bounds
        return float((self._row_count - (first + last) / 2).sum()) / self._row_count**2

    def compute_roc_curve(self) -> dict[str, list[float]]:
        """Return ROC points at evenly spaced ranks of the negatives and of the positives."""
        classes, size = (self._negatives, self._positives), _CURVE_POINT_COUNT // 2
        samples = [scores[np.linspace(0, len(scores) - 1, size, dtype=int)] for scores in classes]
        thresholds = np.unique(np.concatenate(samples))
        counts_above = [
            len(scores)
            - np.append(scores.searchsorted(thresholds, "right"), scores.searchsorted(thresholds))
            for scores in classes
        ]
        rates = np.unique(np.column_stack(counts_above), axis=0) / list(map(len, classes))
        return {"fpr": rates[:, 0].tolist(), "tpr": rates[:, 1].tolist()}

    def compute_risk_coverage_curve(self) -> dict[str, list[float]]:
        """Return the fraction of positives among the accepted rows, by the fraction accepted."""
        sizes = np.unique(np.ceil(np.linspace(0, self._row_count, _CURVE_POINT_COUNT + 1)[1:]))
        _, _, below, up_to = self._counts
        distinct_indices = np.flatnonzero(np.diff(below, prepend=-1))
        ranks = np.column_stack(self._rank_bounds)[distinct_indices].ravel()
        counts = np.column_stack([below, up_to])[distinct_indices].ravel()
        risks = np.interp(sizes, np.append(0, ranks), np.append(0, counts)) / sizes
        return {"coverage": (sizes / self._row_count).tolist(), "risk": risks.tolist()}


def compute_error_metrics(errors: Ranking) -> dict[str, float]:
    """Return `ERROR_METRICS`, from a ranking whose positives are the misclassified rows."""
    values = (errors.compute_auroc(), errors.compute_aurc(), errors.compute_augrc())
    return dict(zip(ERROR_METRICS, values, strict=True))


def compute_ood_metrics(ood: Ranking, in_distribution: Ranking) -> dict[str, float]:
    """Return `OOD_METRICS`. Each ranking has the rows that it is named after as its positives."""
    precisions = (ood.compute_average_precision(), in_distribution.compute_average_precision())
    values = (ood.compute_auroc(), *precisions, ood.compute_false_negative_rate(0.95))
    return dict(zip(OOD_METRICS, values, strict=True))


def compute_rejection_curve(
    scores: np.ndarray, reference: np.ndarray, quantiles: Sequence[float], **columns: np.ndarray
) -> dict[str, list[float]]:
    """Per quantile of `reference`, return the accepted fraction and its means of `columns`."""
    reference = np.sort(reference)
    thresholds = [compute_coverage_threshold(reference, quantile) for quantile in quantiles]
    threshold_indices = np.array(thresholds, reference.dtype).searchsorted(scores)

    def sum_accepted(values: np.ndarray | None) -> np.ndarray:
        return np.bincount(threshold_indices, values, len(thresholds) + 1)[:-1].cumsum()

    counts = sum_accepted(None)
    with np.errstate(invalid="ignore"):
        means = {name: (sum_accepted(values) / counts).tolist() for name, values in columns.items()}
    return {"quantile": list(quantiles), "kept": (counts / len(scores)).tolist(), **means}
