"""The dtype that a network computes in."""

import torch
from torch import nn

from uqcli.config.types import ComputeDtype
from uqcli.models.preprocessing import Standardize


def cast_network(network: nn.Module, dtype: ComputeDtype | None) -> nn.Module:
    """Convert `network` in place. Inputs are still standardized before they are rounded."""
    if dtype is None:
        return network
    layers = [(m, m.mean, m.std) for m in network.modules() if isinstance(m, Standardize)]
    network.to(getattr(torch, dtype))
    for layer, mean, std in layers:
        layer.mean, layer.std, layer.output_dtype = mean, std, getattr(torch, dtype)
    return network


def get_parameter_dtype(network: nn.Module) -> torch.dtype:
    """Return the dtype of the first floating-point parameter, or else float32."""
    return next((p.dtype for p in network.parameters() if p.is_floating_point()), torch.float32)


def get_input_dtype(network: nn.Module) -> torch.dtype:
    """Return the dtype in which `network` takes floating-point inputs."""
    dtype = get_parameter_dtype(network)
    is_standardized = any(isinstance(m, Standardize) and m.output_dtype for m in network.modules())
    return torch.promote_types(dtype, torch.float32) if is_standardized else dtype
