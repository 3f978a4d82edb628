"""Engine executors, and helpers that compute scores with a selected executor."""

import warnings
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch

from uqcli.engine.device import score_on_device
from uqcli.engine.execution import gather_columns
from uqcli.engine.threads import score_on_threads
from uqcli.io.dtypes import get_dtype_name, to_numpy
from uqcli.kernels import availability
from uqcli.scores import statistics
from uqcli.scores.columns import score_block
from uqcli.scores.statistics import ScoreSettings
from uqcli.sources.batch import OutputBatch
from uqcli.sources.model_outputs import MemberArray, ModelOutputs, get_result_precision

BI_COLUMN_NAMES = ("prediction", "confidence", "bi", "unanimous")
KERNEL_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
"""On the CPU, Triton's interpreter runs the kernels."""

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def _score_members_sequentially(batch, scorer):
    with np.errstate(all="ignore"):
        yield scorer(*batch.read_blocks(0, batch.row_count, group_size=1), labels=batch.labels)


@contextmanager
def require_kernels():
    """Score all tensors on `KERNEL_DEVICE` with the kernels, and fail rather than fall back."""
    launch = pytest.importorskip("uqcli.kernels.launch")
    with pytest.MonkeyPatch.context() as monkeypatch, np.errstate(all="ignore"):
        for name, tiling in vars(launch).items():
            if isinstance(tiling, launch.Tiling) and KERNEL_DEVICE == "cpu":
                # The interpreter's time is mostly per program.
                monkeypatch.setattr(launch, name, tiling._replace(value_count=1 << 13))
        monkeypatch.setattr(statistics, "MIN_KERNEL_VALUE_COUNT", 0)
        monkeypatch.setattr(availability, "DEVICE_TYPE", KERNEL_DEVICE)
        monkeypatch.setattr(availability._logger, "info", lambda _, error: pytest.fail(repr(error)))
        # The interpreter warns where a GPU ignores NaN.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            yield


def _score_with_kernels(batch, scorer):
    """On a GPU, score each row alone, since an ill-conditioned row makes its tile use float64."""
    value_count = 1 if KERNEL_DEVICE == "cuda" else 1 << 30
    with require_kernels():
        return list(score_on_device(batch, scorer, KERNEL_DEVICE, value_count))


EXECUTORS = [
    pytest.param(score_on_threads, id="numpy"),
    pytest.param(_score_members_sequentially, id="numpy per member"),
    pytest.param(partial(score_on_device, device="cpu"), id="torch"),
    pytest.param(partial(score_on_device, device="cuda"), id="cuda", marks=requires_cuda),
]
KERNEL_EXECUTOR = pytest.param(_score_with_kernels, id="kernels")
parametrize_executor = pytest.mark.parametrize("executor", EXECUTORS)


def compute_columns(executor, names, *tensors, kind="logits", floor=None, labels=None, **settings):
    """Compute the columns `names` of `tensors`, each of shape (members, rows, classes).

    `settings` are fields of `ScoreSettings`.
    """
    models = [
        ModelOutputs([MemberArray(to_numpy(tensor), get_dtype_name(tensor.dtype), kind)], floor)
        for tensor in map(torch.as_tensor, tensors)
    ]
    batch, precision = OutputBatch(models, labels), get_result_precision(models)
    scorer = partial(score_block, column_names=names, settings=ScoreSettings(precision, **settings))
    return gather_columns(executor(batch, scorer), batch.row_count)


def compute_bi(executor, z, **options):
    """Compute the Bregman information of `z`, of shape (members, rows, classes)."""
    return compute_columns(executor, ["bi"], z, **options)["bi"]


def compute_divergence(executor, a, b):
    """Compute the divergence of logits `a` and `b`, each of shape (rows, classes)."""
    return compute_columns(executor, ["divergence"], a[None], b[None])["divergence"]
