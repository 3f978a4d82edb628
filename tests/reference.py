"""Reference implementations of the scores, independent of `uqcli`."""

import math
from copy import deepcopy
from functools import cache, wraps

import numpy as np
from mpmath import mp, mpf
from scipy.special import logsumexp, rel_entr, softmax

mp.dps = 70


def _cache_by_value(function):
    """Memoize `function` by array contents, so that all executors reuse one mpmath result."""
    results = {}

    def build_key(argument):
        if callable(argument):
            return argument
        array = np.asarray(argument, np.float64)
        return array.shape, array.tobytes()

    @wraps(function)
    def get_result(*arguments):
        key = tuple(map(build_key, arguments))
        if key not in results:
            results[key] = function(*arguments)
        # Callers may mutate the result.
        return deepcopy(results[key])

    return get_result


def _compute_log_sum_exp(row):
    exp = cache(mp.exp)
    return mp.log(mp.fsum(exp(value) for value in row if value != -mp.inf))


def _convert_to_mpf(values):
    return np.vectorize(mpf, otypes=[object])(np.asarray(values, np.float64))


@_cache_by_value
def compute_exact_bi(z, convert_to_logit=None, /):
    """Compute the Bregman information of `z` (members, rows, classes) with 70 digits."""
    z = _convert_to_mpf(z)
    if convert_to_logit is not None:
        z = np.frompyfunc(convert_to_logit, 1, 1)(z)
    member_terms = (mp.fsum(map(_compute_log_sum_exp, row)) / len(z) for row in z.swapaxes(0, 1))
    centroid_terms = map(_compute_log_sum_exp, z.sum(axis=0) / len(z))
    terms = zip(member_terms, centroid_terms, strict=True)
    return np.array([float(member_term - centroid_term) for member_term, centroid_term in terms])


@_cache_by_value
def compute_exact_divergence(a, b, /):
    """Compute the KL divergence of logits `a` and `b` (rows, classes) with 70 digits."""

    def compute_row_divergence(a, b):
        if any(x != -mp.inf and y == -mp.inf for x, y in zip(a, b, strict=True)):
            return math.inf
        log_normalizer_a = _compute_log_sum_exp(a)
        log_normalizer_b = _compute_log_sum_exp(b)
        exp = cache(mp.exp)
        log_probability_pairs = [
            (x - log_normalizer_a, y - log_normalizer_b)
            for x, y in zip(a, b, strict=True)
            if x != -mp.inf
        ]
        terms = (exp(log_p) * (log_p - log_q) for log_p, log_q in log_probability_pairs)
        return float(mp.fsum(terms))

    row_pairs = zip(_convert_to_mpf(a), _convert_to_mpf(b), strict=True)
    return np.array([compute_row_divergence(*row_pair) for row_pair in row_pairs])


def compute_scipy_bi(z):
    """Compute the Bregman information of `z` in float64, with an absolute error near 1e-15."""
    z = np.asarray(z, np.float64)
    return logsumexp(z, axis=-1).mean(axis=0) - logsumexp(z.mean(axis=0), axis=-1)


def compute_scipy_divergence(a, b):
    """Compute the KL divergence of logits `a` and `b` in float64."""
    p, q = (softmax(np.asarray(logits, np.float64), axis=-1) for logits in (a, b))
    return rel_entr(p, q).sum(axis=-1)


def assert_exact(actual, expected, rtol=1e-4):
    """Assert that `actual` is nonnegative and within `rtol` of `expected` (docs/accuracy.md)."""
    assert (np.asarray(actual) >= 0).all()
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=1e-30, equal_nan=False)


@_cache_by_value
def compute_exact_scores(z, /):
    """Compute the scores of logits `z` (members, rows, classes) by definition, with 70 digits."""

    def compute_probabilities(row):
        log_normalizer = _compute_log_sum_exp(row)
        return [mp.exp(value - log_normalizer) for value in row]

    def compute_entropy(p):
        return -mp.fsum(x * mp.log(x) for x in p if x)

    def compute_row_scores(member_logits):
        member_count = len(member_logits)
        member_probabilities = list(map(compute_probabilities, member_logits))
        mean_logits = member_logits.sum(axis=0) / member_count
        top_1, top_2 = sorted(compute_probabilities(mean_logits), reverse=True)[:2]
        total_entropy = compute_entropy(np.sum(member_probabilities, axis=0) / member_count)
        expected_entropy = mp.fsum(map(compute_entropy, member_probabilities)) / member_count
        return {
            "confidence": top_1,
            "confidence_complement": 1 - top_1,
            "margin": top_1 - top_2,
            "margin_complement": 1 - top_1 + top_2,
            "entropy": total_entropy,
            "expected_entropy": expected_entropy,
            "mutual_information": total_entropy - expected_entropy,
            "energy": -_compute_log_sum_exp(mean_logits),
        }

    rows = list(map(compute_row_scores, _convert_to_mpf(z).swapaxes(0, 1)))
    return {name: np.array([float(row[name]) for row in rows]) for name in rows[0]}
