"""From the arguments of the public functions to configs and input items."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from uqcli.config.dataset import DatasetConfig
from uqcli.config.execution import ExecutionConfig
from uqcli.config.options import InferenceOptions, to_list, validate_option
from uqcli.config.read import ReadConfig
from uqcli.config.types import DISABLED, ComputeDtype, Split
from uqcli.errors import InputError, format_reason
from uqcli.functional.arrays import Array, get_namespace, is_tensor
from uqcli.io.dtypes import (
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    convert_to_numbers,
    get_dtype_name,
    to_numpy,
)
from uqcli.runtime.devices import parse_device
from uqcli.sources.read_options import parse_read_config
from uqcli.sources.stored_outputs import StoredOutputs
lazy from uqcli.config.inference import InferenceConfig
lazy from uqcli.io.tables import is_dataframe, open_dataframe

type Options = Mapping[str, Any]


def is_path(value: object) -> bool:
    """Return whether `value` is a string or a path."""
    return isinstance(value, str | os.PathLike)


def is_module(value: object) -> bool:
    """Return whether `value` is a `torch.nn.Module`, without importing torch."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def convert_logits(values: Any) -> Array:
    """Return an array or a tensor of numbers. A list of tensors is stacked."""
    if isinstance(values, list | tuple) and values and is_tensor(values[0]):
        values = get_namespace(values[0]).stack(values)
    elif not is_tensor(values):
        values = np.asarray(values)
    if get_dtype_name(values.dtype) not in FLOAT_DTYPES + INTEGER_DTYPES:
        raise TypeError(f"logits must be {', '.join(FLOAT_DTYPES)} or integers, not {values.dtype}")
    return values


def convert_outputs(outputs: Any, name: str) -> list[Any]:
    """Return the paths, modules, tables or arrays in `outputs`, which messages call `name`."""
    items = to_list(outputs)
    if items and all(is_path(item) or is_module(item) for item in items):
        return [os.fspath(item) if is_path(item) else item for item in items]
    if items and all(hasattr(item, "columns") and is_dataframe(item) for item in items):
        names = [f"{name}[{index}]" for index in range(len(items))] if len(items) > 1 else [name]
        return list(map(open_dataframe, items, names, strict=True))
    fix = "Give dense numbers of one shape. Concatenate batches, since a list holds members."
    with _wrap_conversion_errors(name, fix):
        values = convert_logits(outputs)
        array = values.detach() if is_tensor(values) and values.is_cuda else to_numpy(values)
    dtype = get_dtype_name(values.dtype)
    return [
        StoredOutputs(name, "", array, dtype, is_stacked_list=isinstance(outputs, list | tuple))
    ]


def convert_annotation(value: Any, name: str) -> Any:
    """Return labels, ids or a mask as a name, an open table or an array."""
    if value is None or is_path(value):
        return value and os.fspath(value)
    if hasattr(value, "to_frame") and hasattr(value, "iloc"):
        # The index of a pandas Series identifies its rows.
        value = value.to_frame(name)
    if hasattr(value, "columns") and is_dataframe(value):
        return open_dataframe(value, name)
    with _wrap_conversion_errors(name, "Give one value per row. Concatenate batches."):
        return convert_to_numbers(value) if is_tensor(value) else np.asarray(value)


@contextmanager
def _wrap_conversion_errors(name: str, fix: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot read {name} as an array ({format_reason(error)}).", fix) from None


def build_read_config(labels: Any, options: Options) -> ReadConfig:
    """Return the config for saved outputs, or for the outputs of models."""
    keys, axes, kinds, columns = (
        to_list(options.get(n)) for n in ("key", "axes", "kind", "columns")
    )
    classes = options.get("classes", ())
    annotations: dict[Any, Any] = {
        "labels": labels,
        "ids": options.get("ids"),
        "mask": options.get("mask"),
    }
    return replace(
        parse_read_config(keys, axes, kinds, options.get("floor")),
        columns=list(map(str, columns)),
        class_names=[
            str(n).strip() for n in (classes.split(",") if isinstance(classes, str) else classes)
        ],
        multilabel=options.get("multilabel", False),
        shift=options.get("shift", 0),
        annotations={n: convert_annotation(v, n) for n, v in annotations.items() if v is not None},
    )


def build_execution_config(options: Options) -> ExecutionConfig:
    """Return the requested device, thread limit and scheduler."""
    device = parse_device(str(options.get("device", "auto")))
    return ExecutionConfig(
        device=device, thread_count=options.get("threads"), scheduler=options.get("scheduler")
    )


def build_inference_config(options: Options) -> InferenceConfig:
    """Return the config of the options in `InferenceOptions`."""
    values = {name: options[name] for name in InferenceOptions.__annotations__ if name in options}
    values |= {name: to_list(values.get(name)) for name in ("model", "normalize")}
    dtypes = (str(dtype).removeprefix("torch.") for dtype in to_list(values.get("dtype")))
    values["dtype"] = [validate_option("dtype", dtype, ComputeDtype) for dtype in dtypes]
    return InferenceConfig(**values | {"model_arg": get_model_arguments(options)})


def get_model_arguments(options: Options) -> Any:
    """Return `model_arg` as a mapping, or as a list of KEY=VALUE strings."""
    arguments = options.get("model_arg")
    return arguments if isinstance(arguments, Mapping) else to_list(arguments)


def build_dataset_config(
    dataset: Any, name: str, labels: Any, options: Options, default_split: Split = "test"
) -> DatasetConfig:
    """Return the config of a name, a path, or in-memory data that messages call `name`."""
    labels, ids = os.fspath(labels) if is_path(labels) else labels, options.get("ids")
    data_dir = options.get("data_dir") or os.environ.get("UQ_DATA_DIR")
    return DatasetConfig(
        name=os.fspath(dataset) if is_path(dataset) else name,
        data=None if is_path(dataset) else dataset,
        split=options.get("split", default_split),
        is_split_explicit="split" in options,
        data_dir=data_dir and os.fspath(data_dir),
        labels=None if isinstance(labels, str) and labels == DISABLED else labels,
        ids=ids if isinstance(ids, str) else None,
        columns=[name for text in to_list(options.get("columns")) for name in str(text).split(",")],
        limit=options.get("limit"),
        multilabel=options.get("multilabel", False),
    )
