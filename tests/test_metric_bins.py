"""The bin count of the calibration metrics, and the metrics of top-class predictions."""

import numpy as np
import pytest

from uqcli.metrics.calibration import compute_ece, compute_reliability_curve
from uqcli.metrics.quality import compute_intervals, compute_prediction_metrics

CONFIDENCES = np.array([0.25, 0.5, 0.75, 1.0])
CORRECT = np.array([True, False, True, False])
COLUMNS = {"correct": CORRECT, "confidence": CONFIDENCES}


@pytest.mark.parametrize(("bin_count", "expected"), [(1, 0.125), (2, 0.25), (4, 0.625)])
def test_ece_uses_right_closed_bins(bin_count, expected):
    assert compute_ece(CONFIDENCES, CORRECT, bin_count) == expected


def test_reliability_curve_has_one_entry_per_bin():
    assert compute_reliability_curve(CONFIDENCES, CORRECT, bin_count=2) == {
        "low": [0, 0.5],
        "high": [0.5, 1],
        "rows": [2, 2],
        "confidence": [0.375, 0.875],
        "accuracy": [0.5, 0.5],
    }


def test_default_bin_count_is_15(rng):
    confidences, correct = rng.random(200), rng.random(200) < 0.5
    assert len(compute_reliability_curve(confidences, correct)["rows"]) == 15
    assert compute_ece(confidences, correct) == compute_ece(confidences, correct, 15)


def test_top_class_columns_give_accuracy_and_ece():
    assert compute_prediction_metrics(COLUMNS, bin_count=2) == {"accuracy": 0.5, "ece": 0.25}


@pytest.mark.parametrize(("bin_count", "expected"), [(1, 0.125), (4, 0.625)])
def test_bootstrap_interval_uses_bin_count(bin_count, expected):
    columns = {name: np.tile(values, 500) for name, values in COLUMNS.items()}
    uncertainties = {"confidence": -columns["confidence"], "correct": columns["correct"]}
    intervals = compute_intervals(columns, uncertainties, {}, 100, 1, bin_count)
    low, high = intervals["intervals.ece.low"], intervals["intervals.ece.high"]
    assert expected - 0.05 < low < expected < high < expected + 0.05
