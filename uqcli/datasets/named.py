"""Catalog datasets: read from the data directory, or downloaded into it once."""

import os
from pathlib import Path

import numpy as np
lazy from sklearn.datasets import load_digits

from uqcli.config.types import Split
from uqcli.datasets.catalog import CATALOG
from uqcli.datasets.cifar import find_cifar_files, read_cifar
from uqcli.datasets.dataset import Dataset, split_held_out, validate_inputs
from uqcli.errors import InputError
from uqcli.io.tensors import idx
from uqcli.sources.labels import validate_labels
lazy from uqcli.datasets.download import DownloadError, download_file

_MAX_DIGITS_PIXEL = 16


def open_named_dataset(name: str, split: Split, data_dir: str | None) -> Dataset:
    """Open a split of one of `DATASET_NAMES`."""
    if name == "digits":
        return _load_digits(split)
    root = get_data_directory(data_dir)
    files = _find_local_files(name, split, root) or _download_split(name, split, Path(root, name))
    images, labels = read_cifar(files, split) if name == "cifar10" else map(idx.read_idx, files)
    x, class_names = validate_inputs(images, files[0]), CATALOG[name].class_names
    labels = validate_labels(labels, x.shape[:1], files[0])
    if not 0 <= labels.min() <= labels.max() < len(class_names):
        raise InputError(
            f"{files[-1]} holds labels that {name} does not have.", "Delete it, and run again."
        )
    return Dataset(name, x, labels, class_names, split, files)


def get_data_directory(data_dir: str | None) -> str:
    """Return `data_dir`, or else the default cache directory."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return os.path.expanduser(data_dir or os.path.join(cache, "uq"))


def _find_local_files(name: str, split: Split, root: str) -> list[str]:
    """Local files may be recompressed copies, so their SHA-256 is not checked."""
    for child in (name, CATALOG[name].torchvision_directory):
        directory = os.path.join(root, child)
        if name == "cifar10":
            if files := find_cifar_files(directory, split):
                return files
        elif os.path.isdir(directory):
            for image_path in idx.find_image_files(directory, split):
                if label_path := idx.find_label_file(image_path):
                    return [image_path, label_path]
    return []


def _download_split(name: str, split: Split, directory: Path) -> list[str]:
    entry, user_mirror = CATALOG[name], os.environ.get("UQ_MIRROR")
    mirrors = [f"{user_mirror.rstrip('/')}/{name}/"] if user_mirror else entry.mirrors
    try:
        for file, sha256 in entry.files[split].items():
            if not (directory / file).exists():
                download_file([mirror + file for mirror in mirrors], sha256, directory / file)
    except DownloadError as error:
        # Training needs both splits, so the message names the files of both.
        required = {**entry.files[split], **entry.files["test"]}
        missing = ", ".join(file for file in required if not (directory / file).exists())
        raise InputError(
            f"Cannot download {name} ({error}).",
            f"Put {missing} from {entry.mirrors[0]} into {directory}, or pass the directory "
            "that has the dataset as --data-dir. --dataset digits needs no download.",
        ) from None
    return [str(directory / file) for file in entry.files[split]]


def _load_digits(split: Split) -> Dataset:
    digits = load_digits()
    x = (digits.images[:, None] / _MAX_DIGITS_PIXEL).astype(np.float32)
    dataset = Dataset("digits", x, digits.target.astype(np.int64), list("0123456789"))
    return split_held_out(dataset)[split == "test"]._replace(split=split)
