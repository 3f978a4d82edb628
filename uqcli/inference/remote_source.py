"""Checkpoints on a Dask cluster: each worker loads the models once, and reads its own rows."""

import os
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import chdir, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
lazy from distributed import get_worker

from uqcli.config.inference import ModelSourceConfig
from uqcli.datasets.catalog import DATASET_NAMES
from uqcli.engine.cluster import map_on_cluster
from uqcli.errors import InputError
from uqcli.functional.arrays import Array
from uqcli.inference.dataset_source import DatasetSource
from uqcli.inference.loading import load_models
from uqcli.inference.preparation import PreparedData, prepare_data
from uqcli.io.dtypes import to_numpy
from uqcli.io.fingerprint import FileFingerprint, compute_fingerprint, validate_fingerprint
from uqcli.models.encoders import unload_modules
from uqcli.runtime.cache import get_cached_resource
from uqcli.runtime.devices import CLUSTER
from uqcli.sources.batch import OutputBatch
from uqcli.sources.source import Partition

# Enough to fill the batches of a GPU, whose size this process does not know.
_MAX_PARTITION_SIZE = 1024
_MAX_FINGERPRINT_COUNT = 8
# Models hold the state of their dropout, so a worker runs one task at a time.
_model_lock = threading.Lock()


class _SourceReference(NamedTuple):
    """How a worker opens the source."""

    cache_key: str
    paths: Sequence[str]
    config: ModelSourceConfig
    working_directory: str
    """Where `module:factory` is looked up."""
    files: Sequence[FileFingerprint]
    input_count: int


class RemoteSource(DatasetSource):
    """Runs only the first rows in this process."""

    def __init__(self, data: PreparedData, config: ModelSourceConfig) -> None:
        super().__init__(data, config)
        self.execution, self.metadata = config.execution, replace(self.metadata, device=CLUSTER)
        paths, config = [_resolve_path(model.name) for model in data.models], _resolve_paths(config)
        # A named dataset may be in each worker's own cache.
        is_shared = config.dataset.data_dir is not None or Path(config.dataset.name).exists()
        dataset_files = self.dataset.files[: _MAX_FINGERPRINT_COUNT * is_shared]
        files = dict.fromkeys([*paths, *config.inference.code_files, *dataset_files])
        fingerprints = [compute_fingerprint(path) for path in files if Path(path).is_file()]
        self._reference = _SourceReference(
            uuid.uuid4().hex, paths, config, os.getcwd(), fingerprints, self.dataset.row_count
        )

    def create_partitions(self, min_count: int) -> Iterator[Partition]:
        for inputs in self._split_inputs(min_count):
            indices, labels = self._locate_rows(inputs)
            if indices is None or len(indices):
                yield partial(_load_batch, self._reference, inputs, indices, labels)

    def _iterate_outputs(self) -> Iterator[tuple[range, list[np.ndarray]]]:
        function = partial(_fetch_outputs, self._reference)
        return map_on_cluster(str(self.execution.scheduler), function, self._split_inputs)

    def _split_inputs(self, min_count: int) -> Iterator[range]:
        """Split at batch boundaries, so that dropout draws the same masks as on one machine."""
        count, batch_size = self.dataset.row_count, self.runner.batch_size
        max_size = min(_MAX_PARTITION_SIZE, self.runner.max_chunk_size, count // min_count)
        step = batch_size * max(1, max_size // batch_size)
        return (range(start, min(start + step, count)) for start in range(0, count, step))


def _resolve_paths(config: ModelSourceConfig) -> ModelSourceConfig:
    """Make paths absolute, since a worker has another working directory."""
    dataset = config.dataset
    factories = [
        f"{_resolve_path(file) if file.endswith('.py') else file}{colon}{name}"
        for file, colon, name in (
            str(factory).rpartition(":") for factory in config.inference.model
        )
    ]
    dataset = replace(
        dataset,
        name=dataset.name if dataset.name.lower() in DATASET_NAMES else _resolve_path(dataset.name),
        data_dir=dataset.data_dir and str(Path(dataset.data_dir).expanduser().absolute()),
        labels=_resolve_path(dataset.labels) if isinstance(dataset.labels, str) else None,
    )
    inference = replace(config.inference, model=factories)
    read = replace(config.read, annotations={})
    return replace(config, dataset=dataset, inference=inference, read=read)


def _resolve_path(name: str) -> str:
    return str(Path(name).absolute()) if Path(name).exists() else name


def _open_source(reference: _SourceReference) -> DatasetSource:
    config, directory = reference.config, reference.working_directory
    for file in reference.files:
        validate_fingerprint(file)
    # The user's code may have changed since this worker last ran it.
    for code_directory in (directory, *map(os.path.dirname, config.inference.code_files)):
        unload_modules(code_directory)
    torch.set_num_threads(config.execution.thread_count or get_worker().state.nthreads)
    with chdir(directory) if Path(directory).is_dir() else nullcontext():
        models = load_models(
            reference.paths, config.inference, config.read.keys, config.execution.device
        )
        # The client decides which rows are scored.
        data = prepare_data(models, config)._replace(is_training_row=None)
    if data.dataset.row_count != reference.input_count:
        raise InputError(
            f"{data.dataset.name} has {data.dataset.row_count:,} rows, not "
            f"{reference.input_count:,}.",
            "Give every worker the same data.",
        )
    return DatasetSource(data, replace(config, role="reference"))


def _get_source(reference: _SourceReference) -> DatasetSource:
    return get_cached_resource(reference.cache_key, partial(_open_source, reference))


def _compute_outputs(reference: _SourceReference, inputs: range) -> list[Array]:
    with _model_lock:
        source = _get_source(reference)
        rows = source.dataset.select_rows(slice(inputs.start, inputs.stop))
        return source.runner.compute_outputs(rows, inputs.start)


def _fetch_outputs(reference: _SourceReference, inputs: range) -> tuple[range, list[np.ndarray]]:
    return inputs, list(map(to_numpy, _compute_outputs(reference, inputs)))


def _load_batch(
    reference: _SourceReference,
    inputs: range,
    indices: np.ndarray | None,
    labels: np.ndarray | None,
) -> OutputBatch:
    models = _get_source(reference).read_outputs(_compute_outputs(reference, inputs))
    return OutputBatch([model.select_rows(indices) for model in models], labels)
