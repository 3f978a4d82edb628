"""Models on a dataset with random access."""

import copy
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Self

import numpy as np

from uqcli.config.inference import ModelSourceConfig
from uqcli.config.types import DISABLED, Role
from uqcli.errors import InputError, format_count
from uqcli.functional.arrays import Array
from uqcli.inference.preparation import PreparedData
from uqcli.inference.runner_source import RunnerSource
from uqcli.inference.source import OutputChunk, SavedLayout
from uqcli.sources.annotations import build_missing_annotation_error
from uqcli.sources.batch import OutputBatch
from uqcli.sources.labels import IGNORE_INDEX, map_to_class_indices, validate_multi_hot
from uqcli.sources.metadata import InputMetadata, detect_label_format
from uqcli.sources.rows import RowIndex, select_scored_rows, validate_ids, validate_mask
from uqcli.sources.saved import load_external_annotation
from uqcli.sources.source import compute_sequence_indices


class DatasetSource(RunnerSource):
    """Scores the rows that no mask leaves out and, by default, that no model was trained on."""

    def __init__(self, data: PreparedData, config: ModelSourceConfig) -> None:
        super().__init__(data.models, data.dataset, config)
        self.data, self.dataset = data, data.dataset
        self.row_shape = (self.dataset.row_count, *self.sample.models[0].row_shape[1:])
        self._rows_per_input = math.prod(self.row_shape[1:])
        self.labels, unknown_labels = self._encode_labels()
        self.mask = self._load_mask()
        self.is_selected, notes = self._select_inputs()
        """Per input, or None for all."""
        ids = self._load_annotation("ids") if "ids" in config.read.annotations else self.dataset.ids
        ids = None if ids is None else validate_ids(ids, self.row_shape, self.dataset.name)
        has_row_images = self.dataset.has_images and len(self.row_shape) == 1
        self.metadata = InputMetadata(
            files=[model.name for model in data.models],
            device=data.models[0].device,
            row_count=None,
            row_index=RowIndex(self.class_names, ids, None, self.row_shape),
            is_pair=config.layout == "sides",
            shift=config.read.shift,
            inference=self._describe_inference(self.dataset)._replace(
                dataset_files=self.dataset.files,
                unknown_labels=unknown_labels,
                images=self.dataset.x if has_row_images else None,
            ),
            text=data.text,
            notes=[*data.notes, *notes],
        )
        self._select_rows(self.is_selected)

    def include_training_rows(self) -> Self | None:
        """Return the source of all rows, if training rows are left out of this one by default."""
        if self.is_selected is None or self.config.dataset.is_split_explicit:
            return None
        source = copy.copy(self)
        source._select_rows(None)
        return source

    def get_saved_layout(self) -> SavedLayout:
        annotations = {"labels": self.labels, "attention_mask": self.mask}
        return SavedLayout(self.row_shape, annotations, self.is_selected)

    def iterate_chunks(self) -> Iterator[OutputChunk]:
        for inputs, outputs in self._iterate_outputs():
            index = slice(inputs.start, inputs.stop)
            labels, mask = (None if v is None else v[index] for v in (self.labels, self.mask))
            yield OutputChunk(self.read_outputs(outputs), labels, mask)

    def iterate_batches(self) -> Iterator[OutputBatch]:
        for inputs, outputs in self._iterate_outputs():
            indices, labels = self._locate_rows(inputs)
            if indices is None or len(indices):
                models = [model.select_rows(indices) for model in self.read_outputs(outputs)]
                yield self._validate_batch(OutputBatch(models, labels))
                del models
            # One chunk of a language model's outputs can take gigabytes.
            del outputs

    def get_sequence_indices(self, start: int, stop: int) -> np.ndarray:
        return compute_sequence_indices(self.metadata.row_index, start, stop)

    def _iterate_outputs(self) -> Iterator[tuple[range, list[Array]]]:
        step = self.runner.chunk_size
        starts = range(0, self.dataset.row_count, step)
        with ThreadPoolExecutor(1) as reader:
            slices = (slice(start, start + step) for start in starts)
            chunks = reader.map(self.dataset.select_rows, slices, buffersize=1)
            for start, rows in zip(starts, chunks, strict=True):
                yield range(start, start + rows.row_count), self.runner.compute_outputs(rows, start)

    def _locate_rows(self, inputs: range) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Return the indices and labels of the scored rows in `inputs`. None indexes all rows."""
        start, stop = inputs.start * self._rows_per_input, inputs.stop * self._rows_per_input
        if (indices := self.metadata.row_index.indices) is not None:
            offset, (start, stop) = start, indices.searchsorted([start, stop]).tolist()
            indices = indices[start:stop] - offset
        return indices, None if self._row_labels is None else self._row_labels[start:stop]

    def _select_rows(self, is_selected: np.ndarray | None) -> None:
        shape, shift, name = self.row_shape, self.config.read.shift, self.dataset.name
        masks = [validate_mask(m, shape, name) for m in (self.mask, is_selected) if m is not None]
        labels = self.labels
        labels = None if labels is None else labels.reshape(-1, *labels.shape[len(shape) :])
        indices = select_scored_rows(shape, labels, np.all(masks, axis=0) if masks else None, shift)
        self._row_labels = labels if labels is None or indices is None else labels[indices + shift]
        self.metadata = replace(
            self.metadata,
            row_count=math.prod(shape) if indices is None else len(indices),
            row_index=self.metadata.row_index._replace(indices=indices),
            label_format=detect_label_format(self._row_labels),
        )

    def _select_inputs(self) -> tuple[np.ndarray | None, list[str]]:
        """Apply `split` to data without splits, and keep training rows out of the metrics."""
        request = self.config.dataset
        name = self.dataset.name
        is_training = self.data.is_training_row
        if is_training is None:
            if self.dataset.split is None:
                self._reject_explicit_split(self.dataset)
            return None, []
        if request.is_split_explicit and request.split == "train":
            note = "These are training rows, so the results are optimistic."
            return None if self.dataset.split else is_training, [note]
        if is_training.all():
            raise InputError(
                f"The model was trained on all {len(is_training):,} rows read from {name}, so "
                "their results would be optimistic.",
                "Give held-out data, or pass --split train to score them all the same.",
            )
        count = format_count(int(is_training.sum()), "row")
        return ~is_training, [f"The model was trained on {count} of this data, which are left out."]

    def _encode_labels(self) -> tuple[np.ndarray | None, list[str]]:
        """Return the labels as the formulas take them, and the classes that the models lack."""
        labels, model = self.dataset.labels, self.sample.models[0]
        if labels is None or self.ignores_labels:
            return None, []
        if model.is_multilabel:
            return validate_multi_hot(labels, model.class_count, self.dataset.name), []
        if (labels := self._normalize_dense_labels(labels)).shape != self.row_shape:
            return None, []
        # An external model's classes are assumed to be in the order of the dataset's.
        names = self.class_names or self.data.label_names
        if len(names) != model.class_count:
            names = list(map(str, range(model.class_count)))
        labels, unknown = map_to_class_indices(labels, self.dataset.class_names, names)
        if not unknown and (labels == IGNORE_INDEX).all():
            unknown = [str(IGNORE_INDEX)]
        return None if unknown else labels, unknown

    def _load_mask(self) -> np.ndarray | None:
        if "mask" in self.config.read.annotations:
            return self._load_annotation("mask")
        mask = self.dataset.named_inputs.get("attention_mask")
        return (
            mask if mask is not None and mask.shape == self.row_shape and not mask.all() else None
        )

    def _load_annotation(self, role: Role) -> np.ndarray | None:
        name, named_inputs = self.config.read.annotations[role], self.dataset.named_inputs
        if isinstance(name, str) and name in named_inputs:
            return named_inputs[name]
        row_count = math.prod(self.row_shape)
        if annotation := load_external_annotation(role, self.config.read, row_count, None, ()):
            return annotation.values[: self.config.dataset.limit]
        if name == DISABLED:
            return None
        if role == "ids" and str(self.dataset.id_name).casefold() == name.casefold():
            return self.dataset.ids
        raise build_missing_annotation_error(role, name, self.dataset.name, list(named_inputs))
