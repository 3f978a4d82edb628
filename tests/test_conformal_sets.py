"""Conformal prediction sets always contain the predicted class, and keep their coverage."""

import numpy as np
import pytest
from executors import compute_columns, parametrize_executor
from scipy.special import softmax

import uqcli
from uqcli.functional.conformal import ConformalRule

pytestmark = pytest.mark.parametrize("method", ["lac", "aps"])


def sample_predictions(rng, row_count, scale):
    """Return logits, and labels sampled from their softmax. Accuracy increases with `scale`."""
    logits = scale * rng.normal(size=(row_count, 10))
    return logits.astype(np.float32), (logits + rng.gumbel(size=logits.shape)).argmax(-1)


def select_classes(sets, class_indices):
    return sets[np.arange(len(sets)), class_indices]


@parametrize_executor
@pytest.mark.parametrize("threshold", [0.0, 0.01, 1.0])
def test_set_contains_predicted_class_at_any_threshold(executor, rng, method, threshold):
    logits = rng.normal(size=(3, 200, 10)).astype(np.float32)
    rule = ConformalRule(method, threshold)
    columns = compute_columns(
        executor, ["prediction", "prediction_set"], logits, conformal_rule=rule
    )
    assert select_classes(columns["prediction_set"], columns["prediction"]).all()


@parametrize_executor
def test_predicted_class_has_zero_nonconformity(executor, rng, method):
    logits, labels = sample_predictions(rng, 200, scale=2)
    rule = ConformalRule(method, np.inf)
    columns = compute_columns(
        executor, ["nonconformity"], logits[None], labels=labels, conformal_rule=rule
    )
    np.testing.assert_array_equal(columns["nonconformity"] == 0, logits.argmax(-1) == labels)


@parametrize_executor
def test_set_contains_prediction_when_mean_evidence_rounds_to_a_tie(executor, method):
    evidence = np.float32([[[4, 4, 0]], [[4, np.nextafter(np.float32(4), 5), 0]]])
    options = {
        "kind": "evidence",
        "combine": "evidence",
        "conformal_rule": ConformalRule(method, 0),
    }
    columns = compute_columns(executor, ["prediction", "prediction_set"], evidence, **options)
    assert columns["prediction"].tolist() == [0]
    assert columns["prediction_set"].tolist() == [[True, True, False]]


@pytest.mark.parametrize("scale", [100, 0.1], ids=["in-distribution", "out-of-distribution"])
def test_accurate_model_has_no_empty_sets(rng, method, scale):
    calibration = uqcli.calibrate(*sample_predictions(rng, 2000, scale=100), method=method)
    logits, _ = sample_predictions(rng, 2000, scale)
    rows = uqcli.score(logits, calibration=calibration).rows
    assert select_classes(rows["prediction_set"], rows["prediction"]).all()


def test_coverage_is_tight_when_accuracy_is_below_the_nominal_level(rng, method):
    calibration = uqcli.calibrate(*sample_predictions(rng, 20_000, 5), alpha=0.15, method=method)
    metrics = uqcli.score(*sample_predictions(rng, 20_000, 5), calibration=calibration).metrics
    assert metrics["accuracy"] < 0.84
    assert metrics["coverage"] == pytest.approx(0.85, abs=0.01)


def test_threshold_applies_unchanged_to_other_classes(rng, method):
    logits, _ = sample_predictions(rng, 200, scale=1)
    p = softmax(logits.astype(float), -1)
    mass = p if method == "lac" else (p[:, None] * (p[:, None] <= p[..., None])).sum(-1)
    calibration = uqcli.calibrate(*sample_predictions(rng, 500, scale=1), alpha=0.5, method=method)
    expected = (-np.log(mass) <= calibration.conformal_rule.threshold) | (
        p == p.max(-1, keepdims=True)
    )
    actual = uqcli.score(logits, calibration=calibration).rows["prediction_set"]
    np.testing.assert_array_equal(actual, expected)
