"""Attaching labels to a dataset."""

import os
from collections.abc import Sequence

import numpy as np

from uqcli.config.dataset import DatasetConfig
from uqcli.datasets.dataset import Dataset
from uqcli.datasets.memory import convert_to_array
from uqcli.sources.annotations import read_annotation, read_named_labels
from uqcli.sources.labels import validate_labels, validate_multi_hot
from uqcli.sources.stored_outputs import RowAnnotation


def attach_labels(dataset: Dataset, labels: np.ndarray, config: DatasetConfig) -> Dataset:
    """Validate and attach one label per row, token or pixel, or multi-hot labels."""
    x, is_matrix = dataset.x, labels.ndim == 2 and len(labels) == dataset.row_count
    if config.multilabel and is_matrix and labels.dtype.kind in "biuf":
        labels = validate_multi_hot(labels, labels.shape[1], dataset.name)
    else:
        is_per_token = (
            is_matrix
            and labels.shape == x.shape
            and {x.dtype.kind, labels.dtype.kind} <= {"i", "u"}
            and not (abs(labels).sum(axis=1) == 1).all()
        )
        pixel_shapes = (len(x), *x.shape[2:]), (len(x), 1, *x.shape[2:])
        is_per_pixel = dataset.has_images and labels.shape in pixel_shapes
        shape = labels.shape if is_per_token or is_per_pixel else (len(x),)
        labels = validate_labels(labels, shape, dataset.name).reshape(shape)
    return dataset._replace(labels=labels, class_names=())


def attach_external_labels(
    dataset: Dataset, config: DatasetConfig, stored_names: Sequence[str] = ()
) -> Dataset:
    """Attach the array or the file in `config.labels`, if any, joined on ids if both have them.

    `stored_names` are the dataset's columns or tensors, which an error message suggests.
    """
    labels, row_count = config.labels, dataset.row_count
    if labels is None:
        return dataset
    if not isinstance(labels, str | os.PathLike):
        return attach_labels(dataset, convert_to_array(labels, "labels"), config)
    path = os.fspath(labels)
    if dataset.id_name and dataset.ids is not None and os.path.exists(path):
        ids = RowAnnotation(dataset.id_name, dataset.ids)
        return attach_labels(dataset, read_annotation(path, "labels", row_count, ids), config)
    values = read_named_labels(path, dataset.name, row_count, dataset.ids, stored_names)
    return attach_labels(dataset, values, config)
