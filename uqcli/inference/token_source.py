"""Language models and token classifiers on text, with a row per scored token."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from uqcli.config.inference import ModelSourceConfig
from uqcli.config.types import DISABLED
from uqcli.datasets.texts import describe_truncation
from uqcli.errors import InputError
from uqcli.functional.arrays import Array
from uqcli.inference.preparation import get_shared_class_names, get_shared_value
from uqcli.inference.source import ModelSource, OutputChunk, SavedLayout
from uqcli.inference.token_data import TokenData, open_token_data
from uqcli.inference.token_runner import LogitReader, TokenRunner
from uqcli.io.dtypes import get_dtype_name
from uqcli.pretrained.model import PretrainedModel
from uqcli.sources.annotations import build_missing_annotation_error
from uqcli.sources.batch import OutputBatch
from uqcli.sources.labels import IGNORE_INDEX, encode_labels, normalize_labels
from uqcli.sources.metadata import InputMetadata, TextMetadata, detect_label_format
from uqcli.sources.model_outputs import MemberArray, ModelOutputs
from uqcli.sources.rows import RowIndex, validate_ids
from uqcli.sources.saved import group_models, load_external_annotation, validate_class_names
from uqcli.sources.source import compute_sequence_indices

# Logits per batch, over all models. With fewer rows, reading the heads would take most of the time.
_CPU_VALUE_COUNT, _GPU_VALUE_COUNT = 15_000_000, 1 << 28
_MIN_ROW_COUNT = 16


class TokenSource(ModelSource):
    """The last model runs as it is read. The hidden states of the others are stored first."""

    def __init__(
        self,
        models: Sequence[PretrainedModel],
        runner: TokenRunner,
        config: ModelSourceConfig,
        notes: Sequence[str],
    ) -> None:
        super().__init__(config, models[0].name, models[0].device, "logits")
        self._runner, self._readers = runner, dict[PretrainedModel, LogitReader]()
        self._data = data = open_token_data(models, config)
        dataset, class_names = data.dataset, self._resolve_class_names(models)
        self._reject_explicit_split(dataset)
        self._select_models(models)
        self._labels = self._encode_labels(class_names)
        self._data = data = self._drop_ignored_rows()
        indices = data.compute_row_indices()
        text = TextMetadata(data.describe_row, data.truncated_count, list_tokens=data.list_tokens)
        if data.is_causal:
            text = text._replace(context=data.context, skip_count=config.inference.skip_tokens or 0)
        notes = [*notes, *describe_truncation(data.truncated_count)]
        if len({model.class_count for model in models}) > 1:
            notes.append("The vocabularies differ in their padding, whose logits are left out.")
        self.metadata = InputMetadata(
            files=[model.name for model in models],
            device=models[0].device,
            row_count=len(indices),
            row_index=RowIndex(class_names, self._load_ids(), indices, data.shape),
            label_format=detect_label_format(self._labels),
            is_pair=config.layout == "sides",
            inference=self._describe_dataset(dataset)._replace(
                dataset_files=dataset.files,
                compute_dtypes=[model.dtype for model in models],
                model_sizes=[model.files.compute_size() for model in models],
            ),
            text=text,
            notes=notes,
        )

    def select_candidate(self, index: int) -> Self:
        """Return a source that shares the reference's hidden states with this one."""
        source = copy.copy(self)
        source._select_models([self._models[0], self._models[index + 1]])
        source.metadata = self.metadata.select_candidate(index)
        return source

    def iterate_batches(self) -> Iterator[OutputBatch]:
        budget = _CPU_VALUE_COUNT if self.execution.device == "cpu" else _GPU_VALUE_COUNT
        step, row_count = (
            max(_MIN_ROW_COUNT, self.sample.count_rows(budget)),
            self.metadata.row_count or 0,
        )
        starts = range(0, row_count, step)
        outputs = self._iterate_logits([min(step, row_count - start) for start in starts])
        for start in starts:
            labels = None if self._labels is None else self._labels[start : start + step]
            yield OutputBatch(self._wrap_logits(next(outputs)), labels)

    def get_saved_layout(self) -> SavedLayout:
        """Move the scored positions of each sequence to its start, so that little is padded."""
        counts = np.array(list(map(len, self._data.positions)))
        mask, labels = np.arange(counts.max()) < counts[:, None], None
        if self._labels is not None:
            labels = np.full(mask.shape, IGNORE_INDEX)
            labels[mask] = self._labels
        return SavedLayout(
            mask.shape, {"labels": labels, "attention_mask": None if mask.all() else mask}
        )

    def iterate_chunks(self) -> Iterator[OutputChunk]:
        counts = list(map(len, self._data.positions))
        outputs = self._iterate_logits(list(filter(None, counts)))
        shape = (
            len(self._models),
            self._runner.sampling.member_count,
            1,
            max(counts),
            self._class_count,
        )
        first_row = 0
        for count in counts:
            padded = torch.zeros(shape)
            for values, logits in zip(padded, next(outputs) if count else (), strict=False):
                values[:, 0, :count] = logits[..., : self._class_count]
            if not padded.max() < math.inf:
                raise self.build_row_error(first_row)
            first_row += count
            yield OutputChunk(self._wrap_logits(list(padded)), None, None)

    def get_sequence_indices(self, start: int, stop: int) -> np.ndarray:
        return compute_sequence_indices(self.metadata.row_index, start, stop)

    def build_row_error(self, row_index: int) -> InputError:
        (sequence_index,) = self.get_sequence_indices(row_index, row_index + 1)
        return InputError(
            f"{' or '.join(dict.fromkeys(self.metadata.files))} gives NaN or +inf in sequence "
            f"{sequence_index} of {self.metadata.name}.",
            "Check its weights. If it overflows in float16, pass --dtype bfloat16.",
        )

    def _select_models(self, models: Sequence[PretrainedModel]) -> None:
        """Score the classes that all of `models` have, which must include the text's tokens."""
        self._models, narrowest = models, min(models, key=lambda model: model.class_count)
        self._class_count = narrowest.class_count
        max_id = max(int(ids.max(initial=0)) for ids in self._data.token_ids)
        if self._data.is_causal and max_id >= self._class_count:
            raise InputError(
                f"The tokenizer of {models[0].name} gives token {max_id}, but the vocabulary of "
                f"{narrowest.name} ends at {self._class_count - 1}.",
                "Give models that share a tokenizer.",
            )
        logits = torch.zeros(self._runner.sampling.member_count, 1, self._class_count)
        self.sample = OutputBatch(self._wrap_logits([logits] * len(models)))

    def _iterate_logits(self, row_counts: Sequence[int]) -> Iterator[Sequence[Tensor]]:
        *stored, last = self._models
        for index, model in enumerate(stored):
            if model not in self._readers:
                self._readers[model] = self._runner.store_logits(model, index, self._data)
        # The streamed model comes first, since loading it frees the previous model's body.
        streamed = self._runner.stream_logits(last, len(stored), self._data)(row_counts)
        others = [self._readers[model](row_counts) for model in stored]
        for _ in row_counts:
            yield [next(reader) for reader in (streamed, *reversed(others))][::-1]

    def _wrap_logits(self, logits: Sequence[Tensor]) -> list[ModelOutputs]:
        def convert_values(values: Tensor) -> Array:
            values = values[..., : self._class_count]
            return values if values.is_cuda else values.float().numpy()

        arrays = [
            MemberArray(values, get_dtype_name(values.dtype))
            for values in map(convert_values, logits)
        ]
        return group_models(
            arrays, self.config.layout, self.config.read.floor, self._class_count == 1
        )

    def _resolve_class_names(self, models: Sequence[PretrainedModel]) -> Sequence[str]:
        if self._data.is_causal:
            return ()
        get_shared_value({model.name: model.class_count for model in models}, "class counts")
        names = get_shared_class_names({m.name: m.class_names for m in models if m.class_names})
        return (
            validate_class_names(self.config.read, models[0].class_count, models[0].name) or names
        )

    def _encode_labels(self, class_names: Sequence[str]) -> np.ndarray | None:
        labels, name = self._data.labels, self._data.dataset.name
        if labels is None or self._data.is_causal:
            return labels
        if self.ignores_labels or self.config.role == "ood":
            return None
        return encode_labels(normalize_labels(labels), self._class_count, class_names, name, None)

    def _drop_ignored_rows(self) -> TokenData:
        """Leave out the words that are labeled -100."""
        if self._labels is None or (is_kept := self._labels != IGNORE_INDEX).all():
            return self._data
        if not is_kept.any():
            raise InputError(
                f"All labels of {self._data.dataset.name} are -100.", "Pass --labels none."
            )
        positions, self._labels = self._data.positions, self._labels[is_kept]
        masks = np.split(is_kept, np.cumsum(list(map(len, positions)))[:-1])
        return self._data._replace(positions=[p[m] for p, m in zip(positions, masks, strict=True)])

    def _load_ids(self) -> np.ndarray | None:
        dataset, shape, read = self._data.dataset, self._data.shape[:1], self.config.read
        if (
            dataset.ids is not None
            or str(name := read.annotations.get("ids", DISABLED)) == DISABLED
        ):
            return dataset.ids
        if annotation := load_external_annotation("ids", read, shape[0], None, ()):
            return validate_ids(annotation.values[: self.config.dataset.limit], shape, dataset.name)
        raise build_missing_annotation_error("ids", name, dataset.name, [])
