"""Opening a dataset in any supported form."""

import os
import re
from dataclasses import replace
from pathlib import Path

from uqcli.config.dataset import DatasetConfig
from uqcli.config.types import Split
from uqcli.datasets import corrupted
from uqcli.datasets.arrays import read_array_dataset, wrap_arrays
from uqcli.datasets.catalog import DATASET_NAMES
from uqcli.datasets.dataset import SPLIT_ALIASES, Dataset, MissingSplitError, validate_inputs
from uqcli.datasets.features import read_table_dataset
from uqcli.datasets.image_formats import has_image_extension
from uqcli.datasets.images import list_images
from uqcli.datasets.labels import attach_external_labels
from uqcli.datasets.memory import collect_arrays
from uqcli.datasets.named import get_data_directory, open_named_dataset
from uqcli.errors import InputError
from uqcli.io.tables import is_dataframe, open_dataframe, open_table
from uqcli.io.tensors import TABLE_FORMATS, detect_format, idx, open_tensor_file
from uqcli.sources.labels import validate_labels


def open_dataset(config: DatasetConfig) -> Dataset:
    """Open `config.split`, or all rows of data that has no splits. Image files are only listed.

    A catalog name takes precedence over a path. `config.limit` is not applied.
    """
    if config.data is not None:
        return _open_in_memory(config)
    path, family = config.name, config.name.lower().partition("/")[0]
    if path.lower() in DATASET_NAMES:
        dataset = open_named_dataset(path.lower(), config.split, config.data_dir)
    elif family == corrupted.CIFAR and not os.path.isfile(path):
        dataset = corrupted.open_cifar_c(path, get_data_directory(config.data_dir))
    elif family == corrupted.IMAGENET and not os.path.exists(path):
        directory = corrupted.find_imagenet_c_directory(path, get_data_directory(config.data_dir))
        dataset = list_images(directory)._replace(name=path)
    elif not os.path.exists(path):
        raise InputError(
            f"--dataset {path} is neither a known name nor a path that exists.",
            f"Check the path, or use one of: {', '.join(DATASET_NAMES)}.",
        )
    elif os.path.isdir(path):
        dataset = _open_directory(path, config.split)._replace(name=path)
    elif has_image_extension(path):
        dataset = list_images(path)
    elif idx.is_idx(path):
        dataset = _read_idx_dataset(path)
    elif detect_format(path) in TABLE_FORMATS:
        return read_table_dataset(open_table(path), config)._replace(files=[path])
    else:
        return read_array_dataset(open_tensor_file(path), config)._replace(files=[path])
    return attach_external_labels(dataset, config)


def _open_in_memory(config: DatasetConfig) -> Dataset:
    data = config.data
    if isinstance(data, tuple) and len(data) == 2 and is_dataframe(data[0]):
        data, labels = data
        config = replace(config, labels=labels) if config.labels is None else config
    if is_dataframe(data):
        return read_table_dataset(open_dataframe(data, config.name), config)
    return read_array_dataset(wrap_arrays(collect_arrays(data, config.name)), config)


def _open_directory(path: str, split: Split) -> Dataset:
    if any(idx.find_image_files(path, name) for name in SPLIT_ALIASES):
        files = idx.find_image_files(path, split)
        if len(files) != 1:
            raise MissingSplitError(
                f"{path} has {len(files)} idx files of {split} images, expected 1.",
                "Name the file to read, or select the other --split.",
            )
        return _read_idx_dataset(files[0])._replace(split=split)
    subdirectories = _find_split_directories(Path(path))
    if not subdirectories:
        return list_images(path)
    if split not in subdirectories:
        raise MissingSplitError(f"{path} has no {split} subdirectory.", "Pass --split train.")
    return list_images(os.path.join(path, subdirectories[split].name))._replace(split=split)


def _find_split_directories(root: Path) -> dict[str, Path]:
    """Return each split's subdirectory, such as `train` or `seg_test`; none if they are classes."""
    by_suffix = {re.split("[-_ ]", d.name.lower())[-1]: d for d in sorted(root.glob("[!.]*/"))}
    directories = {
        split: by_suffix[alias]
        for split, aliases in SPLIT_ALIASES.items()
        for alias in reversed(aliases)
        if alias in by_suffix
    }
    # Without a test directory or class subdirectories, "train" is a class of vehicles.
    train = directories.get("train")
    return directories if train and ("test" in directories or any(train.glob("[!.]*/"))) else {}


def _read_idx_dataset(path: str) -> Dataset:
    x, label_path = validate_inputs(idx.read_idx(path), path), idx.find_label_file(path)
    if label_path is None:
        return Dataset(path, x, files=[path])
    labels = validate_labels(idx.read_idx(label_path), x.shape[:1], path)
    return Dataset(path, x, labels, files=[path, label_path])
