"""Summary statistics, histograms and top-k selection of score columns."""

import math

import numpy as np
import pytest

from uqcli.engine.top_k import TopRows
from uqcli.metrics.distribution import Distribution


def generate_scores(seed):
    rng = np.random.default_rng(seed)
    row_count = rng.choice([1, 2, 3, 21, 1000, 300_000])
    scores = rng.random(row_count) ** rng.choice([0.001, 1, 30]) * 10.0 ** rng.integers(-20, 20)
    if seed % 3 == 0:
        scores = rng.choice([0, *scores[:4]], row_count)
    return scores.astype(rng.choice(["float32", "float64"]))


@pytest.mark.parametrize("seed", range(40))
def test_summary_matches_numpy_and_histogram_counts_every_row(seed):
    scores = generate_scores(seed)
    distribution, float64_scores = Distribution(scores.copy()), scores.astype(float)
    expected = [
        float64_scores.mean(),
        float64_scores.std() / math.sqrt(len(scores) - 1) if len(scores) > 1 else math.nan,
        float64_scores.std(),
        *np.percentile(float64_scores, [0, 50, 90, 95, 99, 99.9, 100]),
        0,
    ]
    actual = list(distribution.compute_summary().values())
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-15 * float64_scores.mean())

    bins = distribution.compute_histogram()
    assert len(bins) <= 10
    assert sum(entry.row_count for entry in bins) == len(scores)
    for low, high, row_count in bins:
        assert (
            row_count == ((scores >= low) & (scores < high) if low < high else scores == low).sum()
        )


def test_infinite_rows_are_included_in_every_statistic():
    distribution = Distribution(np.array([*range(19), math.inf, math.inf]))
    summary = distribution.compute_summary()
    assert [summary[name] for name in ("p50", "p90", "infinite_rows")] == [10, 18, 2]
    assert [summary[name] for name in ("p95", "p99", "max", "mean")] == [math.inf] * 4
    assert distribution.compute_histogram()[-1] == (math.inf, math.inf, 2)
    assert Distribution(np.array([math.inf])).compute_histogram() == [(math.inf, math.inf, 1)]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("top_count", [0, 1, 5, 2000])
def test_top_rows_match_stable_sort(seed, top_count):
    scores, top_rows = generate_scores(seed), TopRows("score", top_count)
    for start in range(0, len(scores), 700):
        top_rows.add_block(start, {"score": scores[start : start + 700]})
    expected = np.argsort(-scores, kind="stable")[:top_count]
    np.testing.assert_array_equal(top_rows.select_columns().get("row", []), expected)
