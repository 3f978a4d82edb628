"""What is known about an input, apart from its values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from uqcli.errors import InputError, format_list
from uqcli.sources.rows import RowIndex

type LabelFormat = Literal["classes", "matrix"]


class TextMetadata(NamedTuple):
    """How texts became rows."""

    describe_row: Callable[[Mapping[str, Any]], dict[str, str]]
    """From a serialized top row to its text entries, such as `context` and `token`."""
    truncated_count: int = 0
    context: int | None = None
    """The window length of a causal language model, whose labels are the next tokens."""
    skip_count: int = 0
    list_tokens: Callable[[np.ndarray], np.ndarray] | None = None
    """From stored row indices to the text of their tokens."""


class InferenceMetadata(NamedTuple):
    """How outputs are computed from models."""

    dataset_name: str
    split: str | None
    dropout_pass_count: int
    view_count: int
    seed: int
    weights_checksum: str | None = None
    dataset_files: Sequence[str] = ()
    unknown_labels: Sequence[str] = ()
    """The dataset's classes that the models lack."""
    images: Any = None
    """The models' input per stored row, if it is an image."""
    compute_dtypes: Sequence[str] = ()
    """Per model, if any is a Transformers model or has a requested dtype."""
    model_sizes: Sequence[int] = ()
    """Per model, the bytes of its weight files. Empty if any model is a live module."""


@dataclass(frozen=True, kw_only=True)
class InputMetadata:
    """Shapes, kinds and dtypes are those of the source's `sample`."""

    files: Sequence[str]
    device: str
    row_count: int | None
    """The number of scored rows, or None until a stream has ended."""
    row_index: RowIndex
    label_format: LabelFormat | InputError | None = None
    """An error stands for stored labels that are invalid, which only matters if they are used."""
    is_pair: bool = False
    """Whether the two models are the sides of a divergence."""
    is_top_class: bool = False
    """Whether the one column is the confidence of a prediction, and the label its correctness."""
    shift: int = 0
    inference: InferenceMetadata | None = None
    text: TextMetadata | None = None
    notes: Sequence[str] = ()

    @property
    def name(self) -> str:
        return self.inference.dataset_name if self.inference else format_list(self.files, 3)

    @property
    def has_next_tokens(self) -> bool:
        return self.text is not None and self.text.context is not None

    def select_candidate(self, index: int) -> InputMetadata:
        """Return the metadata of the first model and of the candidate `index` after it."""

        def select_pair[T](values: Sequence[T]) -> list[T]:
            return [*values[:1], *values[index + 1 : index + 2]]

        inference = self.inference and self.inference._replace(
            compute_dtypes=select_pair(self.inference.compute_dtypes),
            model_sizes=select_pair(self.inference.model_sizes),
        )
        return replace(self, files=select_pair(self.files), inference=inference)

    def get_label_format(self) -> LabelFormat | None:
        """Return `label_format` for an analysis that uses the labels, or raise its error."""
        if isinstance(error := self.label_format, InputError):
            raise InputError(error.cause, f"{error.fix} To ignore the labels, pass --labels none.")
        return error


def detect_label_format(labels: np.ndarray | InputError | None) -> LabelFormat | InputError | None:
    """Return "classes" for a class index per row, and "matrix" for a value per row and class."""
    if not isinstance(labels, np.ndarray):
        return labels
    return "classes" if labels.ndim == 1 else "matrix"
