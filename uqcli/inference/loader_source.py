"""Models on a `DataLoader` or any other iterable of batches, which is read once."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from uqcli.config.inference import ModelSourceConfig
from uqcli.datasets.batches import concatenate_inputs, iterate_input_batches, peek_batches
from uqcli.datasets.dataset import Dataset
from uqcli.datasets.memory import convert_to_array
from uqcli.errors import InputError, format_list
from uqcli.functional.arrays import Array
from uqcli.inference.loading import Model
from uqcli.inference.preparation import attach_preprocessing
from uqcli.inference.runner_source import KIND_SAMPLE_SIZE, RunnerSource
from uqcli.inference.source import OutputChunk
from uqcli.sources.arrays import concatenate_arrays
from uqcli.sources.batch import OutputBatch
from uqcli.sources.labels import (
    IGNORE_INDEX,
    encode_labels,
    map_to_class_indices,
    reshape_labels,
    validate_multi_hot,
)
from uqcli.sources.metadata import InputMetadata, detect_label_format
from uqcli.sources.rows import RowIndex, select_scored_rows, validate_ids, validate_mask

# Scoring has a fixed cost per batch, so the outputs of small batches are concatenated first.
_MIN_CHUNK_VALUE_COUNT = 1 << 18


class _RawChunk(NamedTuple):
    outputs: Sequence[Array]
    labels: np.ndarray | None
    mask: np.ndarray | None
    ids: np.ndarray | None


class LoaderSource(RunnerSource):
    """Sequences of different lengths are indexed as if they were padded to the longest."""

    def __init__(
        self, models: Sequence[Model], loader: Iterable[Any], config: ModelSourceConfig
    ) -> None:
        self._name, self._scales_pixels = config.dataset.name, _takes_scaled_pixels(models, config)
        batches = iterate_input_batches(loader, self._name, config.dataset.limit)
        head, self._batches = peek_batches(batches, KIND_SAMPLE_SIZE)
        if not head:
            raise InputError(f"{self._name} yields no batch.", "Pass a new, non-empty DataLoader.")
        first, sample = head[0], concatenate_inputs(head)
        if self._scales_pixels:
            stored = sample._replace(x=convert_to_array(sample.x, self._name))
            models = attach_preprocessing(models, config.inference, stored, stored)
        super().__init__(models, self._convert_pixels(sample), config)
        row_shape = self.sample.models[0].row_shape
        if config.read.shift and len(row_shape) < 2:
            raise InputError("--shift needs batches of sequences.", "Omit it, or check --axes.")
        self.ignores_labels |= config.role == "ood" and len(row_shape) == 1
        self._ids: list[np.ndarray] = []
        self._sequence_indices, self._first_row = np.empty(0, int), 0
        labels = self._encode_labels(first.labels, (first.row_count, *row_shape[1:]))
        self.metadata = InputMetadata(
            files=[model.name for model in models],
            device=models[0].device,
            row_count=None,
            row_index=RowIndex(self.class_names, None, None, row_shape),
            label_format=detect_label_format(labels),
            is_pair=config.layout == "sides",
            shift=config.read.shift,
            inference=self._describe_inference(first),
        )

    def iterate_chunks(self) -> Iterator[OutputChunk]:
        for outputs, labels, mask, ids in self._iterate_raw_chunks():
            models = self.read_outputs(outputs)
            shape = models[0].row_shape
            if ids is not None:
                self._ids.append(validate_ids(ids, shape[:1], self._name))
            labels = self._encode_labels(labels, shape)
            yield OutputChunk(
                models,
                None if labels is None else labels.reshape(*shape, *labels.shape[1:]),
                mask if mask is not None and mask.shape == shape else None,
            )

    def iterate_batches(self) -> Iterator[OutputBatch]:
        positions, shapes, shift = [], list[tuple[int, ...]](), self.config.read.shift
        input_count = row_count = 0
        for models, labels, mask in self.iterate_chunks():
            shapes.append(shape := models[0].row_shape)
            input_count += shape[0]
            labels = None if labels is None else labels.reshape(-1, *labels.shape[len(shape) :])
            if labels is not None and (labels == IGNORE_INDEX).all():
                continue
            mask = None if mask is None else validate_mask(mask, shape, self._name)
            indices = select_scored_rows(shape, labels, mask, shift)
            stored = np.arange(math.prod(shape)) if indices is None else indices
            positions.append(position := np.array(np.unravel_index(stored, shape)))
            position[0] += input_count - shape[0]
            self._sequence_indices, self._first_row = position[0], row_count
            row_count += len(stored)
            labels = None if labels is None else labels[stored + shift]
            models = [model.select_rows(indices) for model in models]
            yield self._validate_batch(OutputBatch(models, labels))
        if not row_count:
            raise InputError(f"All labels of {self._name} are -100.", "Pass --labels none.")
        shape = (input_count, *map(int, np.max(shapes, axis=0)[1:]))
        indices = np.ravel_multi_index(tuple(np.concatenate(positions, axis=1)), shape)
        ids = np.concatenate(self._ids) if self._ids else None
        row_index = RowIndex(self.class_names, ids, indices, shape)
        self.metadata = replace(self.metadata, row_count=row_count, row_index=row_index)

    def get_sequence_indices(self, start: int, stop: int) -> np.ndarray:
        return self._sequence_indices[start - self._first_row : stop - self._first_row]

    def _iterate_raw_chunks(self) -> Iterator[_RawChunk]:
        pending: list[_RawChunk] = []
        first_row = value_count = 0
        for batch in self._batches:
            outputs = self.runner.compute_outputs(self._convert_pixels(batch), first_row)
            first_row += batch.row_count
            is_full = value_count >= _MIN_CHUNK_VALUE_COUNT
            if pending and (is_full or outputs[0].shape[2:] != pending[0].outputs[0].shape[2:]):
                yield _concatenate_chunks(pending)
                pending, value_count = [], 0
            mask = (
                None
                if "mask" in self.config.read.annotations
                else batch.named_inputs.get("attention_mask")
            )
            is_per_row = mask is not None and mask.shape == outputs[0].shape[1:-1]
            mask = torch.as_tensor(mask).cpu().numpy() if is_per_row else None
            pending.append(_RawChunk(outputs, batch.labels, mask, batch.ids))
            value_count += sum(math.prod(values.shape) for values in outputs)
        yield _concatenate_chunks(pending)

    def _convert_pixels(self, batch: Dataset) -> Dataset:
        is_bytes = self._scales_pixels and batch.has_images and batch.x.dtype == torch.uint8
        return batch._replace(x=batch.x / 255) if is_bytes else batch

    def _encode_labels(
        self, labels: np.ndarray | None, shape: tuple[int, ...]
    ) -> np.ndarray | None:
        if labels is None or self.ignores_labels:
            return None
        model = self.sample.models[0]
        labels = reshape_labels(self._normalize_dense_labels(labels), shape, self._name)
        if model.is_multilabel:
            return validate_multi_hot(labels, model.class_count, self._name)
        if labels.dtype.kind in "iu" and labels.ndim == 1:
            # `encode_labels` infers a coding from the labels, which could differ between batches.
            names = self.class_names or list(map(str, range(model.class_count)))
            indices, unknown = map_to_class_indices(labels.astype(np.int64), (), names)
            if unknown:
                raise InputError(
                    f"The labels of {self._name} include {format_list(unknown)}, but the classes "
                    f"are {format_list(names)}.",
                    "Count the labels from 0, or name the classes with --classes.",
                )
            return indices
        encoded = encode_labels(labels, model.class_count, self.class_names, self._name, None)
        # One batch may be one-hot while others hold distributions.
        return labels.astype(np.float64) if encoded.ndim < labels.ndim else encoded


def _takes_scaled_pixels(models: Sequence[Model], config: ModelSourceConfig) -> bool:
    """Return whether uq preprocesses the batches. Otherwise they reach the models unchanged."""
    return bool(config.inference.normalize) or all(model.spec for model in models)


def _concatenate_chunks(chunks: Sequence[_RawChunk]) -> _RawChunk:
    if len(chunks) == 1:
        return chunks[0]
    outputs, *annotations = zip(*chunks, strict=True)
    return _RawChunk(
        [concatenate_arrays([*arrays], axis=1) for arrays in zip(*outputs, strict=True)],
        *(None if arrays[0] is None else np.concatenate(arrays) for arrays in annotations),
    )
