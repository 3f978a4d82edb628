"""Selecting disjoint training and test rows, and recognizing the training rows later."""

import base64
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from uqcli.config.dataset import DatasetConfig
from uqcli.datasets.dataset import (
    PAPER_VALIDATION_FRACTION,
    Dataset,
    MissingSplitError,
    create_fixed_permutation,
    split_held_out,
)
from uqcli.datasets.geometry import Geometry
from uqcli.datasets.images import attach_pixels, decode_for_training
from uqcli.datasets.opening import open_dataset
from uqcli.errors import InputError, format_count, format_list
from uqcli.io.tensors.stored import wrap_read_errors
from uqcli.sources.labels import IGNORE_INDEX, list_class_names, map_to_class_indices

MAX_CLASS_COUNT = 100_000
_MAX_MASK_BYTES = 1 << 27
_MAX_CHUNK_VALUE_COUNT = 1 << 22


class TrainingData(NamedTuple):
    """The labels of both datasets are indices into the same class names."""

    train: Dataset
    test: Dataset


def open_training_data(
    config: DatasetConfig, test_config: DatasetConfig | None, test_labels: Any, geometry: Geometry
) -> TrainingData:
    """Open the training rows, and test rows from `test_config`, the test split or a hold-out."""
    train = open_dataset(config)
    if config.is_split_explicit and config.split == "test" and train.split is None:
        raise InputError(
            f"--split test cannot be applied, because {train.name} has no splits.",
            "Omit --split. A fifth of the rows is then held out for testing.",
        )
    if geometry.changes_images and not train.is_image_files:
        raise InputError("--resize applies only to a directory of images.", "Omit it.")
    if config.columns and not train.feature_names:
        raise InputError("--columns applies only to a table.", "Omit it.")
    train = train._replace(source_indices=np.arange(train.row_count))
    train = _drop_unlabeled_rows(train, "--labels")
    if train.is_image_files:
        train = decode_for_training(train, geometry)
    assert train.labels is not None
    class_names = list(train.class_names) or list_class_names(train.labels)
    if not 2 <= len(class_names) <= MAX_CLASS_COUNT:
        raise InputError(
            f"{train.name} has {format_count(len(class_names), 'class')}: "
            f"{format_list(class_names)}.",
            f"Provide labels of 2 to {MAX_CLASS_COUNT:,} classes.",
        )
    train = _encode_labels(train, class_names)
    if (test := _open_test_data(config, train, test_config, test_labels)) is None:
        train, test = split_held_out(train)
    train = _sample_rows(train, config.limit)
    if train.row_count < 2:
        raise InputError("Only one row is left to train on.", "Add rows, or raise --limit.")
    return TrainingData(train, _encode_labels(test, class_names))


def split_validation_set(dataset: Dataset, fraction: float) -> tuple[Dataset, Dataset]:
    """Return a deterministic `fraction` of the rows for validation, and the remaining rows."""
    if not fraction:
        return dataset.select_rows(slice(0)), dataset
    order = create_fixed_permutation(dataset.row_count)
    validation, train = map(np.sort, np.split(order, [int(fraction * dataset.row_count)]))
    return dataset.select_rows(validation), dataset.select_rows(train)


def compute_data_checksum(dataset: Dataset) -> str:
    """Return the CRC-32 of the encoded labels and the inputs, as 8 hexadecimal digits."""
    return _compute_checksum(dataset.x, np.arange(dataset.row_count), dataset.labels)


def describe_training_data(dataset: Dataset) -> dict[str, Any]:
    """Return the record entries with which `find_training_rows` needs no labels."""
    indices = np.arange(dataset.row_count)
    is_training = np.bincount(indices if dataset.source_indices is None else dataset.source_indices)
    return {
        "training_rows": {
            "mask": base64.b64encode(zlib.compress(np.packbits(is_training).data)).decode(),
            "shape": dataset.row_shape,
            "geometry": dataset.geometry.to_dict(),
            "first_input_checksum": _compute_checksum(dataset.x, indices[:1]),
            "input_checksum": _compute_checksum(dataset.x, indices),
        }
    }


def find_training_rows(
    dataset: Dataset, class_names: Sequence[str], record: Mapping[str, Any]
) -> np.ndarray | None:
    """Return a mask of the rows that a checkpoint was trained on, or None for other data.

    `dataset` has all its rows, as `open_dataset` returns it, and `record` is the checkpoint's
    `ModelSpec.training_record`.
    """
    if "rows" not in record:
        return None
    with wrap_read_errors("The training record of the checkpoint"):
        if dataset.row_count < record["rows"]:
            return None
        if summary := record.get("training_rows"):
            candidates = _list_recorded_selections(dataset, summary["mask"], record["rows"])
        else:
            candidates = _replay_selections(dataset, class_names, record)
        for indices, labels in candidates:
            # Images that cannot be decoded as in training are other data.
            with suppress(InputError):
                if _has_checksum(dataset, indices, labels, record):
                    return np.bincount(indices, minlength=dataset.row_count) > 0
    return None


def estimate_source_row_count(record: Mapping[str, Any]) -> int:
    """Return an upper estimate of the rows of the data that a checkpoint's rows came from."""
    with wrap_read_errors("The training record of the checkpoint"):
        mask = base64.b64decode(record.get("training_rows", {}).get("mask", ""))
        byte_count = len(zlib.decompressobj().decompress(mask, _MAX_MASK_BYTES))
        return 2 * max(8 * byte_count, int(record.get("rows", 0)))


type _Selection = tuple[np.ndarray, np.ndarray | None]
"""Row indices, and their encoded labels if the checksum covers labels."""


def _list_recorded_selections(dataset: Dataset, mask: str, row_count: int) -> Iterator[_Selection]:
    packed = zlib.decompressobj().decompress(base64.b64decode(mask), dataset.row_count // 8 + 1)
    indices = np.flatnonzero(np.unpackbits(np.frombuffer(packed, np.uint8))[: dataset.row_count])
    if len(indices) == row_count:
        yield indices, None
    elif dataset.row_count == row_count:
        yield np.arange(row_count), None


def _replay_selections(
    dataset: Dataset, class_names: Sequence[str], record: Mapping[str, Any]
) -> Iterator[_Selection]:
    """Yield each selection of `record["rows"]` rows that training could have made."""
    rows = Dataset(dataset.name, np.arange(dataset.row_count), dataset.labels, dataset.class_names)
    populations = []
    with suppress(InputError):
        rows = _drop_unlabeled_rows(rows, "--labels")
        populations.append(_encode_labels(rows, class_names))
        populations.insert(0, split_held_out(populations[0])[0])
    fraction = PAPER_VALIDATION_FRACTION if record["recipe"]["name"] == "paper" else 0.0
    estimate = int(record["rows"] / (1 - fraction))
    for population in populations:
        # The value of --limit is not recorded, but follows from the row count.
        for limit in range(estimate - 1, min(estimate + 1, population.row_count) + 1):
            if limit - int(fraction * limit) == record["rows"]:
                _, train = split_validation_set(_sample_rows(population, limit), fraction)
                yield train.x, train.labels


def _has_checksum(
    dataset: Dataset, indices: np.ndarray, labels: np.ndarray | None, record: Mapping[str, Any]
) -> bool:
    summary = record.get("training_rows") or record["preprocessing"]
    shape = tuple(summary["shape"])
    if dataset.is_image_files and not dataset.has_images and len(shape) == 3:
        geometry = Geometry.from_dict(summary["geometry"])
        dataset = attach_pixels(dataset.select_rows(indices), geometry, shape[0])
        indices = np.arange(len(indices))
    if dataset.row_shape != shape:
        return False
    if labels is not None:
        return bool(
            _compute_checksum(dataset.x, indices, labels) == record["recipe"]["data_checksum"]
        )
    return bool(
        _compute_checksum(dataset.x, indices[:1]) == summary["first_input_checksum"]
        and _compute_checksum(dataset.x, indices) == summary["input_checksum"]
    )


def _compute_checksum(x: Any, indices: np.ndarray, labels: np.ndarray | None = None) -> str:
    """Without `labels`, checksum inputs as the model receives them, whatever their stored dtype."""
    checksum = 0 if labels is None else zlib.crc32(np.ascontiguousarray(labels).data)
    is_exact = labels is not None or (x.ndim == 4 and x.dtype == np.uint8)
    step = max(1, _MAX_CHUNK_VALUE_COUNT // int(np.prod(x.shape[1:])))
    for start in range(0, len(indices), step):
        chunk = np.ascontiguousarray(x[indices[start : start + step]], None if is_exact else "<f4")
        checksum = zlib.crc32(chunk.data, checksum)
    return f"{checksum:08x}"


def _sample_rows(dataset: Dataset, limit: int | None) -> Dataset:
    if limit is None or limit >= dataset.row_count:
        return dataset
    # The first rows of sorted data would all be of one class.
    return dataset.select_rows(np.sort(create_fixed_permutation(dataset.row_count)[:limit]))


def _open_test_data(
    config: DatasetConfig, train: Dataset, test_config: DatasetConfig | None, labels: Any
) -> Dataset | None:
    """Return `test_config`'s rows or the labeled test split, or None if there is neither."""
    if test_config is None and train.split != "train":
        return None
    # A column or tensor name applies to another file too, but not to another split of one file.
    is_name = isinstance(config.labels, str) and not os.path.exists(config.labels)
    if test_config is not None and labels is None and is_name:
        labels = config.labels
    changes: dict[str, Any] = {"labels": labels, "columns": train.feature_names, "split": "test"}
    try:
        test = open_dataset(replace(test_config or config, data_dir=config.data_dir, **changes))
    except MissingSplitError:
        if test_config is None:
            return None
        raise
    if test_config is None and test.labels is None:
        return None
    if test.is_image_files:
        test = attach_pixels(test, train.geometry, train.row_shape[0]).select_rows(slice(None))
    if test.x.shape == train.x.shape and np.array_equal(test.x, train.x):
        raise InputError(
            f"The test rows of {test.name} are the training rows.",
            "Test on other data, or omit it, so that a fifth of the rows is held out.",
        )
    return _drop_unlabeled_rows(test, "--test-labels")


def _drop_unlabeled_rows(dataset: Dataset, option: str) -> Dataset:
    labels = dataset.labels
    if labels is None or (labels == IGNORE_INDEX).all():
        fix = f"Name their file or tensor with {option}."
        if columns := format_list(dataset.feature_names):
            fix = f"Name their file with {option}, or their column: {columns}."
        elif dataset.is_image_files:
            fix = f"Put the images in a directory per class, or pass a table of them as {option}."
        raise InputError(f"{dataset.name} has no labels.", fix)
    if labels.ndim > 1:
        raise InputError(
            f"{dataset.name} has labels of shape {labels.shape}.", "Provide one class per row."
        )
    is_labeled = labels != (str(IGNORE_INDEX) if labels.dtype == object else IGNORE_INDEX)
    return dataset if is_labeled.all() else dataset.select_rows(is_labeled)


def _encode_labels(dataset: Dataset, class_names: Sequence[str]) -> Dataset:
    assert dataset.labels is not None
    indices, unknown = map_to_class_indices(dataset.labels, dataset.class_names, class_names)
    if unknown:
        raise InputError(
            f"The test rows of {dataset.name} have classes that training lacks: "
            f"{format_list(unknown)}.",
            "Test on the same classes. To score out-of-distribution rows, use uq edl-predict.",
        )
    return dataset._replace(labels=indices, class_names=class_names)
