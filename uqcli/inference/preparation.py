"""Opening a dataset in the form that the models expect."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import nn

from uqcli.config.inference import InferenceConfig, ModelSourceConfig
from uqcli.datasets.dataset import Dataset
from uqcli.datasets.geometry import parse_geometry
from uqcli.datasets.images import attach_pixels, resize_images
from uqcli.datasets.opening import open_dataset
from uqcli.datasets.training import find_training_rows
from uqcli.errors import InputError, format_count
from uqcli.inference.loading import Model
from uqcli.models.normalization import (
    NAMED_NORMALIZATIONS,
    NORMALIZATION_CHOICES,
    Normalization,
    parse_normalization,
)
from uqcli.models.precision import get_parameter_dtype
from uqcli.models.preprocessing import Preprocessing, Standardize
from uqcli.sources.labels import list_class_names
from uqcli.sources.metadata import TextMetadata
from uqcli.sources.read_options import broadcast_option


class PreparedData(NamedTuple):
    """Models that accept the rows of `dataset` as they are stored."""

    models: Sequence[Model]
    dataset: Dataset
    label_names: Sequence[str] = ()
    """The dataset's classes in order, including those beyond `limit`."""
    is_training_row: np.ndarray | None = None
    """Set if any model was trained on this dataset."""
    notes: Sequence[str] = ()
    text: TextMetadata | None = None


def prepare_data(models: Sequence[Model], config: ModelSourceConfig) -> PreparedData:
    """Open the dataset. A model of `uq` records its preprocessing; options give it for others."""
    specs = {model.name: model.spec for model in models if model.spec}
    request = config.dataset
    if first := next((spec.preprocessing for spec in specs.values()), None):
        columns = request.columns or first.feature_names
        request = replace(request, columns=columns, default_label_column=first.label_column)
    dataset, notes = open_dataset(request), []
    label_names = list_label_names(dataset)
    is_training_row = _find_training_rows(models, dataset)

    layers = [layer for model in models for layer in model.network.modules()]
    if not specs and _is_time_series(dataset, layers):
        dataset = dataset._replace(x=dataset.x[:, 0])
    if not specs and request.labels is None and _has_ambiguous_class_order(dataset):
        dataset = dataset._replace(labels=None)
        notes.append(
            "The model may count directory 10 before 2 or after it, so labels are left out. "
            "A table in --labels can give them."
        )
    dataset = dataset.select_rows(slice(request.limit))

    options = config.inference
    geometry = parse_geometry(options.resize, options.crop, options.interpolation)
    if dataset.is_image_files:
        geometries = {name: spec.preprocessing.geometry for name, spec in specs.items()}
        if not geometry.changes_images:
            geometry = get_shared_value(geometries, "image size") or geometry
        channel_counts = [
            *(spec.preprocessing.shape[0] for spec in specs.values()),
            *(
                len(item.mean)
                for item in _parse_normalizations(models, options)
                if item and len(item.mean) > 1
            ),
            *(layer.in_channels for layer in layers if isinstance(layer, nn.Conv2d)),
        ]
        dataset = attach_pixels(dataset, geometry, next(iter(channel_counts), None))
    resized = resize_images(dataset, geometry)
    models = attach_preprocessing(models, config.inference, resized, dataset)
    is_training_row = None if is_training_row is None else is_training_row[: request.limit]
    return PreparedData(models, resized, label_names, is_training_row, notes)


def list_label_names(dataset: Dataset) -> Sequence[str]:
    """Return the classes of `dataset` in order, if they have names."""
    has_text_labels = dataset.labels is not None and dataset.labels.dtype == object
    return list_class_names(np.asarray(dataset.labels)) if has_text_labels else dataset.class_names


def attach_preprocessing(
    models: Sequence[Model], config: InferenceConfig, dataset: Dataset, original: Dataset
) -> list[Model]:
    """Validate the inputs for each model, and prepend `config.normalize` to external ones.

    `original` is `dataset` before any resizing, whose range is cheaper to scan.
    """
    results, validated_peaks = [], set()
    for model, normalization in zip(models, _parse_normalizations(models, config), strict=True):
        preprocessing = (
            model.spec.preprocessing
            if model.spec
            else _build_preprocessing(model.name, normalization, dataset)
        )
        if preprocessing is not None:
            preprocessing.validate_shape(dataset, model.name)
            # For floats this scans the whole dataset, and members mostly expect the same range.
            if preprocessing.peak not in validated_peaks:
                preprocessing.validate_range(original, model.name)
                validated_peaks.add(preprocessing.peak)
            if not model.spec:
                standardize = Standardize(preprocessing, channels_last=False).to(model.device)
                standardize.output_dtype = get_parameter_dtype(model.network)
                model = model._replace(network=nn.Sequential(standardize, model.network))
        results.append(model)
    return results


def get_shared_value[T](values: Mapping[str, T], description: str) -> T | None:
    """Return the value on which all models, given by name, must agree."""
    first_name = next(iter(values), "")
    for name, value in values.items():
        if value != values[first_name]:
            raise InputError(
                f"{first_name} and {name} differ in their {description}.",
                "Give models of the same task.",
            )
    return values.get(first_name)


def get_shared_class_names(names: Mapping[str, Sequence[str]]) -> Sequence[str]:
    """Return the first model's class names, which the others must have in any letter case."""
    get_shared_value({model: [*map(str.casefold, names[model])] for model in names}, "classes")
    return next(iter(names.values()), ())


def _parse_normalizations(
    models: Sequence[Model], config: InferenceConfig
) -> Sequence[Normalization | None]:
    return broadcast_option(
        [*map(parse_normalization, config.normalize)], len(models), "--normalize"
    )


def _find_training_rows(models: Sequence[Model], dataset: Dataset) -> np.ndarray | None:
    # The members of an ensemble share their data.
    specs = {
        model.spec.training_record.get("recipe", {}).get("data_checksum"): model.spec
        for model in models
        if model.spec and model.spec.training_record
    }
    masks = [find_training_rows(dataset, s.class_names, s.training_record) for s in specs.values()]
    matches = [mask for mask in masks if mask is not None]
    return np.any(matches, axis=0) if matches else None


def _is_time_series(dataset: Dataset, layers: Sequence[nn.Module]) -> bool:
    """Return whether rows of two axes, which were read as gray images, feed a sequence model."""
    return (
        dataset.is_channel_added
        and dataset.x.dtype != np.uint8
        and any(isinstance(m, nn.Conv1d | nn.RNNBase | nn.MultiheadAttention) for m in layers)
        and not any(isinstance(layer, nn.Conv2d) for layer in layers)
    )


def _has_ambiguous_class_order(dataset: Dataset) -> bool:
    if not dataset.is_image_files or dataset.labels is None:
        return False
    directory_names = list(map(str, np.unique(dataset.labels)))
    return directory_names != sorted(directory_names)


def _build_preprocessing(
    model_name: str, normalization: Normalization | None, dataset: Dataset
) -> Preprocessing | None:
    if normalization is None and dataset.has_images:
        raise InputError(
            f"{model_name} does not say how its images were normalized, and a wrong guess would "
            "silently give wrong scores.",
            f"Pass --normalize as in its training: {NORMALIZATION_CHOICES}.",
        )
    if normalization is None or normalization is NAMED_NORMALIZATIONS["none"]:
        return None
    if len(normalization.mean) not in (1, dataset.row_shape[0]):
        raise InputError(
            f"--normalize has {format_count(len(normalization.mean), 'channel')}, but the inputs "
            f"of {dataset.name} have shape {dataset.row_shape}.",
            "Give one mean and standard deviation for all channels, or one for each.",
        )
    # The means reveal the scale that they were measured on.
    peak = 255.0 if dataset.has_images and max(normalization.mean) > 1 else 1.0
    if peak > 1 and dataset.x.dtype == np.uint8:
        raise InputError(
            "--normalize has means above 1, but uint8 pixels are first divided by 255.",
            "Divide the means and the standard deviations by 255 too.",
        )
    return Preprocessing(dataset.row_shape, *normalization, peak)
