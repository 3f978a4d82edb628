"""Datasets of named arrays, in a tensor file or in memory."""

import os
from collections.abc import Mapping
from functools import partial

import numpy as np

from uqcli.config.dataset import DatasetConfig
from uqcli.config.types import DISABLED
from uqcli.datasets.dataset import SPLIT_ALIASES, Dataset, MissingSplitError, validate_inputs
from uqcli.datasets.labels import attach_external_labels, attach_labels
from uqcli.errors import InputError, format_list
from uqcli.io.dtypes import FLOAT_DTYPES, INTEGER_DTYPES
from uqcli.io.tensors.lookup import find_tensor, load_tensor
from uqcli.io.tensors.stored import StoredTensor, TensorFile
from uqcli.sources.roles import LABEL_NAMES
from uqcli.sources.rows import validate_ids

INPUT_NAMES = ("x", "images", "inputs", "features", "data", "input_ids", "pixel_values", "image")
TOKENIZER_INPUTS = ("attention_mask", "token_type_ids")


def wrap_arrays(arrays: Mapping[str, np.ndarray]) -> TensorFile:
    """Present in-memory arrays as a tensor file."""
    return TensorFile(
        {
            name: StoredTensor(values.dtype.name, values.shape, partial(np.asarray, values))
            for name, values in arrays.items()
        }
    )


def read_array_dataset(file: TensorFile, config: DatasetConfig) -> Dataset:
    """Read the inputs, labels and ids of `config.split`, or all rows if there are no splits."""
    path = config.name
    suffixes = {
        split: alias
        for split, aliases in SPLIT_ALIASES.items()
        for alias in reversed(aliases)
        if find_tensor(file, INPUT_NAMES, alias)
    }
    suffix = suffixes.get(config.split)
    label_key = id_key = None
    if config.labels is None:
        label_key = find_tensor(file, LABEL_NAMES, suffix)
    elif isinstance(config.labels, str) and not os.path.exists(config.labels):
        label_key = config.labels if config.labels in file.tensors else None
    if config.ids != DISABLED:
        id_names = [config.ids.lower().replace(".", "_")] if config.ids else ["id", "ids"]
        id_key = find_tensor(file, id_names, suffix) or (config.ids and find_tensor(file, id_names))

    key = find_tensor(file, INPUT_NAMES, suffix)
    remaining = [name for name in file.tensors if name not in (label_key, id_key)]
    if key is None and not suffixes and len(remaining or file.tensors) == 1:
        (key,) = remaining or file.tensors
        label_key, id_key = (None if name == key else name for name in (label_key, id_key))
    if key is None:
        raise MissingSplitError(
            f"{path} has no 'x' or 'x_{config.split}' among {format_list(file.tensors)}.",
            "Select the other --split." if suffixes else "Name the inputs 'x' and the labels 'y'.",
        )
    values = load_tensor(path, file, key)
    if values.dtype.name not in (*FLOAT_DTYPES, *INTEGER_DTYPES, "bool"):
        raise InputError(f"{path} holds inputs of dtype {values.dtype}.", "Save them as numbers.")
    x = validate_inputs(values, path)
    dataset = Dataset(
        path,
        x,
        split=config.split if suffixes else None,
        is_channel_added=values.ndim == 3,
        named_inputs=_load_named_inputs(file, suffix, x.shape, path),
    )
    # A tensor that is only named like ids may be something else, such as token ids.
    if id_key and (config.ids or _is_id_tensor(file.tensors[id_key], len(x))):
        ids = validate_ids(load_tensor(path, file, id_key), (len(x),), path)
        dataset = dataset._replace(ids=ids, id_name=id_key)
    if label_key is None:
        return attach_external_labels(dataset, config, list(filter(None, file.tensors)))
    return attach_labels(dataset, load_tensor(path, file, label_key), config)


def _is_id_tensor(tensor: StoredTensor, row_count: int) -> bool:
    return tensor.shape == (row_count,) and tensor.dtype != "object"


def _load_named_inputs(
    file: TensorFile, suffix: str | None, shape: tuple[int, ...], path: str
) -> dict[str, np.ndarray]:
    named_inputs = {
        name: load_tensor(path, file, key)
        for name in TOKENIZER_INPUTS
        if (key := find_tensor(file, [name], suffix))
    }
    for name, values in named_inputs.items():
        if name == "attention_mask" and not values.any():
            raise InputError(f"The {name} of {path} is all 0.", "Mark non-padding tokens with 1.")
        if values.shape != shape:
            raise InputError(
                f"{path} has inputs of shape {shape}, but {name} of shape {values.shape}.",
                "Save them as the tokenizer returned them.",
            )
    return named_inputs
