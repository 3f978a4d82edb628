"""Uncertainty measures of the Dirichlet distribution with alpha = evidence + 1."""

from functools import cached_property

from uqcli.functional.arrays import Array, cast_array, dot, get_namespace, log1p, sum_classes

_OVERFLOW_SCALE = 2.0**-32
_EPSILON = 1e-300
_DIGAMMA_STEP_COUNT = 6
# B(2n) / 2n, for the Bernoulli numbers B.
_DIGAMMA_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)


class Opinion:
    """A subjective-logic opinion of (..., classes) evidence: beliefs and vacuity that sum to 1."""

    def __init__(self, evidence: Array) -> None:
        self._evidence, self._prior = evidence, 1.0
        total = sum_classes(evidence)
        if get_namespace(total).isinf(total).any():
            self._evidence, self._prior = evidence * _OVERFLOW_SCALE, _OVERFLOW_SCALE
            total = sum_classes(self._evidence)
        self._prior_strength = evidence.shape[-1] * self._prior
        self.strength = total + self._prior_strength
        """S, the sum of alpha. It is scaled down with the evidence and prior if it overflows."""

    @property
    def vacuity(self) -> Array:
        """K / S: 1 without evidence, tending to 0 as the evidence increases."""
        return self._prior_strength / self.strength

    @cached_property
    def beliefs(self) -> Array:
        """evidence / S."""
        return self._evidence / self.strength[..., None]

    @property
    def probabilities(self) -> Array:
        """alpha / S, the mean of the Dirichlet distribution."""
        probabilities = self._evidence + self._prior
        probabilities /= self.strength[..., None]
        return probabilities

    def compute_probability(self, evidence: Array) -> Array:
        """Return, per row, the probability of a class with the specified `evidence`."""
        return (evidence * self._prior + self._prior) / self.strength


def compute_dissonance(beliefs: Array) -> Array:
    """Return the dissonance of `beliefs` (Jøsang, Cho and Chen, 2018), in float64.

    Each belief is multiplied by the belief-weighted mean of its balance, 2 min(a, b) / (a + b),
    with the other beliefs. Time is quadratic in the class count, and memory is linear.
    """
    xp, beliefs = get_namespace(beliefs), cast_array(beliefs, "float64")
    others, total = 1 * beliefs, 0
    for class_index in range(beliefs.shape[-1]):
        belief = beliefs[..., class_index]
        others[..., class_index] = 0
        half_balance = xp.minimum(others, belief[..., None])
        half_balance /= others + (belief[..., None] + _EPSILON)
        total += 2 * belief * dot(others, half_balance) / (sum_classes(others) + _EPSILON)
        others[..., class_index] = belief
    return total


def compute_mutual_information(evidence: Array) -> Array:
    """Return the entropy of the Dirichlet mean minus the expected entropy, in float64.

    This equals (sum of h(alpha) - h(S)) / S for h(x) = x (digamma(x + 1) - ln x). Since h is in
    [0.42, 0.5], there is no cancellation for any magnitude of evidence.
    """
    alpha = cast_array(evidence, "float64") + 1
    strength = sum_classes(alpha)
    return (sum_classes(_compute_digamma_term(alpha)) - _compute_digamma_term(strength)) / strength


def _compute_digamma_term(x: Array) -> Array:
    """Return x (digamma(x + 1) - ln x) for x >= 1, by recurrence and an asymptotic series."""
    inverse = 1 / (x + _DIGAMMA_STEP_COUNT)
    square, series = inverse * inverse, 0.0
    for coefficient in reversed(_DIGAMMA_SERIES):
        series = (series + coefficient) * square
    total = log1p(_DIGAMMA_STEP_COUNT / x) - inverse / 2 - series
    for step in range(1, _DIGAMMA_STEP_COUNT):
        total -= 1 / (x + step)
    return x * total
