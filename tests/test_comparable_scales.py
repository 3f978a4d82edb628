"""Baselines, calibrations and OOD inputs whose scores are on another scale than the input's."""

import math
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax

import uqcli


@pytest.mark.parametrize(
    ("arguments", "metric", "key"),
    [
        ("two.npy", "bi.mean", "members"),
        ("z.npy --floor 1e-3", "bi.mean", "floor"),
        ("z.npy --combine probs", "entropy.mean", "combine"),
        ("z.npy --predictor 0", "confidence.p50", "predictor"),
        ("z.npy --multilabel", "bi.mean", "classes|multilabel"),
        ("narrow.npy", "entropy.mean", "classes"),
    ],
)
def test_baseline_on_another_scale_is_rejected(uq, save_arrays, z, arguments, metric, key):
    save_arrays("two.npy", z[:2])
    save_arrays("narrow.npy", z[..., :3])
    Path("old.json").write_text(uq("score --json", save_arrays("z.npy", z)).stdout)
    message = uq.get_error(f"score {arguments} --baseline old.json --fail-if '{metric}>baseline'")
    assert any(f"has {name} " in message for name in key.split("|"))
    assert f"changes the scale of {metric}" in message


def test_baseline_of_another_ensemble_size_still_gates_the_predictions(labeled_logits):
    z, y = labeled_logits
    baseline = uqcli.evaluate(z[:2], y)
    rules = ["accuracy<0.9*baseline", "nll>1.1*baseline", "scores.bi.error_auroc<0.5*baseline"]
    assert uqcli.evaluate(z, y, baseline=baseline, fail_if=rules).passed
    with pytest.raises(uqcli.InputError, match="members 2"):
        uqcli.evaluate(z, y, baseline=baseline, fail_if="decomposition.bi>baseline")
    with pytest.raises(uqcli.InputError, match="bins"):
        uqcli.evaluate(z[:2], y, bins=5, baseline=baseline, fail_if="ece>baseline")


def test_region_baseline_needs_the_same_alpha(z):
    with pytest.raises(uqcli.InputError, match=r"alpha 0\.05"):
        uqcli.region(z, alpha=0.2, baseline=uqcli.region(z), fail_if="stable_rate<baseline")


def test_calibration_of_checkpoints_is_rejected_for_other_weights(uq, save_arrays, blobs):
    save_arrays("d.npz", x=blobs[0], y=blobs[1])
    a, b, c = uqcli.train_ensemble("d.npz", "e", member_count=3, epochs=1).checkpoint_paths
    uq.get_report(f"calibrate {a} {b} --dataset d.npz -o calibration.json")
    options = "--dataset d.npz --calibration calibration.json"
    Path(b).rename("renamed.safetensors")
    assert "rejected_rate" in uq.get_report(f"score renamed.safetensors {a} {options}")["metrics"]
    assert "other weights" in uq.get_error(f"score {a} {c} {options}")


@pytest.mark.parametrize("normalized_role", ["outputs", "ood"])
def test_energy_is_undefined_on_log_probabilities(labeled_logits, normalized_role):
    z, y = labeled_logits
    arguments = {"outputs": z[0], "ood": z[1]}
    arguments[normalized_role] = log_softmax(arguments[normalized_role], -1)
    report = uqcli.evaluate(labels=y, fail_if="scores.energy.ood_auroc<0.6", **arguments)
    assert math.isnan(report.metrics["scores.energy.ood_auroc"])
    assert "log-probabilities" in report.undefined["scores.energy.ood_auroc"]
    assert not report.passed
    with pytest.raises(uqcli.InputError, match="undefined on log-probabilities"):
        uqcli.evaluate(labels=y, scores="energy", **arguments)


def test_ood_rows_labeled_minus_100_are_scored(uq, save_arrays, labeled_logits):
    z, y = labeled_logits
    save_arrays("z.npz", logits=z[0], labels=y)
    save_arrays("ood.npz", logits=z[1] / 2, labels=np.where(np.arange(600) < 500, -100, y))
    expected = uqcli.evaluate(z[0], y, ood=z[1] / 2).metrics
    assert uqcli.evaluate("z.npz", ood="ood.npz").metrics == expected
    assert uq.get_report("evaluate z.npz --ood ood.npz")["input"]["ood"]["rows"] == 600


@pytest.mark.parametrize(("key", "metric"), [("alpha", "set_size"), ("keep", "rejected_rate")])
def test_baseline_needs_a_calibration_of_the_same_level(labeled_logits, key, metric):
    z, y = labeled_logits
    baseline = uqcli.score(z, calibration=uqcli.calibrate(z, y))
    calibration = uqcli.calibrate(z, y, **{key: 0.5})
    with pytest.raises(uqcli.InputError, match=f"has {key} "):
        uqcli.score(z, calibration=calibration, baseline=baseline, fail_if=f"{metric}>baseline")
