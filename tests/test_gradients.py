"""Gradients of `bregman_information` and `bregman_divergence`."""

import numpy as np
import pytest
import torch
from reference import compute_exact_bi, compute_exact_divergence
from torch.autograd import gradcheck, gradgradcheck

from uqcli import bregman_divergence, bregman_information


def create_leaf_tensor(values):
    return torch.tensor(values, requires_grad=True)


@pytest.mark.parametrize("check_gradients", [gradcheck, gradgradcheck])
def test_gradients_match_finite_differences(check_gradients, rng):
    z = create_leaf_tensor(2 * rng.normal(size=(2, 4, 3, 2)))
    assert check_gradients(lambda z: bregman_information(z, axis=2, class_axis=1), z)
    assert check_gradients(
        bregman_divergence,
        (create_leaf_tensor(rng.normal(size=(2, 1, 4))), create_leaf_tensor(rng.normal(size=4))),
    )


def test_gradients_match_autograd_across_blocks(rng):
    z = create_leaf_tensor(rng.normal(size=(3, 2000, 100)))
    weights = torch.tensor(rng.normal(size=2000))
    reference_bi = z.logsumexp(-1).mean(0) - z.mean(0).logsumexp(-1)
    (expected,) = torch.autograd.grad(reference_bi, z, weights)
    (actual,) = torch.autograd.grad(bregman_information(z), z, weights)
    torch.testing.assert_close(actual, expected)


def test_gradients_of_saturated_rows_are_relatively_accurate():
    stored_logits = np.array([[[50.0, 1, 0]], [[51, 0, 0.5]]], np.float32)
    z, step = create_leaf_tensor(stored_logits), 2.0**-20
    (bi_gradient,) = torch.autograd.grad(bregman_information(z).sum(), z)
    (divergence_gradient,) = torch.autograd.grad(bregman_divergence(z[0], z[1]).sum(), z)
    for index in np.ndindex(stored_logits.shape):
        perturbation = np.zeros(stored_logits.shape)
        perturbation[index] = step
        upper_logits, lower_logits = stored_logits + perturbation, stored_logits - perturbation
        expected = (compute_exact_bi(upper_logits) - compute_exact_bi(lower_logits))[0] / (2 * step)
        assert bi_gradient[index].item() == pytest.approx(expected, rel=1e-5, abs=0)
        expected = (
            compute_exact_divergence(*upper_logits) - compute_exact_divergence(*lower_logits)
        )[0] / (2 * step)
        assert divergence_gradient[index].item() == pytest.approx(expected, rel=1e-5, abs=0)


def test_masking_a_class_is_equivalent_to_removing_it(z):
    masked_logits = create_leaf_tensor(np.where(np.arange(5) == 4, -np.inf, z))
    truncated_logits = create_leaf_tensor(z[..., :4])
    for logits in (masked_logits, truncated_logits):
        (bregman_information(logits) + bregman_divergence(logits[0], logits[1])).sum().backward()
    torch.testing.assert_close(masked_logits.grad[..., :4], truncated_logits.grad)
    assert not masked_logits.grad[..., 4].any()


def test_infinite_row_has_zero_gradient():
    a, b = create_leaf_tensor([[0.0, 1], [0, 1]]), create_leaf_tensor([[0.0, -np.inf], [1, 0]])
    bregman_divergence(a, b).sum().backward()
    for gradient in (a.grad, b.grad):
        assert gradient[0].tolist() == [0, 0]
        assert gradient[1].isfinite().all()
        assert gradient[1].all()


def test_torch_func_grad_supports_bfloat16(z):
    logits = torch.tensor(z).bfloat16()
    compute_gradient = torch.func.grad(lambda z: bregman_information(z).sum())
    assert compute_gradient(logits).dtype == torch.bfloat16
    torch.testing.assert_close(
        compute_gradient(logits), compute_gradient(logits.double()).bfloat16()
    )
