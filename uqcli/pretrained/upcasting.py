"""Computing in float32 with weights that stay memory-mapped in their 16-bit dtype."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.utils import parametrize

_HALF_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


class _ToFloat32(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def find_half_dtype(paths: Sequence[Path]) -> torch.dtype | None:
    """Return the 16-bit dtype of the safetensors files `paths`, if every tensor has it."""
    names: set[str] = set()
    for path in paths:
        if path.suffix != ".safetensors":
            return None
        with safe_open(path, "pt") as file:
            names |= {file.get_slice(key).get_dtype() for key in file.offset_keys()}
    return _HALF_DTYPES.get(names.pop()) if len(names) == 1 else None


def upcast_network(network: Any) -> bool:
    """Make a 16-bit network compute exactly as if it had been loaded in float32.

    The linear layers of the body convert their weight on each access. Return False, and change
    nothing, if the network has a buffer that its constructor rounded to 16 bits.
    """
    if any(buffer.dtype in _HALF_DTYPES.values() for buffer in network.buffers()):
        return False
    for layer in list(network.base_model.modules()):
        if type(layer) is nn.Linear:
            parametrize.register_parametrization(layer, "weight", _ToFloat32(), unsafe=True)
    for name, parameter in network.named_parameters():
        if not name.endswith("parametrizations.weight.original"):
            parameter.data = parameter.data.float()
    network.config.dtype = network.config.get_text_config().dtype = torch.float32
    return True
