"""Percentile bootstrap confidence intervals of metrics."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from uqcli.config.types import Columns
from uqcli.runtime.progress import track_progress

_TAIL_PROBABILITY = 0.025


def compute_bootstrap_intervals(
    compute_metrics: Callable[..., Mapping[str, float]],
    samples: Sequence[Columns],
    resample_count: int,
    thread_count: int,
) -> dict[str, float]:
    """Return the 95% `intervals.NAME.low` and `.high` of each of `compute_metrics(*samples)`.

    The samples are resampled independently. Resamples in which a metric is NaN are ignored for it.
    """
    # Sorting makes the intervals independent of the row order.
    sorted_samples = [_sort_rows(sample) for sample in samples]

    def evaluate_resample(seed: int) -> Mapping[str, float]:
        generator = np.random.default_rng(seed)
        return compute_metrics(*(_resample_rows(sample, generator) for sample in sorted_samples))

    results: list[Mapping[str, float]] = []
    pool = ThreadPoolExecutor(thread_count)
    try:
        with track_progress("Resampling", resample_count) as report_progress:
            for result in pool.map(evaluate_resample, range(resample_count)):
                results.append(result)
                report_progress(len(results))
    finally:
        pool.shutdown(cancel_futures=True)

    bounds = {}
    for name in results[0]:
        values = sorted(result[name] for result in results if not math.isnan(result[name]))
        tail_count = int(_TAIL_PROBABILITY * len(values))
        bounds[f"intervals.{name}.low"] = values[tail_count] if values else math.nan
        bounds[f"intervals.{name}.high"] = values[-1 - tail_count] if values else math.nan
    return bounds


def _sort_rows(columns: Columns) -> Columns:
    row_indices = np.lexsort(list(columns.values())) if columns else None
    return {name: values[row_indices] for name, values in columns.items()}


def _resample_rows(columns: Columns, generator: np.random.Generator) -> Columns:
    row_count = len(next(iter(columns.values()), ()))
    row_indices = np.sort(generator.integers(max(1, row_count), size=row_count))
    return {name: values[row_indices] for name, values in columns.items()}
