"""The batches of a `DataLoader`, or of any other iterable, as datasets of tensors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, takewhile
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data

from uqcli.datasets.arrays import INPUT_NAMES
from uqcli.datasets.dataset import Dataset
from uqcli.datasets.memory import convert_to_array, list_sampled_indices
from uqcli.errors import InputError, format_list
from uqcli.sources.roles import LABEL_NAMES

_DEFAULT_BATCH_SIZE = 256


def find_batches(data: Any, labels: Any, includes_arrays: bool) -> Iterable[Any] | None:
    """Return the batches of `data`, or None if it is to be opened as a whole."""
    if isinstance(data, torch_data.Dataset):
        return torch_data.DataLoader(data, _DEFAULT_BATCH_SIZE)
    if isinstance(data, torch_data.DataLoader | Iterator) or _is_batch_list(data):
        return data  # type: ignore[no-any-return]
    x, y = data if isinstance(data, tuple) and len(data) == 2 else (data, None)
    if includes_arrays and isinstance(x, np.ndarray | torch.Tensor) and not isinstance(labels, str):
        return [(x, y if labels is None else labels)]
    return [data] if includes_arrays and isinstance(data, Mapping) and labels is None else None


def iterate_input_batches(
    batches: Iterable[Any], name: str, limit: int | None
) -> Iterator[Dataset]:
    """Yield the first `limit` rows of batches of the form x, (x, y) or a mapping."""
    for batch in batches:
        rows = _convert_batch(batch, name).select_rows(slice(limit))
        if rows.row_count:
            yield rows
        if limit is not None and not (limit := limit - rows.row_count):
            return


def peek_batches(
    batches: Iterator[Dataset], row_count: int
) -> tuple[list[Dataset], Iterator[Dataset]]:
    """Return the first batches, with at least `row_count` rows if there are so many, and all."""
    head, remaining_count = [], row_count
    while remaining_count > 0 and (batch := next(batches, None)) is not None:
        head.append(batch)
        remaining_count -= batch.row_count
    return head, chain(head, batches)


def concatenate_inputs(batches: Sequence[Dataset]) -> Dataset:
    """Return the inputs of the leading batches that have the shape of the first, without labels."""
    first = batches[0]
    batches = list(takewhile(lambda batch: batch.row_shape == first.row_shape, batches))
    named_inputs: Any = {
        name: _concatenate_tensors([batch.named_inputs[name] for batch in batches])
        for name in first.named_inputs
    }
    x = _concatenate_tensors([batch.x for batch in batches])
    return Dataset(first.name, x, named_inputs=named_inputs)


def collect_batches(
    batches: Iterable[Any], name: str, max_row_count: int
) -> tuple[Any, Iterable[Any]]:
    """Return data that opens as a whole if there are at most `max_row_count` rows, and the batches.

    A loader that can be read by index stays unread, so that its shuffling has no effect.
    """
    with suppress(InputError):
        if isinstance(batches, torch_data.DataLoader):
            row_count = len(list_sampled_indices(batches, name))
            return batches if row_count <= max_row_count else None, batches
    rows, all_rows = peek_batches(iterate_input_batches(batches, name, None), max_row_count + 1)
    is_uniform = len({batch.row_shape for batch in rows}) == 1
    if not is_uniform or sum(batch.row_count for batch in rows) > max_row_count:
        return None, all_rows
    x, y, ids = zip(*((convert_to_array(b.x, name), b.labels, b.ids) for b in rows), strict=True)
    columns = {"x": x, "y": y, "ids": ids}
    return {key: np.concatenate(a) for key, a in columns.items() if a[0] is not None}, all_rows


def _concatenate_tensors(tensors: Sequence[Any]) -> Any:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))


def _is_batch_list(data: Any) -> bool:
    first = data[0] if isinstance(data, list) and data else None
    # The default `collate_fn` gives lists, which differ from a row of numbers by their tensors.
    is_collated = isinstance(first, list) and any(map(torch.is_tensor, first[:1]))
    return is_collated or isinstance(first, tuple | Mapping)


def _convert_batch(batch: Any, name: str) -> Dataset:
    if isinstance(batch, Dataset):
        return batch
    if not isinstance(batch, Mapping):
        items = batch if isinstance(batch, list | tuple) else [batch]
        batch = dict(zip("xy", items if len(items) <= 2 else (), strict=False))
    values = {str(key): value for key, value in batch.items() if value is not None}
    labels, ids = (_pop_array(values, keys, name) for keys in (LABEL_NAMES, ("id", "ids")))
    tensors = {
        key: value if torch.is_tensor(value) else torch.tensor(value)
        for key, value in values.items()
        if torch.is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")
    }
    input_keys = _find_keys(tensors, INPUT_NAMES)[:1] or list(tensors)
    if len(input_keys) != 1 or not tensors[input_keys[0]].ndim:
        raise InputError(
            f"Cannot tell which part of a batch of {name} is the model's input.",
            "Yield x, (x, y), or a mapping with a key such as x, input_ids or pixel_values.",
        )
    x = tensors.pop(input_keys[0])
    if labels is not None and labels.shape[:1] != x.shape[:1]:
        raise InputError(
            f"{name} has {len(x):,} inputs, but labels of shape {labels.shape}.",
            "Give one label per input.",
        )
    named_inputs: Any = {key: t for key, t in tensors.items() if t.shape[:1] == x.shape[:1]}
    return Dataset(name, x, labels, ids=ids, named_inputs=named_inputs)


def _find_keys(values: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    return [key for name in names for key in values if key.lower() == name]


def _pop_array(values: dict[str, Any], names: Iterable[str], name: str) -> np.ndarray | None:
    keys = _find_keys(values, names)
    arrays = [convert_to_array(values.pop(key), f"'{key}' of {name}") for key in keys]
    if not all(np.array_equal(array, arrays[0]) for array in arrays[1:]):
        raise InputError(
            f"The entries {format_list(keys)} of a batch of {name} differ.",
            "Yield only one of them.",
        )
    return next(iter(arrays), None)
