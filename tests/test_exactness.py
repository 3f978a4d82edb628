"""Per-row accuracy of every executor, against mpmath on the same stored values."""

from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
from executors import EXECUTORS, KERNEL_EXECUTOR, compute_bi, compute_divergence
from mpmath import mp
from reference import assert_exact, compute_exact_bi, compute_exact_divergence

LOGIT_MARGINS = (0, 5, 30, 60)
OFFSETS = (0, -1e3, 1e6)
NOISE_SCALES = (1e-4, 1e-2, 0.1, 0.4, 1, 5, 100)
ALL_SETTINGS = tuple(product(LOGIT_MARGINS, OFFSETS, NOISE_SCALES))
LOW_PRECISION_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

pytestmark = pytest.mark.parametrize("executor", [*EXECUTORS, KERNEL_EXECUTOR])


def generate_logits(member_count, class_count, dtype, mask_mode, settings):
    """Generate logits with one row per (margin, offset, noise_scale) tuple in `settings`."""
    rng = np.random.default_rng([member_count, class_count, len(mask_mode)])
    margin, offset, noise_scale = np.array(list(settings)).T
    signal = 2 * rng.normal(size=(len(margin), class_count))
    signal[:, 1] = signal.max(axis=1) + margin
    offset = offset.clip(max=torch.finfo(dtype).max / 2)
    noise = noise_scale[:, None] * rng.normal(size=(member_count, *signal.shape))
    z = signal + offset[:, None] + noise
    if mask_mode != "none":
        is_masked = rng.random(signal.shape if mask_mode == "shared" else z.shape) < 0.25
        is_masked[..., 1] = False
        z = np.where(is_masked, -np.inf, z)
    return torch.tensor(z).to(dtype)


@cache
def build_reference_case(member_count, class_count, dtype, mask_mode, settings=ALL_SETTINGS):
    z = generate_logits(member_count, class_count, dtype, mask_mode, settings)
    stored_logits = z.double().numpy()
    return (
        z,
        compute_exact_bi(stored_logits),
        compute_exact_divergence(stored_logits[0], stored_logits[1]),
    )


def assert_scores_match(executor, z, expected_bi, expected_divergence, rtol=1e-4):
    assert_exact(compute_bi(executor, z), expected_bi, rtol)
    assert_exact(compute_divergence(executor, z[0], z[1]), expected_divergence, rtol)


def assert_scores_match_mpmath(executor, z):
    z = np.asarray(z, np.float32)
    assert_scores_match(executor, z, compute_exact_bi(z), compute_exact_divergence(z[0], z[1]))


@pytest.mark.parametrize("dtype", LOW_PRECISION_DTYPES, ids=str)
@pytest.mark.parametrize("mask_mode", ["none", "shared", "per member"])
@pytest.mark.parametrize(("member_count", "class_count"), [(2, 2), (5, 10), (3, 40), (17, 3)])
def test_scores_are_exact_across_margins_offsets_noise_and_masks(
    executor, member_count, class_count, dtype, mask_mode
):
    assert_scores_match(
        executor, *build_reference_case(member_count, class_count, dtype, mask_mode)
    )


@pytest.mark.parametrize("dtype", LOW_PRECISION_DTYPES, ids=str)
def test_scores_are_exact_with_50000_classes(executor, dtype):
    settings = ((0, 0, 1e-4), (0, 0, 0.3), (60, 1e3, 1))
    assert_scores_match(executor, *build_reference_case(2, 50_000, dtype, "none", settings))


@pytest.mark.parametrize("mask_mode", ["none", "per member"])
def test_float64_input_has_float64_accuracy(executor, mask_mode):
    assert_scores_match(executor, *build_reference_case(3, 6, torch.float64, mask_mode), rtol=1e-10)


@pytest.mark.parametrize("class_count", [31, 32, 33, 127, 5000])
def test_equal_logits_do_not_accumulate_rounding_error(executor, class_count):
    rng = np.random.default_rng(class_count)
    z = np.zeros((2, 40, class_count))
    z[..., 0] = rng.uniform(0, 6, 40) + rng.normal(size=(2, 40)) * np.geomspace(0.02, 2, 40)
    assert_scores_match_mpmath(executor, z if class_count < 1000 else z[:, ::8])


def test_scores_are_exact_for_members_one_ulp_apart(executor, z):
    logits = np.stack([z[0], z[0]])
    logits[1, :, 2] = np.nextafter(logits[1, :, 2], np.float32(np.inf))
    assert_scores_match_mpmath(executor, logits)


def test_scores_are_exact_for_similar_members_with_distinct_offsets(executor, z, rng):
    assert_scores_match_mpmath(executor, z[0] + 1e-4 * z + 50 * rng.normal(size=(4, 30, 1)))


def test_scores_are_exact_for_improbable_class_with_high_variance(executor, z):
    logits = z[0] + 1e-4 * z
    logits[..., 0] = np.array([-20, -900, -40, -200])[:, None]
    assert_scores_match_mpmath(executor, logits)
    assert_scores_match_mpmath(executor, logits[::-1].copy())


def test_scores_are_exact_with_float32_minimum_as_mask(executor, z):
    float32_min = np.finfo(np.float32).min
    z[..., 0] = float32_min
    z[1, :10, 1] = float32_min
    z[0, :5, 1] = np.linspace(-130, -90, 5)
    assert_scores_match_mpmath(executor, z)


def test_scores_are_exact_at_float16_range_limits(executor):
    z = np.array([[[65504, -65504]], [[-65504, 65504]]], np.float16)
    assert_scores_match(executor, z, [65504], [131008])


def test_bi_is_exact_for_nearly_identical_probabilities(executor, z):
    probs = torch.tensor(z[0] + 1e-4 * z).softmax(-1)
    assert_exact(compute_bi(executor, probs, kind="probs"), compute_exact_bi(probs.numpy(), mp.log))


@pytest.mark.parametrize("dtype", [*LOW_PRECISION_DTYPES, torch.float64], ids=str)
@pytest.mark.parametrize("member_count", [2, 3, 7, 20])
@pytest.mark.parametrize("class_count", [2, 10, 300])
def test_identical_members_score_exactly_zero(executor, dtype, member_count, class_count):
    settings = product((*LOGIT_MARGINS, 90, 200), OFFSETS, (0.1, 1, 100))
    member = generate_logits(1, class_count, dtype, "shared", settings)
    assert not compute_bi(executor, member.expand(member_count, -1, -1)).any()
    assert not compute_divergence(executor, member[0], member[0].clone()).any()


def test_only_masked_classes_produce_infinity(executor):
    a = np.array([[0, -np.inf, 1], [0, -500, -np.inf], [0, -np.inf, -np.inf]], np.float32)
    b = np.array([[0, 2, 1], [0, -np.inf, -np.inf], [-np.inf, 0, 1]], np.float32)
    assert np.isinf(compute_divergence(executor, a, b)).tolist() == [False, True, True]
    assert np.isinf(compute_bi(executor, np.stack([a, b]))).tolist() == [False, False, True]


@pytest.mark.parametrize("class_count", [5, 50])
@pytest.mark.parametrize("noise_scale", [1e-3, 1])
def test_invalid_row_yields_nan_without_affecting_other_rows(
    executor, rng, class_count, noise_scale
):
    signal = rng.normal(size=(20, class_count))
    z = (signal + noise_scale * rng.normal(size=(2, 20, class_count))).astype("f4")
    expected = compute_bi(executor, z)
    z[0, 3, 2], z[1, 4, 0], z[1, 5], z[0, 6], z[:, 7, 1] = np.nan, np.inf, -np.inf, -np.inf, np.inf
    for actual in (compute_bi(executor, z), compute_divergence(executor, z[0], z[1])):
        assert np.flatnonzero(np.isnan(actual)).tolist() == [3, 4, 5, 6, 7]
    assert_exact(compute_bi(executor, z)[8:], expected[8:])
