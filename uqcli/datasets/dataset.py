"""The dataset type, input validation and the deterministic hold-out split."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from uqcli.datasets.geometry import Geometry
from uqcli.errors import InputError

HELD_OUT_FRACTION = 0.2
PAPER_VALIDATION_FRACTION = 0.1
SPLIT_ALIASES = {
    "train": ("train", "training"),
    "test": ("test", "testing", "val", "valid", "validation", "dev", "eval"),
}
_CHANNEL_COUNTS = (1, 3, 4)
_MAX_CHUNK_VALUE_COUNT = 1 << 22


class MissingSplitError(InputError):
    """The data has splits, but not the requested one."""


class Dataset(NamedTuple):
    """Input rows, which are images if each has three axes: (channels, height, width)."""

    name: str
    x: Any
    """An array or `LazyImages`. For image files, their paths until `attach_pixels` is called."""
    labels: np.ndarray | None = None
    """An integer or a string per row, token or pixel, or a multi-hot matrix."""
    class_names: Sequence[str] = ()
    """The names of integer labels, if known."""
    split: str | None = None
    """None if the data has no splits."""
    files: Sequence[str] = ()
    """Every file that is read, and so must not be overwritten."""
    feature_names: Sequence[str] = ()
    label_column: str | None = None
    ids: np.ndarray | None = None
    """Per row, its relative image path, or the value of the id column or tensor."""
    id_name: str | None = None
    """The column or tensor that `ids` was read from."""
    is_image_files: bool = False
    is_channel_added: bool = False
    """Whether the rows were stored with two axes, and are assumed to be grayscale images."""
    geometry: Geometry = Geometry()
    """The transform that is applied to image files."""
    named_inputs: Mapping[str, np.ndarray] = frozendict()
    """Keyword arguments for a model, such as its attention mask."""
    source_indices: np.ndarray | None = None
    """For training data, the index of each row in the dataset as it was opened."""

    @property
    def base_name(self) -> str:
        """The name without its directories, for files that may be published."""
        return os.path.basename(os.path.abspath(self.name))

    @property
    def row_count(self) -> int:
        return len(self.x)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self.x.shape[1:])

    @property
    def has_images(self) -> bool:
        return len(self.row_shape) == 3

    def select_rows(self, rows: np.ndarray | slice) -> Dataset:
        """Return the subset given by indices, a boolean mask or a slice."""
        return self._replace(
            x=self.x[rows],
            labels=None if self.labels is None else self.labels[rows],
            ids=None if self.ids is None else self.ids[rows],
            named_inputs={name: values[rows] for name, values in self.named_inputs.items()},
            source_indices=None if self.source_indices is None else self.source_indices[rows],
        )


def validate_inputs(values: np.ndarray, name: str) -> np.ndarray:
    """Return `values` as rows of features, or as channels-first images."""
    if not values.ndim or not values.size:
        raise InputError(
            f"{name} has no rows of input: its shape is {values.shape}.",
            "Check the step that saved it.",
        )
    if values.dtype.kind == "f":
        _validate_finite(values, name)
    if values.ndim in (1, 3):
        return values[:, None]
    if values.ndim == 4 and values.shape[-1] in _CHANNEL_COUNTS and values.shape[1] > 4:
        return np.moveaxis(values, -1, 1)
    return values


def split_held_out(dataset: Dataset) -> tuple[Dataset, Dataset]:
    """Return training and test rows, deterministically holding out a fifth of each class."""
    assert dataset.labels is not None
    order = create_fixed_permutation(dataset.row_count)
    order = order[np.argsort(dataset.labels[order], kind="stable")]
    _, starts, sizes = np.unique(dataset.labels[order], return_index=True, return_counts=True)
    index_in_class = np.arange(dataset.row_count) - np.repeat(starts, sizes)
    is_test = index_in_class < np.repeat(np.round(HELD_OUT_FRACTION * sizes), sizes)
    if not is_test.any():
        raise InputError(
            f"{dataset.name} has no class with three rows or more, so no row can be held out.",
            "Check that its labels are classes, and not ids or measurements.",
        )
    test = dataset.select_rows(np.sort(order[is_test]))._replace(split="held out")
    return dataset.select_rows(np.sort(order[~is_test])), test


def create_fixed_permutation(row_count: int) -> np.ndarray:
    """Return a permutation that is stable across NumPy releases, as only `RandomState` is."""
    return np.random.RandomState(0).permutation(row_count)


def _validate_finite(values: np.ndarray, name: str) -> None:
    step = max(1, _MAX_CHUNK_VALUE_COUNT // values[0].size)
    for start in range(0, len(values), step):
        is_finite = abs(values[start : start + step]) <= np.finfo(np.float32).max
        if not is_finite.all():
            row, *index = np.argwhere(~is_finite)[0].tolist()
            raise InputError(
                f"{name} holds {values[start + row, *index]} in row {start + row}, at {index}.",
                "Replace missing values, or drop the row: a model needs finite float32 input.",
            )
