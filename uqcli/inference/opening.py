"""Selecting the `ModelSource` that suits the data."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from uqcli.config.inference import ModelSourceConfig
from uqcli.config.types import DISABLED
from uqcli.datasets.batches import collect_batches, find_batches
from uqcli.datasets.training import estimate_source_row_count
from uqcli.errors import InputError
from uqcli.inference.dataset_source import DatasetSource
from uqcli.inference.loader_source import LoaderSource
from uqcli.inference.loading import Model
from uqcli.inference.preparation import prepare_data
from uqcli.inference.source import ModelSource
lazy from uqcli.inference.remote_source import RemoteSource


def open_model_source(models: Sequence[Model], config: ModelSourceConfig) -> ModelSource:
    """Open the data of `config`, and run `models` on its first rows."""
    if config.execution.scheduler is not None:
        return RemoteSource(prepare_data(models, config), config)
    options, dataset = config.inference, config.dataset
    has_geometry = options.resize is not None or options.crop is not None
    # Without preprocessing to apply, an array in memory reaches the models as it is.
    includes_arrays = not (has_geometry or options.normalize or any(m.spec for m in models))
    includes_arrays &= not config.read.annotations.keys() - {"labels"}
    batches = find_batches(dataset.data, dataset.labels, includes_arrays)
    if batches is not None and all(model.spec for model in models):
        # These may be the models' training rows, which only a checksum of all rows reveals.
        records = (model.spec.training_record for model in models if model.spec)
        max_row_count = max(map(estimate_source_row_count, records))
        data, batches = collect_batches(batches, dataset.name, max_row_count)
        if data is not None:
            config, batches = replace(config, dataset=replace(dataset, data=data)), None
    if batches is None:
        return DatasetSource(prepare_data(models, config), config)
    # The labels of an array are part of its one batch.
    is_array = includes_arrays and isinstance(dataset.data, np.ndarray | Tensor)
    annotations = [
        role
        for role, value in config.read.annotations.items()
        if not (isinstance(value, str) and value == DISABLED)
        and not (is_array and role == "labels")
    ]
    if has_geometry or annotations or (dataset.is_split_explicit and config.role == "input"):
        raise InputError(
            f"{dataset.name} is read batch by batch, so --split, --resize, --crop, --ids, --mask "
            "and --labels do not apply to it.",
            "Yield mappings with the keys labels, ids and attention_mask, or pass a path.",
        )
    return LoaderSource(models, batches, config)
