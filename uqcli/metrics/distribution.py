"""Summary statistics and the histogram of one score."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_PERMILLES = {"p50": 500, "p90": 900, "p95": 950, "p99": 990, "p999": 999}
STATISTICS = ("mean", "standard_error", "std", "min", *_PERMILLES, "max", "infinite_rows")

_MAX_BIN_COUNT = 9
_CHUNK_SIZE = 1 << 17


class Bin(NamedTuple):
    """The rows with low <= score < high, or with score == low if low equals high."""

    low: float
    high: float
    row_count: int


class Distribution:
    """The empirical distribution of `scores`, which may be +inf and are reordered in place.

    `cluster_starts` are the first indices of runs of dependent scores, such as a window's tokens.
    """

    def __init__(self, scores: np.ndarray, cluster_starts: np.ndarray | None = None) -> None:
        self._clustered_error = (
            None if cluster_starts is None else _compute_clustered_error(scores, cluster_starts)
        )
        self._scores, self._percentiles = scores, _compute_percentiles(scores)
        self._finite_count, self._max_finite = len(scores), self._percentiles["max"]
        if self._max_finite == math.inf:
            (self._finite_count,) = self._count_below([math.inf])
            self._max_finite = float(scores.max(where=scores < math.inf, initial=-math.inf))
        self._infinite_count = len(scores) - self._finite_count

    def compute_summary(self) -> dict[str, float]:
        """Return all `STATISTICS`. Infinite scores are included, so that gates detect them."""
        mean, std = (math.inf, math.nan) if self._infinite_count else self._compute_moments()
        if (error := self._clustered_error) is None:
            error = std / math.sqrt(len(self._scores) - 1) if len(self._scores) > 1 else math.nan
        values = (mean, error, std, *self._percentiles.values(), self._infinite_count)
        return dict(zip(STATISTICS, values, strict=True))

    def compute_histogram(self, upper_bound: float = math.inf) -> list[Bin]:
        """Return bins with round edges: logarithmic if the scores are skewed, otherwise linear.

        A bin that ends at the score's `upper_bound` is closed on the right.
        """
        minimum, maximum = self._percentiles["min"], self._max_finite
        bins = [Bin(minimum, maximum, self._finite_count)] if minimum == maximum else []
        if minimum < maximum:
            is_skewed = minimum >= 0 and self._percentiles["p50"] < maximum / 20
            # The last edge must exceed the maximum, even after rounding to float32.
            end = maximum + abs(maximum) * 1e-6
            if maximum <= upper_bound:
                end = min(end, upper_bound * (1 - 1e-9))
            compute_edges = _compute_log_edges if is_skewed else _compute_linear_edges
            edges = compute_edges(min(minimum, end), end)
            counts = np.diff([0, *self._count_below(edges[1:-1]), self._finite_count]).tolist()
            bins = list(map(Bin, edges[:-1], edges[1:], counts, strict=True))
        if self._infinite_count:
            bins.append(Bin(math.inf, math.inf, self._infinite_count))
        return bins

    def _compute_moments(self) -> tuple[float, float]:
        """Return the mean and population standard deviation in float64, without a full copy."""
        row_count, median = len(self._scores), self._percentiles["p50"]
        scale = max(1.0, self._max_finite, -self._percentiles["min"])
        total = square_sum = 0.0
        for chunk in self._iterate_chunks():
            deviations = np.subtract(chunk, median, dtype=np.float64)
            deviations *= 1 / scale
            total += float(deviations.sum())
            square_sum += float(np.square(deviations, out=deviations).sum())
        # The median is within one standard deviation of the mean, which limits the cancellation.
        offset = total / row_count
        variance = max(0.0, square_sum / row_count - offset**2)
        return median + offset * scale, math.sqrt(variance) * scale

    def _count_below(self, edges: list[float]) -> list[int]:
        chunks = self._iterate_chunks()
        counts = [[np.count_nonzero(chunk < edge) for edge in edges] for chunk in chunks]
        return [int(total) for total in np.sum(counts, axis=0)]

    def _iterate_chunks(self) -> Iterator[np.ndarray]:
        for start in range(0, len(self._scores), _CHUNK_SIZE):
            yield self._scores[start : start + _CHUNK_SIZE]


@np.errstate(invalid="ignore")
def _compute_clustered_error(scores: np.ndarray, starts: np.ndarray) -> float:
    """Return the cluster-robust standard error of the mean, with the G / (G - 1) correction."""
    if len(starts) < 2:
        return math.nan
    sums = np.add.reduceat(scores, starts, dtype=np.float64)
    residuals = sums - np.diff(starts, append=len(scores)) * (sums.sum() / len(scores))
    return math.sqrt(np.square(residuals).sum() * len(starts) / (len(starts) - 1)) / len(scores)


def _compute_percentiles(scores: np.ndarray) -> dict[str, float]:
    """Match `np.percentile`, which is ten times slower and returns NaN next to an infinity."""
    percentiles, start = {"min": float(scores.min())}, 0
    for name, permille in _PERMILLES.items():
        index, thousandths = divmod(permille * (len(scores) - 1), 1000)
        # After a partition, the next one needs only the scores from `index` on.
        scores[start:].partition(index - start)
        start, value = index, float(scores[index])
        if thousandths and value < math.inf:
            value += (float(scores[index + 1 :].min()) - value) * thousandths / 1000
        percentiles[name] = value
    return percentiles | {"max": float(scores[start:].max())}


def _compute_log_edges(minimum: float, maximum: float) -> list[float]:
    last_exponent = math.floor(math.log10(maximum)) + 1
    first_exponent = math.floor(math.log10(minimum)) if minimum > 0 else -math.inf
    exponents = range(int(max(first_exponent, last_exponent - _MAX_BIN_COUNT)), last_exponent + 1)
    edges = [float(f"1e{exponent}") for exponent in exponents]
    return edges if first_exponent == exponents[0] else [0.0, *edges[1:]]


def _compute_linear_edges(minimum: float, maximum: float) -> list[float]:
    # Reports show four significant digits, so closer edges would be indistinguishable.
    min_width = max((maximum - minimum) / (_MAX_BIN_COUNT - 1), abs(maximum) / 1000, 1e-300)
    exponent = math.floor(math.log10(min_width))
    mantissa = next(factor for factor in (1, 2, 5, 10) if factor * 10.0**exponent >= min_width)
    width = mantissa * 10.0**exponent
    multiples = range(math.floor(minimum / width), math.floor(maximum / width) + 2)
    return [float(f"{multiple * mantissa}e{exponent}") for multiple in multiples]
