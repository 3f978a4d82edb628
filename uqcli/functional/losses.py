"""Per-row losses. Labels are class indices, (rows,), or distributions, (rows, classes)."""

from uqcli.functional.arrays import (
    Array,
    dot,
    gather_class,
    get_namespace,
    log1p,
    sum_weighted_classes,
    sum_without_top,
)
from uqcli.functional.softmax import Softmax


def is_correct(predictions: Array, labels: Array) -> Array:
    """Return whether each prediction equals the label, or is a mode of the label distribution."""
    if labels.ndim == 1:
        return predictions == labels
    return gather_labels(labels, predictions) == get_namespace(labels).amax(labels, -1)


def gather_labels(values: Array, labels: Array) -> Array:
    """Return each row's value at its label, or its expectation under the label distribution."""
    if labels.ndim == 1:
        return gather_class(values[None], labels)[0]
    return sum_weighted_classes(labels, values)


def compute_nll(p: Softmax, labels: Array) -> Array:
    """Return the negative log-likelihood (NLL), which is infinite only if the label is masked."""
    return log1p(p.tail_sum) - gather_labels(p.log_weights, labels)


def compute_brier_score(p: Softmax, labels: Array) -> Array:
    """Return the squared distance to the one-hot label, summed over the classes."""
    xp, total = get_namespace(p.tail_sum), 1 + p.tail_sum
    tail_squares = sum_without_top(p.weights * p.weights, p.top_class)
    score = (1 + tail_squares) / total**2 - 2 * gather_labels(p.weights, labels) / total + 1
    if labels.ndim > 1:
        return score.clip(min=0)
    return xp.where(p.top_class == labels, (p.tail_sum**2 + tail_squares) / total**2, score)


def compute_label_entropy(labels: Array) -> Array:
    """Return the entropy of each label distribution, which is the irreducible part of the NLL."""
    return -sum_weighted_classes(labels, get_namespace(labels).log(labels))


def compute_nll_derivatives(log_weights: Array, p: Softmax, labels: Array) -> tuple[Array, Array]:
    """Return the NLL's first and second derivative in beta, at p = softmax(beta * log_weights)."""
    xp = get_namespace(log_weights)
    mean = sum_weighted_classes(p.weights, log_weights) * p.confidence
    # Masked classes have zero weight at any temperature, and their squares must be finite.
    clipped = log_weights.clip(min=-1e15)
    variance = dot(p.weights * clipped, clipped) * p.confidence - mean**2
    slope = mean - gather_labels(log_weights, labels)
    # A label of probability 0 has an infinite NLL at every temperature, so its row is excluded.
    is_finite = xp.isfinite(slope)
    return xp.where(is_finite, slope, 0), xp.where(is_finite, variance, 0)
