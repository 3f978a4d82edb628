"""The Triton kernels and the torch operators: on a GPU, or else interpreted and cross-compiled."""

import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from executors import KERNEL_DEVICE, KERNEL_EXECUTOR, compute_bi, require_kernels, requires_cuda
from reference import assert_exact, compute_exact_bi
from test_exactness import LOW_PRECISION_DTYPES, build_reference_case
from torch._subclasses import FakeTensorMode

from uqcli import bregman_divergence, bregman_information
from uqcli.kernels import availability

launch = pytest.importorskip("uqcli.kernels.launch")
float32_branch = pytest.importorskip("float32_branch")

# The real launch code runs on CPU tensors, but compiles each kernel instead of starting it.
COMPILE_SCRIPT = """
import sys, torch, triton
from unittest.mock import Mock
from triton.backends.compiler import GPUTarget
from uqcli.kernels import launch

driver = Mock()
driver.get_current_target.return_value = GPUTarget("cuda", int(sys.argv[1]), 32)
triton.runtime.driver.set_active(driver)

def compile_kernel(kernel, grid):
    return lambda *a, **k: print(len(kernel.warmup(*a, grid=grid, **k).asm["cubin"]))

type(launch.score_chunks).__getitem__ = compile_kernel
z = torch.empty(2, 1, 50_257, dtype=torch.bfloat16)
launch.compute_scores(torch.empty(3, 1, 2), None, with_lses=False)
for members, reference in ((z, None), (z[:1], z[1].half())):
    scores, lses = launch.compute_scores(members, reference, with_lses=True)
    launch.compute_gradients(members, reference, scores, lses, scores, [True, True])
"""


def generate_logits(shape, noise_scale, margin=0):
    generator = torch.Generator().manual_seed(shape[-1])
    signal = 3 * torch.randn(shape[1:], generator=generator)
    signal[..., -1] += margin
    return signal + noise_scale * torch.randn(shape, generator=generator)


def compute_scores_and_gradients(z):
    """Return BI, the divergence of the first two members, and the gradients of weighted sums."""
    z, results = z.detach().requires_grad_(), []
    for scores in (bregman_information(z), bregman_divergence(z[0], z[1])):
        weights = torch.arange(1, scores.numel() + 1, device=z.device).view_as(scores).to(scores)
        results += [scores.detach().cpu(), torch.autograd.grad(scores, z, weights)[0].cpu()]
    return results[::2], results[1::2]


def assert_kernels_match_formulas(z):
    expected_scores, expected_gradients = compute_scores_and_gradients(z.double())
    with require_kernels():
        scores, gradients = compute_scores_and_gradients(z.to(KERNEL_DEVICE))
    for actual, expected in zip(scores, expected_scores, strict=True):
        assert_exact(actual, expected)
    limits = torch.finfo(z.dtype)
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        bound = (1e-4 + limits.eps) * expected.abs().amax(dim=(0, -1), keepdim=True)
        assert ((actual - expected).abs() <= bound + max(limits.tiny, 1e-30)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(3, 70, 2), (2, 2, 5, 10), (3, 2, 1500)], ids=str)
@pytest.mark.parametrize(("noise_scale", "margin"), [(1e-3, 0), (1, 0), (1, 50), (40, 0)])
def test_scores_and_gradients_match_the_formulas(shape, dtype, noise_scale, margin):
    assert_kernels_match_formulas(generate_logits(shape, noise_scale, margin).to(dtype))


@pytest.mark.parametrize("noise_scale", [1e-3, 1])
def test_masked_chunks_match_the_formulas_through_several_merges(monkeypatch, noise_scale):
    for name in ("BI_TILING", "DIVERGENCE_TILING", "MERGE_TILING", "GRADIENT_TILING"):
        monkeypatch.setattr(launch, name, launch.Tiling(4, 32, 1))
    z = generate_logits((3, 5, 70), noise_scale)
    z[:, 0, 8:40] = z[0, 1, 16:32] = z[1, 2, 16:32] = z[2, 3, 5] = -torch.inf
    z[0, 4, :16] = torch.finfo(torch.float32).min
    assert_kernels_match_formulas(z)


@pytest.mark.parametrize("dtype", LOW_PRECISION_DTYPES, ids=str)
@pytest.mark.parametrize("mask_mode", ["none", "shared", "per member"])
@pytest.mark.parametrize(("member_count", "class_count"), [(2, 2), (5, 10), (3, 40)])
def test_float32_branch_accepts_only_exact_rows(member_count, class_count, dtype, mask_mode):
    z, *expected_scores = build_reference_case(member_count, class_count, dtype, mask_mode)
    inputs = (z, z[0], True), (z[1:2], z[0], False)
    for (members, reference, is_mean), expected in zip(inputs, expected_scores, strict=True):
        with require_kernels():
            scores, is_exact = float32_branch.compute_scores(members, reference, is_mean)
        assert_exact(scores[is_exact], expected[is_exact])
        assert is_exact.mean() > 0.7 or mask_mode == "per member"


def test_scores_can_be_scaled_in_place():
    z = generate_logits((2, 3, 5), 1).to(KERNEL_DEVICE).requires_grad_()
    with require_kernels():
        (expected,) = torch.autograd.grad(2 * bregman_divergence(*z).sum(), z)
        (actual,) = torch.autograd.grad(bregman_divergence(*z).mul_(2).sum(), z)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("executor", [KERNEL_EXECUTOR])
def test_engine_avoids_the_kernels_for_a_row_filled_with_the_float32_minimum(executor, z):
    padded, uniform = z.copy(), z.copy()
    padded[1, 0], uniform[1, 0] = torch.finfo(torch.float32).min, 0
    assert_exact(compute_bi(executor, padded), compute_exact_bi(uniform))


def test_invalid_rows_are_nan_across_chunks():
    z = generate_logits((2, 5, 1500), 1)
    z[0, 0, 1400], z[1, 1, 3], z[0, 2], z[1, 3] = torch.nan, torch.inf, -torch.inf, -torch.inf
    with require_kernels():
        scores, gradients = compute_scores_and_gradients(z.to(KERNEL_DEVICE))
    for values in (*scores, *(gradient.sum(dim=(0, 2)) for gradient in gradients)):
        assert values.isnan().tolist() == [True, True, True, True, False]


def test_strided_broadcast_and_mixed_inputs_match_the_formulas():
    z = generate_logits((3, 4, 12), 1)
    for compute_scores in (
        lambda z: bregman_information(z.transpose(0, 1).contiguous(), axis=1),
        lambda z: bregman_information(z[..., :10], class_axis=1),
        lambda z: bregman_divergence(z[0, 0], z.bfloat16()),
        lambda z: bregman_information(z[:, :0]),
    ):
        expected = compute_scores(z)
        with require_kernels():
            assert_exact(compute_scores(z.to(KERNEL_DEVICE)).cpu(), expected)


@pytest.mark.parametrize("failure", ["raises", "is wrong"])
def test_formulas_run_if_a_kernel_fails_its_check(monkeypatch, request, failure):
    def compute_wrong_scores(members, reference, with_lses):
        if failure == "raises":
            raise RuntimeError("Failed to find C compiler")
        return members.new_ones(members.shape[1]), None

    monkeypatch.setattr(launch, "compute_scores", compute_wrong_scores)
    monkeypatch.setattr(availability, "DEVICE_TYPE", KERNEL_DEVICE)
    availability._verify_kernels.cache_clear()
    request.addfinalizer(availability._verify_kernels.cache_clear)
    z = generate_logits((3, 4, 10), 1)
    expected = compute_scores_and_gradients(z.double())
    actual = compute_scores_and_gradients(z.to(KERNEL_DEVICE))
    torch.testing.assert_close(actual, expected, check_dtype=False)


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile(capability, monkeypatch, tmp_path):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    command = [sys.executable, "-c", COMPILE_SCRIPT, str(capability)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert [int(size) > 0 for size in result.stdout.split()] == [True] * 7


def test_functions_keep_fake_cuda_tensors_on_their_device():
    with FakeTensorMode():
        z = torch.empty(3, 4, 5, 10, device="cuda", dtype=torch.bfloat16)
        results = bregman_information(z), bregman_divergence(z, z)
    assert [(r.device.type, r.dtype, r.shape) for r in results] == [
        ("cuda", torch.float32, (4, 5)),
        ("cuda", torch.float32, (3, 4, 5)),
    ]


def test_launches_read_no_tensor_values(monkeypatch):
    monkeypatch.setattr(launch, "_launch_kernel", lambda *_: None)
    with FakeTensorMode():
        members, reference = torch.empty(1, 4, 200_000), torch.empty(4, 200_000)
        scores, lses = launch.compute_scores(members, reference, with_lses=True)
        gradients = launch.compute_gradients(members, reference, scores, lses, scores, [True] * 2)
    assert [gradient.shape for gradient in gradients] == [members.shape, reference.shape]


def test_operator_passes_the_checks_of_torch():
    z = generate_logits((3, 4, 10), 1).to(KERNEL_DEVICE)
    bregman_information(z)
    for arguments in ((z, None, False), (z[:1], z[1], False)):
        results = torch.library.opcheck(torch.ops.uqcli.mean_divergence.default, arguments)
        assert set(results.values()) == {"SUCCESS"}


def test_distillation_loss_compiles_to_one_graph():
    # A new process, since the first call must work before any lazy import is resolved.
    script = f"""
import torch, uqcli

def compute_loss(z):
    return uqcli.bregman_divergence(z[0], 2 * z[1]).mean() + uqcli.bregman_information(z).sum()

z = torch.randn(2, 3, 7, device="{KERNEL_DEVICE}", requires_grad=True)
backend = "inductor" if z.is_cuda else "aot_eager"
functions = torch.compile(compute_loss, fullgraph=True, backend=backend), compute_loss
results = [(loss := function(z), *torch.autograd.grad(loss, z)) for function in functions]
torch.testing.assert_close(*results)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@requires_cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_forward_and_backward_never_wait_for_the_gpu():
    z = generate_logits((2, 8, 5000), 50).cuda().requires_grad_()

    def compute_gradient():
        loss = bregman_information(z).sum() + bregman_divergence(z[0], z[1]).sum()
        return torch.autograd.grad(loss, z)[0]

    expected = compute_gradient()
    with forbid_synchronization():
        actual = compute_gradient()
    assert torch.equal(actual, expected)


@requires_cuda
@pytest.mark.parametrize("class_count", [2, 10, 1000, 250_000])
def test_random_rows_match_the_formulas_on_a_gpu(class_count):
    """Runs of equal settings fill whole tiles, so both precisions are tested."""
    generator = torch.Generator("cuda").manual_seed(class_count)
    run_count = 200 if class_count > 1000 else 2000
    shape = (3, run_count, max(1, 1024 // class_count), class_count)

    def sample_scale(low, high):
        exponents = torch.rand(run_count, 1, 1, generator=generator, device="cuda")
        return low * (high / low) ** exponents

    noise = torch.randn(shape, generator=generator, device="cuda")
    signal = torch.randn(shape[1:], generator=generator, device="cuda") * sample_scale(0.01, 30)
    z = signal + noise * sample_scale(1e-4, 30) + noise[..., :1] * sample_scale(1e-4, 300)
    with require_kernels():
        for compute_scores in (bregman_information, lambda z: bregman_divergence(z[0], z[1])):
            assert_exact(compute_scores(z).cpu(), compute_scores(z.double()).cpu())
