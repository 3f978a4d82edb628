"""Confidence regions of `uq region`."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
from executors import compute_columns, parametrize_executor
from mpmath import mp
from reference import assert_exact, compute_scipy_bi, compute_scipy_divergence
from safetensors.numpy import load_file
from scipy.optimize import minimize
from scipy.special import rel_entr, softmax

import uqcli


@cache
def compute_lower_bound(p, radius):
    """Compute the smallest q with binary KL(p, q) <= `radius`, by bisection on ln q in mpmath."""
    low, high = mp.mpf(-200), mp.log(p)
    for _ in range(90):
        q = mp.exp((low + high) / 2)
        is_outside = p * mp.log(p / q) + (1 - p) * mp.log((1 - p) / (1 - q)) > radius
        low, high = ((low + high) / 2, high) if is_outside else (low, (low + high) / 2)
    return mp.exp(high)


def test_radius_matches_definition(uq, save_arrays, z):
    save_arrays("z.npy", z)
    assert_exact(
        uq.get_rows("region z.npy --alpha 0.1")["radius"], compute_scipy_bi(z) / 0.1 * 5 / 3
    )
    assert_exact(uq.get_rows("region z.npy --no-correction")["radius"], compute_scipy_bi(z) / 0.05)


@parametrize_executor
def test_binary_divergence_at_interval_bounds_equals_radius(executor, rng):
    noise = np.repeat([1e-4, 0.01, 0.3, 3], 4)[:, None] * rng.normal(size=(3, 16, 3))
    z = (np.tile([0.1, 2, 6, 15], 4)[:, None] * rng.normal(size=(16, 3)) + noise).astype("f4")
    actual = compute_columns(executor, ["radius", "lower", "upper"], z, radius_factor=20)
    for row_index, logits in enumerate(z.mean(0, dtype=float)):
        weights, radius = list(map(mp.exp, logits)), mp.mpf(float(actual["radius"][row_index]))
        p = [weight / sum(weights) for weight in weights]
        assert_exact(
            actual["lower"][row_index], [float(compute_lower_bound(x, radius)) for x in p], 1e-3
        )
        expected_upper = [float(1 - compute_lower_bound(1 - x, radius)) for x in p]
        np.testing.assert_allclose(
            actual["upper"][row_index], expected_upper, rtol=1e-4, atol=1e-24
        )


def test_interval_bounds_handle_zero_and_infinite_radius(uq, save_arrays):
    probs = np.array([[[0.7, 0.3, 0], [0.5, 0.5, 0]]] * 2 + [[[0.7, 0.3, 0], [0, 0.5, 0.5]]])
    columns = uq.get_rows("region", save_arrays("p.npy", probs))
    np.testing.assert_allclose([columns["lower"][0], columns["upper"][0]], [[0.7, 0.3, 0]] * 2)
    assert columns["upper"][1, 0] == pytest.approx(1 - np.exp(-columns["radius"][1]))
    columns = uq.get_rows("region", save_arrays("p.npy", np.eye(3)[:, None]))
    assert (columns["lower"].tolist(), columns["upper"].tolist()) == ([[0] * 3], [[1] * 3])
    assert not columns["stable"].any()


def test_row_is_stable_if_region_excludes_decision_boundary(rng):
    z = 2 * rng.normal(size=(25, 3)) + 0.15 * rng.normal(size=(5, 25, 3))
    rows = uqcli.region(z).rows
    for p, radius, is_stable in zip(
        softmax(z.mean(0), -1), rows["radius"], rows["stable"], strict=True
    ):
        p = np.sort(p)
        boundary_divergence = minimize(
            lambda t, p=p: rel_entr(p, softmax([t[0], 0, 0])).sum(), [0.0]
        ).fun
        assert is_stable == (boundary_divergence > radius)
    assert 0 < rows["stable"].mean() < 1


@pytest.mark.parametrize("is_single_file", [True, False])
def test_containment_matches_divergence_within_radius(uq, save_arrays, z, rng, is_single_file):
    candidate_logits = z[0] + 3 * rng.normal(size=z[0].shape)
    input_paths = (
        [save_arrays("z.npy", z)]
        if is_single_file
        else [save_arrays(f"{member_index}.npy", z[member_index]) for member_index in range(4)]
    )
    candidate_path = save_arrays("other.npy", candidate_logits)
    command_line = f"region {' '.join(input_paths)} --alpha 0.5 --contains {candidate_path}"
    expected = (
        compute_scipy_divergence(z.mean(0), candidate_logits) <= compute_scipy_bi(z) / 0.5 * 5 / 3
    )
    np.testing.assert_array_equal(uq.get_rows(command_line)["contained"], expected)
    assert 0 < uq.get_report(command_line)["metrics"]["contained_rate"] == expected.mean() < 1


@pytest.mark.parametrize(("member_count", "class_count"), [(3, 2), (5, 10)])
def test_regions_reach_nominal_coverage_on_held_out_member(rng, member_count, class_count):
    z = rng.normal(size=(20_000, class_count)) + 0.3 * rng.normal(
        size=(member_count + 1, 20_000, class_count)
    )
    assert uqcli.region(z[1:], contains=z[0]).metrics["contained_rate"] >= 0.95


def test_row_option_uses_index_before_masking(uq, save_arrays, z):
    save_arrays("z.npz", logits=z, labels=np.where(np.arange(30) < 4, -100, 0))
    row, columns = uq.get_report("region z.npz --row 9")["row"], uq.get_rows("region z.npz")
    assert (row["row"], row["upper"]) == (9, pytest.approx(columns["upper"][5].tolist(), rel=1e-5))
    for row_index in (2, 30):
        assert "not among the rows" in uq.get_error("region z.npz --row", row_index)


def test_insufficient_member_count_is_rejected(uq, save_arrays, z):
    assert "only one member" in uq.get_error("region", save_arrays("one.npy", z[0]))
    assert "Give 3 or more" in uq.get_error("region", save_arrays("two.npy", z[:2]))
    assert uq.get_report("region two.npy --no-correction")["input"]["correction"] is False


@pytest.mark.parametrize("alpha", [0.05, 0.1, 0.2])
def test_regions_reach_nominal_leave_one_out_coverage_on_mnist(alpha):
    z = load_file(Path(__file__).parent.parent / "sample_logits/logits.safetensors")["logits"]
    for member_index in range(5):
        report = uqcli.region(np.delete(z, member_index, 0), contains=z[member_index], alpha=alpha)
        assert report.metrics["contained_rate"] >= 1 - alpha
