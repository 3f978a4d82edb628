"""Equivalence of analyses of checkpoints and of the logits saved by `uq logits`."""

import numpy as np
import pytest

import uqcli

CHECKPOINT_PATHS = " ".join(f"e/member-0{index}.safetensors" for index in range(3))


def test_analyses_of_checkpoints_match_analyses_of_saved_logits(uq, save_arrays, blobs, rng):
    x, y = blobs
    save_arrays("training.npz", x=x + rng.normal(size=x.shape), y=y)
    save_arrays("d.npz", x=x, y=y)
    save_arrays("noise.npz", x=3 * rng.normal(size=(40, 4)))
    uq.get_report("ensemble-train --dataset training.npz --members 4 --epochs 2 -o e")
    uq.get_report(f"logits {CHECKPOINT_PATHS} --dataset d.npz -o z.npz")
    uq.get_report(f"logits {CHECKPOINT_PATHS} --dataset noise.npz -o ood.npz")
    uq.get_report("logits e/member-03.safetensors --dataset d.npz -o other.npz")
    save_arrays("mask.npy", np.arange(150) % 4 > 0)
    for command, checkpoint_options, logit_options in (
        ("calibrate -o cal.json", "", ""),
        ("score --calibration cal.json --mask mask.npy", "", ""),
        ("evaluate", "--ood noise.npz --reference d.npz", "--ood ood.npz --reference z.npz"),
        ("region", "--contains e/member-03.safetensors", "--contains other.npz"),
    ):
        actual = uq.get_report(
            f"{command} {CHECKPOINT_PATHS} --dataset d.npz {checkpoint_options}"
        )["metrics"]
        expected = uq.get_report(f"{command} z.npz {logit_options}")["metrics"]
        assert flatten_metrics(actual) == pytest.approx(
            flatten_metrics(expected), 1e-3, 1e-6, nan_ok=True
        ), command
    np.testing.assert_array_equal(uqcli.load_dataset("d.npz", limit=9)[1], y[:9])


def flatten_metrics(metrics):
    if not isinstance(metrics, dict):
        return [np.nan if metrics is None else metrics]
    return [value for group in metrics.values() for value in flatten_metrics(group)]
