"""Torch's functional optimizers. The `torch.optim` classes import `torch._dynamo`, in 0.9 s."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from uqcli.training.schedule import Schedule

# A short run needs a fast decay of the second moment.
_BETA2 = {"adam": 0.999, "adamw": 0.99}


class Optimizer:
    """An optimizer whose state is named tensors, which can be saved and restored in place."""

    def __init__(self, model: nn.Module, schedule: Schedule, device: str) -> None:
        self._schedule = schedule
        # A CUDA graph would freeze a number, but reads a tensor each time.
        self._learning_rate: Any = 0.0 if device == "cpu" else torch.zeros((), device=device)
        self._slots = {
            name: (p, torch.zeros_like(p), torch.zeros_like(p), torch.zeros((), device=p.device))
            for name, p in model.named_parameters()
            if p.requires_grad
        }

    @property
    def state(self) -> dict[str, Tensor]:
        return {
            f"{prefix}.{name}": tensor
            for name, (_, *slot) in self._slots.items()
            for prefix, tensor in zip(("mean", "square", "steps"), slot, strict=True)
        }

    def set_learning_rate(self, learning_rate: float) -> None:
        if torch.is_tensor(self._learning_rate):
            self._learning_rate.fill_(learning_rate)
        else:
            self._learning_rate = learning_rate

    @torch.no_grad()
    def apply_gradients(self) -> None:
        """Update the parameters, and clear their gradients."""
        slots = [(p, p.grad, *slot) for p, *slot in self._slots.values() if p.grad is not None]
        parameters, gradients, means, squares, steps = map(list, zip(*slots, strict=True))
        name, decay = self._schedule.optimizer, self._schedule.weight_decay
        options: dict[str, Any] = {"lr": self._learning_rate, "weight_decay": decay}
        if name == "sgd":
            options |= {"momentum": 0.9, "dampening": 0, "nesterov": False}
            sgd(parameters, gradients, means, fused=True, maximize=False, **options)
        else:
            options |= {"beta1": 0.9, "beta2": _BETA2[name], "eps": 1e-8, "amsgrad": False}
            options["decoupled_weight_decay"] = name == "adamw"
            adam(
                parameters,
                gradients,
                means,
                squares,
                [],
                steps,
                fused=True,
                maximize=False,
                **options,
            )
        for parameter in parameters:
            parameter.grad = None
