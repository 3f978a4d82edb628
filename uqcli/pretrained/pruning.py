"""Skipping the positions that an encoder's classification head never reads."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn


class _FirstPositionLinear(nn.Linear):
    """Computes position 0, and repeats the result at the other positions."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x[:, :1]).repeat(1, x.shape[1], 1)


@torch.no_grad()
def prune_last_layers(network: nn.Module, run_network: Callable[[], Tensor], length: int) -> None:
    """Restrict the linear layers after the last attention to the first of `length` positions.

    A layer qualifies if the logits are the same with NaN at all of its other positions.
    """
    if length < 2:
        return
    names: dict[nn.Module, str] = {m: n for n, m in network.named_modules() if type(m) is nn.Linear}
    calls: list[nn.Module] = []

    def record_call(layer: nn.Module, _: Any, output: Tensor) -> None:
        if output.shape[:-1] == (1, length):
            calls.append(layer)

    def invalidate_positions(_: nn.Module, __: Any, output: Tensor) -> None:
        output[:, 1:] = math.nan

    with ExitStack() as hooks:
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(record_call))
        expected = run_network()
    for layer in reversed(calls):
        with layer.register_forward_hook(invalidate_positions):
            if not torch.equal(run_network(), expected):
                return
        network.set_submodule(names[layer], _FirstPositionLinear(layer))
