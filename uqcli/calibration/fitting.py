"""Temperature scaling and the conformal threshold, fitted to labeled rows."""

import math
from collections.abc import Callable

import numpy as np

MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-3, 1e3
_TOLERANCE, _MAX_STEP_COUNT = 1e-4, 60


def fit_temperature(compute_derivatives: Callable[[float], tuple[float, float]]) -> float:
    """Return the temperature with the lowest NLL, given two derivatives by 1 / temperature.

    The NLL is convex in that factor, so Newton's method within a shrinking bracket converges.
    """
    low, factor, high = 1 / MAX_TEMPERATURE, 1.0, 1 / MIN_TEMPERATURE
    for _ in range(_MAX_STEP_COUNT):
        slope, curvature = compute_derivatives(1 / factor)
        if slope == 0:
            break
        low, high = (low, factor) if slope > 0 else (factor, high)
        # In the factor's logarithm, a step cannot overshoot to below 0.
        step = -slope / (curvature * factor) if curvature > 0 else math.inf
        previous, factor = factor, factor * math.exp(max(-3.0, min(step, 3.0)))
        if not low < factor < high:
            factor = math.sqrt(low * high)
        if abs(factor / previous - 1) < _TOLERANCE:
            break
    return 1.0 if abs(factor - 1) < _TOLERANCE else 1 / factor


def fit_conformal_threshold(nonconformity: np.ndarray, alpha: float) -> float:
    """Return the threshold that a new row stays within with probability at least 1 - alpha."""
    rank = math.ceil((len(nonconformity) + 1) * (1 - alpha) * (1 - 1e-12))
    if rank > len(nonconformity):
        return math.inf
    return float(np.partition(nonconformity, rank - 1)[rank - 1])
