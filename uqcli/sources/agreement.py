"""Tests of the agreement between labels and predictions, which expose a wrong label coding."""

import math

import numpy as np

from uqcli.sources.labels import factorize_labels
from uqcli.sources.model_outputs import ModelOutputs

_MAX_SAMPLE_ROW_COUNT, _MAX_SAMPLE_VALUE_COUNT = 2_000, 1 << 20


def are_equivalent(a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether a one-to-one mapping of values turns `a` into `b`."""
    if a.size != b.size:
        is_one_hot = a.ndim != b.ndim and a.dtype.kind in "biuf" and b.dtype.kind in "biuf"
        a, b = sorted((a, b), key=np.ndim)
        return is_one_hot and b.shape[:-1] == a.shape and are_equivalent(a, b.argmax(axis=-1))
    (a_values, a_indices), (b_values, b_indices) = map(factorize_labels, (a.ravel(), b.ravel()))
    pair_count = len(np.unique(a_indices * len(b_values) + b_indices))
    return pair_count == len(a_values) == len(b_values)


def is_agreement_significant(a: np.ndarray, b: np.ndarray, p_value: float) -> bool:
    """Return whether class indices agree more often than independent ones, by a Chernoff bound."""
    class_count = max(a.max(), b.max()) + 1
    chance = (
        np.bincount(a, minlength=class_count) @ np.bincount(b, minlength=class_count) / len(a) ** 2
    )
    rate = (a == b).mean()
    if rate <= chance:
        return False
    pairs = (rate, chance), (1 - rate, 1 - chance)
    divergence = sum(p * math.log(p / q) for p, q in pairs if p > 0)
    return bool(len(a) * divergence > -math.log(p_value))


@np.errstate(all="ignore")
def is_better_coding(model: ModelOutputs, labels: np.ndarray, alternative: np.ndarray) -> bool:
    """Return whether the first member predicts `alternative` far better than `labels`."""
    count = min(
        len(labels), _MAX_SAMPLE_ROW_COUNT, 1 + _MAX_SAMPLE_VALUE_COUNT // model.class_count
    )
    indices = np.linspace(0, len(labels) - 1, count, dtype=int)
    block = model.select_rows(indices).read_block(0, len(indices), group_size=1)
    predictions = next(iter(block))[0].argmax(axis=-1)
    rate, alternative_rate = ((v[indices] == predictions).mean() for v in (labels, alternative))
    is_significant = is_agreement_significant(alternative[indices], predictions, p_value=1e-3)
    return bool(is_significant and alternative_rate > max(0.5, 2 * rate))
