"""The executors: threads, torch devices, block sizes and device selection."""

import gc
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from executors import BI_COLUMN_NAMES, compute_columns, parametrize_executor, requires_cuda
from reference import assert_exact, compute_scipy_bi
from scipy.special import softmax

import uqcli
from uqcli.engine.device import score_on_device
from uqcli.engine.execution import gather_columns
from uqcli.engine.threads import plan_blocks, score_on_threads
from uqcli.errors import InputError
from uqcli.runtime import devices
from uqcli.scores.columns import score_block
from uqcli.scores.statistics import ScoreSettings
from uqcli.sources.batch import OutputBatch
from uqcli.sources.model_outputs import MemberArray, ModelOutputs


@pytest.mark.parametrize("thread_count", [1, 3, 64])
@pytest.mark.parametrize("shape", [(3, 150_000, 7), (40, 3, 30_000)], ids=["long", "wide"])
def test_results_are_independent_of_thread_count(rng, thread_count, shape):
    z = rng.standard_normal(shape, np.float32)
    executor = partial(score_on_threads, thread_count=thread_count)
    columns = compute_columns(executor, BI_COLUMN_NAMES, z)
    assert_exact(columns["bi"], compute_scipy_bi(z))
    np.testing.assert_array_equal(columns["prediction"], z.mean(0, dtype=float).argmax(-1))


@parametrize_executor
@pytest.mark.parametrize("class_count", [3, 40])
@pytest.mark.parametrize("combine", ["logits", "probs"])
def test_predictions_and_agreement_match_scipy(executor, rng, class_count, combine):
    z = 4 * rng.normal(size=(200, class_count)) + rng.normal(size=(3, 200, class_count))
    z = z.astype(np.float32)
    columns = compute_columns(executor, BI_COLUMN_NAMES, z, combine=combine)
    probs = softmax(z.mean(0), -1) if combine == "logits" else softmax(z, -1).mean(0)
    np.testing.assert_array_equal(columns["prediction"], probs.argmax(-1))
    np.testing.assert_allclose(columns["confidence"], probs.max(-1), rtol=1e-5)
    np.testing.assert_array_equal(columns["unanimous"], np.ptp(z.argmax(-1), axis=0) == 0)


@parametrize_executor
@pytest.mark.parametrize("class_count", [3, 40])
def test_ties_resolve_to_lowest_class_index(executor, rng, class_count):
    z = rng.integers(0, 3, size=(2, 200, class_count), dtype=np.int8)
    columns = compute_columns(executor, BI_COLUMN_NAMES, z)
    np.testing.assert_array_equal(columns["prediction"], z.sum(0).argmax(-1))


@parametrize_executor
def test_floor_clips_probabilities(executor, z):
    z[0, :, 0] = -np.inf
    columns = compute_columns(executor, BI_COLUMN_NAMES, z, floor=1e-3)
    assert_exact(columns["bi"], compute_scipy_bi(np.log(softmax(z.astype(float), -1).clip(1e-3))))


def create_memory_limited_executor(value_count, max_row_count, block_sizes):
    """Return an executor whose memory, after the first block, holds only `max_row_count` rows."""

    def score_batch(batch, scorer):
        def score_with_limit(block, labels):
            block_sizes.append(next(iter(block)).shape[1])
            if len(block_sizes) > 1 and block_sizes[-1] > max_row_count:
                raise torch.OutOfMemoryError
            return scorer(block)

        return score_on_device(batch, score_with_limit, "cpu", value_count)

    return score_batch


def test_block_size_is_halved_on_out_of_memory(z):
    block_sizes = []
    columns = compute_columns(create_memory_limited_executor(12 * 20, 3, block_sizes), ["bi"], z)
    assert block_sizes == [12, 12, 6, 3, 3, 3, 3, 3, 3]
    assert_exact(columns["bi"], compute_scipy_bi(z))


def test_failed_block_is_freed_before_the_next_attempt(z, request):
    request.addfinalizer(gc.enable)
    gc.disable()
    allocations = []

    def score_batch(batch, scorer):
        def score_with_limit(block, labels):
            (logits,) = block
            is_occupied = any(allocation() is not None for allocation in allocations)
            if is_occupied or logits.shape[1] > 10:
                allocations.append(weakref.ref(logits))
                # A reference cycle through this frame, as a library's error handler may leave.
                error = torch.OutOfMemoryError()
                raise error
            return scorer(block)

        return score_on_device(batch, score_with_limit, "cpu")

    assert_exact(compute_columns(score_batch, ["bi"], z)["bi"], compute_scipy_bi(z))
    assert len(allocations) == 2


def test_accelerator_error_is_an_input_error(z):
    def fail_scoring(block, labels):
        raise torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered\nDetails")

    with pytest.raises(InputError, match=r"The GPU failed \(CUDA error: uncorrectable ECC"):
        compute_columns(lambda batch, _: score_on_device(batch, fail_scoring, "cpu"), ["bi"], z)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("function", [uqcli.evaluate, uqcli.region, uqcli.calibrate])
def test_analysis_of_device_tensors_matches_arrays(labeled_logits, function, dtype, device):
    z, labels = torch.tensor(labeled_logits[0]).to(dtype), labeled_logits[1].copy()
    labels[::7] = -100
    expected = function(z, labels=labels)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(torch.Tensor, "is_cuda", True)
        actual = function(z.to(device), labels=labels)
    expected, actual = (getattr(result, "report", result) for result in (expected, actual))
    assert actual.data.input["device"].startswith(device)
    assert actual.metrics == pytest.approx(expected.metrics, rel=1e-3)


def test_out_of_memory_for_a_single_row_is_an_input_error(z):
    with pytest.raises(InputError, match="too little free memory"):
        compute_columns(create_memory_limited_executor(100, 0, []), ["bi"], z)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
def test_tensors_are_scored_on_their_own_device(rng, device):
    z = torch.tensor(rng.normal(size=(3, 4, 6, 5)), device=device).moveaxis(2, -1)
    batch = OutputBatch([ModelOutputs([MemberArray(z, "float64")])])
    scorer = partial(score_block, column_names=["bi"], settings=ScoreSettings("float64"))
    blocks = score_on_device(batch, scorer, device, 130, to_host=False)
    actual = gather_columns(blocks, batch.row_count)["bi"]
    assert actual.device == z.device
    assert_exact(actual.cpu(), compute_scipy_bi(z.cpu()).ravel(), 1e-10)


@requires_cuda
def test_command_runs_on_cuda(uq, save_arrays, z):
    save_arrays("z.npy", z)
    assert uq.get_report("bi z.npy --device cuda")["input"]["device"] == "cuda:0"
    assert_exact(uq.get_rows("bi z.npy --device cuda")["bi"], compute_scipy_bi(z))


@pytest.mark.parametrize("thread_count", [1, 2, 16, 256])
@pytest.mark.parametrize("shape", [(2, 10**9, 2), (1000, 10**4, 250_000), (4, 10**6, 50_257)])
def test_block_plan_bounds_values_in_memory(thread_count, shape):
    member_count, _, class_count = shape
    batch = OutputBatch([ModelOutputs([MemberArray(np.broadcast_to(0.0, shape), "float32")])])
    row_count, group_size, worker_count = plan_blocks(batch, thread_count)
    assert min(thread_count, 2) <= worker_count <= thread_count
    assert worker_count * row_count * min(member_count, group_size) * class_count <= 1 << 21


def test_auto_selects_a_gpu_only_for_large_input(monkeypatch):
    assert not devices.is_gpu_faster(10 * 20_000 * 1000, thread_count=1)
    assert devices.is_gpu_faster(10 * 10**6 * 50_000, thread_count=1)
    monkeypatch.setattr(devices, "_count_gpus", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    assert devices.select_device("auto", prefer_gpu=True) == "cpu"
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    assert devices.select_device("auto", prefer_gpu=False) == "cpu"
    assert devices.select_device("auto", prefer_gpu=True) == "cuda:0"
    monkeypatch.setattr(devices, "_count_gpus", lambda: 0)
    assert devices.select_device("auto", prefer_gpu=True) == "cpu"
