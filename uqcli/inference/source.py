"""The base of the sources whose outputs models compute as they are read."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from uqcli.config.inference import ModelSourceConfig
from uqcli.config.types import DISABLED, Kind
from uqcli.datasets.dataset import Dataset
from uqcli.engine.execution import gather_columns
from uqcli.errors import InputError
from uqcli.io.dtypes import promote_to_float
from uqcli.runtime.progress import track_progress
from uqcli.sources.batch import OutputBatch
from uqcli.sources.metadata import InferenceMetadata, InputMetadata
from uqcli.sources.model_outputs import ModelOutputs
from uqcli.sources.source import ArraySource, OutputSource, Partition


class OutputChunk(NamedTuple):
    """The outputs of consecutive inputs, before any row is left out."""

    models: Sequence[ModelOutputs]
    labels: np.ndarray | None
    """With an axis for the inputs, and encoded as the formulas take them."""
    mask: np.ndarray | None


class SavedLayout(NamedTuple):
    """The rows of a file of outputs."""

    shape: tuple[int, ...]
    annotations: dict[str, np.ndarray | None]
    is_selected: np.ndarray | None = None
    """Per input, whether it is saved. None saves all."""


class ModelSource(ABC):
    """An `OutputSource` that stores no outputs."""

    metadata: InputMetadata
    sample: OutputBatch

    def __init__(
        self, config: ModelSourceConfig, name: str, device: str, kind: Kind | None
    ) -> None:
        """`name`, `device` and `kind` are those of the first model."""
        if config.layout == "evidence" and kind == "logits":
            raise InputError(f"{name} is a softmax model, with no evidence.", "Use uq score.")
        self.config = config
        self.execution = self._local_execution = replace(
            config.execution, device=device if device.startswith("cuda") else "cpu", scheduler=None
        )
        self.ignores_labels = str(config.read.annotations.get("labels")) == DISABLED

    @abstractmethod
    def iterate_chunks(self) -> Iterator[OutputChunk]:
        """Yield the outputs of all inputs."""

    @abstractmethod
    def iterate_batches(self) -> Iterator[OutputBatch]: ...

    @abstractmethod
    def get_sequence_indices(self, start: int, stop: int) -> np.ndarray: ...

    def create_partitions(self, min_count: int) -> Iterator[Partition]:
        raise InputError("--scheduler needs the paths of checkpoints and a dataset.", "Omit it.")

    def get_saved_layout(self) -> SavedLayout | None:
        """Return the layout of all chunks together, if it is known before they are computed."""
        return None

    def select_candidate(self, index: int) -> OutputSource:
        return self._shared_outputs.select_candidate(index)

    @cached_property
    def _shared_outputs(self) -> ArraySource:
        """The outputs of all candidates, so that the reference runs once."""
        return self.materialize_outputs()

    def materialize_outputs(self) -> ArraySource:
        def iterate_values() -> Iterator[dict[str, np.ndarray]]:
            row_count = 0
            for batch in self.iterate_batches():
                arrays = (array for model in batch.models for array in model.arrays)
                # The sample is float32, whatever dtype the logits have on a GPU.
                rows = (array.read_rows(0, batch.row_count) for array in arrays)
                values = (promote_to_float(array.values, array.dtype) for array in rows)
                block = {str(index): v.swapaxes(0, 1) for index, v in enumerate(values)}
                yield block if batch.labels is None else block | {"labels": batch.labels}
                report_progress(row_count := row_count + batch.row_count)

        with track_progress("Running", self.metadata.row_count) as report_progress:
            columns = gather_columns(iterate_values(), self.metadata.row_count)
        labels, values = columns.pop("labels", None), iter(columns.values())
        models = [
            model._replace(
                arrays=[a._replace(values=next(values).swapaxes(0, 1)) for a in model.arrays]
            )
            for model in self.sample.models
        ]
        return ArraySource(OutputBatch(models, labels), self.metadata, self._local_execution)

    def build_row_error(self, row_index: int) -> InputError:
        indices = self.metadata.row_index.indices
        row = row_index if indices is None else indices[row_index]
        return InputError(
            f"The outputs for row {row} of {self.metadata.name} are not valid "
            f"{' and '.join(self.sample.models[0].kinds)}, or the members' masks leave no class.",
            "Check --kind. For masks, pass --combine probs or --floor 1e-12.",
        )

    def _reject_explicit_split(self, dataset: Dataset) -> None:
        """Reject `--split` for an input without splits."""
        if self.config.dataset.is_split_explicit and self.config.role == "input":
            raise InputError(
                f"{dataset.name} has no splits for --split to choose from.", "Omit --split."
            )

    def _describe_dataset(self, dataset: Dataset) -> InferenceMetadata:
        options, checksum = self.config.inference, self.config.weights_checksum
        return InferenceMetadata(
            dataset.name, dataset.split, options.mc_dropout, options.tta, options.seed, checksum
        )
