"""In-memory data as named NumPy arrays."""

import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
lazy from torch.utils import data as torch_data

from uqcli.errors import InputError, format_reason
from uqcli.functional.arrays import is_tensor
from uqcli.io.dtypes import convert_to_numbers

_COLLATE_ROW_COUNT = 256


def convert_to_array(values: Any, name: str) -> np.ndarray:
    """Convert an array-like or a tensor on any device. Python objects become strings."""
    if is_tensor(values):
        return convert_to_numbers(values)
    try:
        array = np.asarray(values)
        if array.dtype == object:
            if any(item is None or item != item for item in array.flat):
                raise ValueError("it has missing values")
            array = np.array(array.tolist())
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot convert {name} to an array ({format_reason(error)}).",
            "Pass an array or a tensor with one complete row per example.",
        ) from None
    return array.astype(str) if array.dtype == object else array


def collect_arrays(data: Any, name: str) -> dict[str, np.ndarray]:
    """Return the arrays of `x`, an `(x, y)` pair, a mapping, a torch dataset or a DataLoader."""
    if "torch" in sys.modules and isinstance(data, torch_data.Dataset | torch_data.DataLoader):
        return _read_torch_dataset(data, name)
    if isinstance(data, tuple) and len(data) in (1, 2):
        data = dict(zip("xy", data, strict=False))
    elif not isinstance(data, Mapping):
        data = {"x": data}
    return {str(key): convert_to_array(value, f"'{key}' of {name}") for key, value in data.items()}


def _read_torch_dataset(data: Any, name: str) -> dict[str, np.ndarray]:
    """Read every item once, in index order, whether or not a DataLoader shuffles."""
    is_loader = isinstance(data, torch_data.DataLoader)
    dataset = data.dataset if is_loader else data
    if isinstance(dataset, torch_data.IterableDataset) or not hasattr(dataset, "__len__"):
        raise InputError(
            f"{name} cannot be read by index: {type(dataset).__name__} is not a map-style dataset.",
            "Pass a dataset with __getitem__ and __len__, or an (x, y) pair of arrays.",
        )
    indices = list_sampled_indices(data, name) if is_loader else range(len(dataset))
    collate = data.collate_fn if is_loader else torch_data.default_collate
    batches = []
    try:
        for chunk in itertools.batched(indices, _COLLATE_ROW_COUNT, strict=False):
            batch = collate([dataset[index] for index in chunk])
            if isinstance(batch, Sequence) and len(batch) > 2:
                raise ValueError(f"an item has {len(batch)} elements")
            batches.append(collect_arrays(tuple(batch) if isinstance(batch, list) else batch, name))
        return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
    except (TypeError, ValueError, RuntimeError, LookupError) as error:
        raise InputError(
            f"Cannot read the items of {name} ({format_reason(error)}).",
            "Pass a non-empty dataset whose items are x, (x, y) or a mapping, all of one shape.",
        ) from error


def list_sampled_indices(loader: Any, name: str) -> Sequence[int]:
    """Return a loader's rows in order. Those that a subset sampler omits may be held out."""
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if isinstance(sampler, torch_data.SequentialSampler | torch_data.RandomSampler):
        return range(len(sampler.data_source))
    if isinstance(sampler, torch_data.SubsetRandomSampler | Sequence | np.ndarray):
        return sorted(map(int, getattr(sampler, "indices", sampler)))
    raise InputError(
        f"{name} has a custom sampler or no batch size, so its rows cannot be listed.",
        "Pass its dataset, or a torch.utils.data.Subset of it.",
    )
