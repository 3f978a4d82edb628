"""Batch-norm folding and the channels-last memory format, for faster inference."""

import copy
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from torch.overrides import TorchFunctionMode

_TOLERANCE = 1e-4


def optimize_for_inference(model: nn.Module, run_model: Callable[[nn.Module], Tensor]) -> nn.Module:
    """Return a copy of `model` with batch norm folded and channels last, or else `model`.

    Either transform can break a model, so each is kept only if `run_model` has the same outputs.
    """
    if not any(isinstance(layer, nn.Conv2d) for layer in model.modules()):
        return model
    expected = run_model(model)
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    for transform in (_fold_batch_norm, _use_channels_last):
        with suppress(Exception):
            candidate = copy.deepcopy(model)
            transform(candidate, run_model)
            if torch.allclose(run_model(candidate), expected, rtol=0, atol=_TOLERANCE * scale):
                model = candidate
    return model


def _use_channels_last(model: nn.Module, run_model: object) -> None:
    # A convolution's output has the memory format of its weights, so later layers follow.
    model.to(memory_format=torch.channels_last)


class _UseCounter(TorchFunctionMode):
    """Counts the operations on the tensors whose ids are in `counts`, except metadata queries."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: dict[int, int] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, int | torch.Size | torch.dtype | torch.device):
            for argument in (*args, *(kwargs or {}).values()):
                for item in argument if isinstance(argument, list | tuple) else [argument]:
                    if id(item) in self.counts:
                        self.counts[id(item)] += 1
        return result


def _fold_batch_norm(model: nn.Module, run_model: Callable[[nn.Module], Tensor]) -> None:
    """Trace a forward pass, and fold each batch norm that is a convolution's only consumer."""
    names = {layer: name for name, layer in model.named_modules()}
    calls: Counter[nn.Module] = Counter()
    counter, pairs = _UseCounter(), []
    # Each output is retained, so that its id is not reused.
    outputs: dict[int, tuple[nn.Conv2d, Tensor]] = {}

    def record_call(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls[layer] += 1
        if isinstance(layer, nn.Conv2d):
            outputs[id(output)], counter.counts[id(output)] = (layer, output), 0
        elif isinstance(layer, nn.BatchNorm2d) and id(inputs[0]) in outputs:
            pairs.append((*outputs[id(inputs[0])], layer))

    with ExitStack() as hooks:
        # Subclasses may do more, such as standardize weights or apply an activation.
        for layer in (module for module in names if type(module) in (nn.Conv2d, nn.BatchNorm2d)):
            hooks.enter_context(layer.register_forward_hook(record_call))
        with counter:
            run_model(model)
    for convolution, output, norm in pairs:
        if calls[convolution] == calls[norm] == counter.counts[id(output)] == 1:
            model.set_submodule(names[convolution], fuse_conv_bn_eval(convolution, norm))
            model.set_submodule(names[norm], nn.Identity())
