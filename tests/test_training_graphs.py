"""Training on a GPU, where the steps of a built-in encoder are replayed as CUDA graphs."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from executors import requires_cuda
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import uqcli
from uqcli.training.graphs import StepGraph
from uqcli.training.snapshots import Snapshots
from uqcli.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("uq")
OPTIONS = {"epochs": 6, "batch_size": 8, "device": "cuda"}


def train_weights(images, path=None, **options):
    (model,), _, report = uqcli.train_evidential_model(images, path, **OPTIONS | options)
    return model.state_dict(), report


@requires_cuda
@pytest.mark.parametrize("options", [{"model_arg": "dropout=0.2"}, {"recipe": "classic"}], ids=str)
def test_cuda_graphs_give_the_weights_of_direct_steps(images, options, monkeypatch):
    actual, _ = train_weights(images, **options)
    monkeypatch.setattr(StepGraph, "run_step", lambda self, key, *inputs: self._run_step(*inputs))
    torch.testing.assert_close(actual, train_weights(images, **options)[0], rtol=0, atol=0)


@requires_cuda
def test_resumed_cuda_run_gives_the_same_weights(images, monkeypatch):
    expected, report = train_weights(images, epochs=30)
    assert report.metrics["accuracy"] == 1
    save_snapshot = Snapshots.save_if_due

    def save_and_interrupt(snapshots, trainer):
        snapshots._next_save_time = 0
        save_snapshot(snapshots, trainer)
        if trainer.step > 20:
            raise KeyboardInterrupt

    with monkeypatch.context() as context:
        context.setattr(Snapshots, "save_if_due", save_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            train_weights(images, "m.safetensors", epochs=30)
    actual, _ = train_weights(images, "m.safetensors", epochs=30, resume=True)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@requires_cuda
def test_paper_recipe_trains_on_cuda(images):
    result = uqcli.train_ensemble(
        images, member_count=2, recipe="paper", **OPTIONS | {"epochs": 30}
    )
    assert result.report.metrics["accuracy"] > 0.8


class RecordedGraph(TorchDispatchMode):
    """Imitates a CUDA graph on the CPU: the same operations, on the same tensors and numbers."""

    def __init__(self):
        super().__init__()
        self.operations, self.is_pending = [], True

    def capture_begin(self, pool, capture_error_mode):
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def pool(self):
        return None

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.operations.append((function, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        # Unlike a capture on a GPU, recording has already run the first step.
        is_first, self.is_pending = self.is_pending, False
        for function, args, kwargs, recorded in [] if is_first else self.operations:
            pairs = zip(tree_leaves(recorded), tree_leaves(function(*args, **kwargs)), strict=True)
            for target, value in pairs:
                if torch.is_tensor(target) and not function.is_view and target is not value:
                    target.data.copy_(value)
                elif not torch.is_tensor(target):
                    assert target == value, f"{function} passes a changing value to the host"


@pytest.mark.parametrize("options", [{"model_arg": "dropout=0.2"}, {"recipe": "classic"}], ids=str)
def test_replayed_operations_give_the_weights_of_direct_steps(images, options, monkeypatch):
    graphs, initialize = [], Trainer.__init__

    def create_graph():
        graphs.append(RecordedGraph())
        return graphs[-1]

    def initialize_with_graph(trainer, *arguments, **keywords):
        initialize(trainer, *arguments, **keywords)
        trainer._optimizer._learning_rate = torch.zeros(())
        trainer._graph = StepGraph(trainer._train_step, "cpu")

    monkeypatch.setattr(Trainer, "__init__", initialize_with_graph)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", create_graph)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "Stream", Mock())
    monkeypatch.setattr(torch.cuda, "current_stream", Mock())
    # CUDA's `one_hot` is this scatter, while the CPU's also reads the range of the labels.
    monkeypatch.setattr(
        torch.nn.functional,
        "one_hot",
        lambda labels, count: torch.zeros(len(labels), count).scatter_(1, labels[:, None], 1),
    )
    actual, _ = train_weights(images, device="cpu", **options)
    assert len(graphs) == OPTIONS["epochs"]
    monkeypatch.setattr(StepGraph, "run_step", lambda self, key, *inputs: self._run_step(*inputs))
    expected, _ = train_weights(images, device="cpu", **options)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
