"""`bregman_information` and `bregman_divergence` on NumPy arrays and torch tensors."""

from itertools import permutations

import numpy as np
import pytest
import torch
from executors import requires_cuda
from reference import assert_exact, compute_scipy_bi, compute_scipy_divergence

from uqcli import bregman_divergence, bregman_information

parametrize_array_library = pytest.mark.parametrize(
    "to_array", [np.asarray, torch.tensor], ids=["numpy", "torch"]
)


@parametrize_array_library
@pytest.mark.parametrize(("axis", "class_axis"), list(permutations(range(4), 2)))
def test_information_accepts_every_member_and_class_axis(to_array, rng, axis, class_axis):
    z = rng.normal(size=(3, 4, 5, 6))
    expected = compute_scipy_bi(np.moveaxis(z, (axis, class_axis), (0, -1)))
    assert_exact(bregman_information(to_array(z), axis, class_axis), expected, 1e-10)
    assert_exact(bregman_information(to_array(z), axis - 4, class_axis - 4), expected, 1e-10)


@parametrize_array_library
@pytest.mark.parametrize(
    "shapes", [((5,), (5,)), ((7, 5), (5,)), ((3, 1, 5), (1, 4, 5)), ((4, 5), (2, 3, 4, 5))]
)
def test_divergence_broadcasts(to_array, rng, shapes):
    a, b = (rng.normal(size=shape) for shape in shapes)
    actual, expected = bregman_divergence(to_array(a), to_array(b)), compute_scipy_divergence(a, b)
    assert actual.shape == expected.shape
    assert_exact(actual, expected, 1e-10)


def test_noncontiguous_rows_are_exact_across_blocks(rng):
    z = rng.normal(size=(3, 5, 7, 130, 151)).astype(np.float32)
    assert_exact(bregman_information(z, class_axis=2), compute_scipy_bi(np.moveaxis(z, 2, -1)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int64])
def test_results_are_float32_unless_the_input_is_float64(z, dtype):
    logits = torch.tensor(z).to(dtype)
    actual = bregman_information(logits)
    assert actual.dtype == torch.float32
    np.testing.assert_allclose(actual, compute_scipy_bi(logits.double()), rtol=1e-4, atol=1e-14)
    assert bregman_divergence(logits, logits.double()).dtype == torch.float64


def test_lists_and_mixed_array_types_are_accepted(z):
    expected = bregman_information(z)
    assert_exact(bregman_information(list(z)), expected)
    assert_exact(bregman_information(list(torch.tensor(z))), expected)
    actual = bregman_divergence(z[0, ::-1], torch.tensor(z[1]))
    assert isinstance(actual, torch.Tensor)
    assert_exact(actual, compute_scipy_divergence(z[0, ::-1], z[1]))


@parametrize_array_library
def test_empty_and_singleton_axes_are_accepted(to_array, z):
    assert bregman_information(to_array(z[:, :0])).shape == (0,)
    assert bregman_information(to_array(z[:, 0])).shape == ()
    assert not bregman_information(to_array(z[:1])).any()
    assert not bregman_information(to_array(z[..., :1])).any()


def test_input_is_not_mutated(z):
    expected = z.copy()
    z.flags.writeable = False
    bregman_information(z)
    bregman_divergence(z[0], z[1])
    np.testing.assert_array_equal(z, expected)


@pytest.mark.parametrize(
    ("call_function", "expected_message"),
    [
        (lambda z: bregman_information(z, 2, -1), "both axis 2"),
        (lambda z: bregman_information(z, 3), "out of bounds"),
        (lambda z: bregman_information(z[:0]), "no members"),
        (lambda z: bregman_information(z[..., :0]), "no classes"),
        (lambda z: bregman_information(z > 0), "not bool"),
        (lambda z: bregman_divergence(z, z[..., :1]), "same number of classes"),
        (lambda z: bregman_divergence(z[0], z[1, :7]), "broadcast"),
        (lambda z: bregman_divergence(1.0, 2.0), "same number of classes"),
    ],
)
def test_invalid_arguments_are_rejected(z, call_function, expected_message):
    with pytest.raises((ValueError, TypeError), match=expected_message):
        call_function(z)


@pytest.mark.parametrize("seed", range(10))
def test_information_satisfies_invariances_and_nll_decomposition(seed):
    rng = np.random.default_rng(seed)
    member_count, row_count, class_count = rng.integers(2, 50, size=3)
    z = rng.normal(size=(member_count, row_count, class_count)) * rng.uniform(0.1, 10)
    information = bregman_information(z)
    for equivalent_logits in (
        z + 10 * rng.normal(size=(member_count, row_count, 1)),
        rng.permutation(z, axis=0),
        rng.permutation(z, axis=2),
        np.concatenate([z, z]),
    ):
        assert_exact(bregman_information(equivalent_logits), information, 1e-9)
    assert_exact(bregman_divergence(z.mean(0), z).mean(0), information, 1e-9)

    logits = torch.tensor(z)
    member_nll, ensemble_nll = -logits.log_softmax(-1).mean(0), -logits.mean(0).log_softmax(-1)
    assert_exact(information, (member_nll - ensemble_nll)[:, 0], 1e-9)


@requires_cuda
def test_results_and_gradients_stay_on_the_gpu(z):
    cpu_logits, gpu_logits = (
        torch.tensor(z, device=device, requires_grad=True) for device in ("cpu", "cuda")
    )
    for logits in (cpu_logits, gpu_logits):
        score = bregman_information(logits) + bregman_divergence(logits[0], logits[1])
        assert score.device == logits.device
        score.sum().backward()
    torch.testing.assert_close(gpu_logits.grad.cpu(), cpu_logits.grad)
