"""A directory of images, with a subdirectory per class or without labels."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from uqcli.datasets.dataset import Dataset
from uqcli.datasets.geometry import Geometry, create_square_geometry
from uqcli.datasets.image_formats import is_image_file
from uqcli.datasets.pixels import (
    create_array_images,
    create_file_images,
    is_stored_as_gray,
    read_image_size,
)
from uqcli.errors import InputError, format_list, format_reason
from uqcli.runtime.progress import track_progress
from uqcli.sources.labels import validate_labels

DEFAULT_TRAINING_SIDE = 64
_DECODE_BATCH_SIZE = 256


def list_images(path: str) -> Dataset:
    """List one image, or a directory's images sorted by path, without decoding them."""
    if os.path.isdir(path):
        directory, ids = path, sorted(_iterate_image_files(Path(path)))
    else:
        directory, *ids = os.path.split(path)
    if not ids:
        raise InputError(
            f"{directory} holds neither images nor idx files.",
            "Name a dataset file, or put images, such as .png or .jpg, in a directory per class.",
        )
    paths = [os.path.join(directory, name) for name in ids]
    dataset = Dataset(
        path, np.array(paths, object), files=paths, ids=np.array(ids, object), is_image_files=True
    )
    top_level = [name for name in ids if "/" not in name]
    if len(top_level) == len(ids):
        return dataset
    if top_level:
        raise InputError(
            f"{directory} has images outside its class directories: {format_list(top_level)}.",
            "Move them into the directory of their class, or out of the dataset.",
        )
    labels = np.array([name.partition("/")[0] for name in ids], object)
    return dataset._replace(labels=validate_labels(labels, (len(ids),), directory))


def attach_pixels(dataset: Dataset, geometry: Geometry, channel_count: int | None) -> Dataset:
    """Make listed images decode on access. By default, their headers give `channel_count`."""
    paths = dataset.x.tolist()
    is_gray = channel_count == 1 if channel_count else all(map(is_stored_as_gray, paths))
    return dataset._replace(x=create_file_images(paths, geometry, is_gray), geometry=geometry)


def resize_images(dataset: Dataset, geometry: Geometry) -> Dataset:
    """Resize and crop an array's images on access. `attach_pixels` does so for image files."""
    if dataset.is_image_files or not geometry.changes_images:
        return dataset
    if not dataset.has_images:
        raise InputError(f"{dataset.name} holds no images.", "Omit --resize and --crop.")
    return dataset._replace(x=create_array_images(dataset.x, geometry, dataset.name))


def decode_for_training(dataset: Dataset, geometry: Geometry) -> Dataset:
    """Decode listed images: grayscale if all are, and small squares if large or of mixed sizes."""
    if not geometry.changes_images:
        geometry = _select_default_geometry(dataset.x)
    dataset = attach_pixels(dataset, geometry, channel_count=3)
    x, is_gray = np.empty(dataset.x.shape, np.uint8), True
    with track_progress("Reading images", len(x)) as report_progress:
        for start in range(0, len(x), _DECODE_BATCH_SIZE):
            rows = slice(start, start + _DECODE_BATCH_SIZE)
            x[rows] = dataset.x[rows]
            is_gray = is_gray and bool((x[rows] == x[rows, :1]).all())
            report_progress(start)
    return dataset._replace(x=x[:, :1].copy() if is_gray else x)


def _select_default_geometry(paths: Iterable[str]) -> Geometry:
    sizes = set()
    for size in map(read_image_size, paths):
        if max(size) > 2 * DEFAULT_TRAINING_SIDE:
            return create_square_geometry(DEFAULT_TRAINING_SIDE)
        sizes.add(size)
    side = min(max(map(max, sizes)), DEFAULT_TRAINING_SIDE)
    return create_square_geometry(side) if len(sizes) > 1 else Geometry()


def _raise_listing_error(error: OSError) -> None:
    raise InputError(
        f"Cannot list {error.filename}: {format_reason(error)}.",
        "Make it readable, or move it out of the dataset.",
    )


def _iterate_image_files(root: Path) -> Iterator[str]:
    visited = set()
    for parent, subdirectories, names in root.walk(
        on_error=_raise_listing_error, follow_symlinks=True
    ):
        visited.add(parent.resolve())
        subdirectories[:] = [
            name
            for name in subdirectories
            if not name.startswith((".", "__MACOSX")) and (parent / name).resolve() not in visited
        ]
        prefix = parent.relative_to(root).as_posix()
        for name in names:
            if not name.startswith(".") and is_image_file(f"{parent}{os.sep}{name}"):
                yield f"{prefix}/{name}".removeprefix("./")
