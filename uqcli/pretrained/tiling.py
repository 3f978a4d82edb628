"""Two operations of a language model that run faster on a CPU in tiles than as one call."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_CLASS_TILE_SIZE, _TILES_PER_GROUP = 512, 32
_QUERY_TILE_SIZE = 64
# Torch's kernel skips masked keys only in blocks of 512, and so gains little below this length.
_MAX_TILED_LENGTH = 1024


class TiledOperations(TorchFunctionMode):
    """Tiles the float32 projection onto a vocabulary, and causal attention over a short window."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and not kwargs and _is_wide_projection(*args):
            return _project_tiles(*args[:2])
        if func is functional.scaled_dot_product_attention and _is_short_and_causal(args, kwargs):
            return _attend_tiles(*args, **kwargs | {"is_causal": False})
        return func(*args, **kwargs)


def _is_plain_float32(tensor: Tensor) -> bool:
    """Quantization libraries subclass tensors, and implement only some operations."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.dtype == torch.float32


def _is_wide_projection(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    is_wide = bias is None and _is_plain_float32(weight) and _is_plain_float32(x)
    return is_wide and len(weight) >= _TILES_PER_GROUP * _CLASS_TILE_SIZE


def _project_tiles(x: Tensor, weight: Tensor) -> Tensor:
    """Each thread multiplies whole tiles of `weight`, whose results stay in its cache."""
    rows, (class_count, width) = x.flatten(0, -2), weight.shape
    result = rows.new_empty(len(rows), class_count)
    tiled_count = class_count - class_count % _CLASS_TILE_SIZE
    tiles = weight[:tiled_count].reshape(-1, _CLASS_TILE_SIZE, width)
    targets = result[:, :tiled_count].view(len(rows), -1, _CLASS_TILE_SIZE).transpose(0, 1)
    for group, target in zip(*(t.split(_TILES_PER_GROUP) for t in (tiles, targets)), strict=True):
        target.copy_(torch.bmm(rows.expand(len(group), -1, -1), group.mT))
    result[:, tiled_count:] = rows @ weight[tiled_count:].T
    return result.view(*x.shape[:-1], -1)


def _is_short_and_causal(args: tuple[Tensor, ...], options: dict[str, Any]) -> bool:
    if len(args) != 3 or not options.get("is_causal") or options.get("attn_mask") is not None:
        return False
    query, key, _ = args
    is_short = 2 * _QUERY_TILE_SIZE < query.shape[-2] == key.shape[-2] <= _MAX_TILED_LENGTH
    return is_short and _is_plain_float32(query)


def _attend_tiles(*inputs: Tensor, **options: Any) -> Tensor:
    """A tile of queries attends only to the keys up to its end."""
    query, key, value = inputs
    length, tiles = query.shape[-2], []
    mask = query.new_full((length, length), -math.inf).triu_(1)
    for start in range(0, length, _QUERY_TILE_SIZE):
        stop = start + _QUERY_TILE_SIZE
        options["attn_mask"] = mask[start:stop, :stop]
        parts = query[..., start:stop, :], key[..., :stop, :], value[..., :stop, :]
        tiles.append(functional.scaled_dot_product_attention(*parts, **options))
    return torch.cat(tiles, dim=-2)
