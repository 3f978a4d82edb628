"""Which dataset a model is run or trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from uqcli.config.types import Split


@dataclass(frozen=True, kw_only=True)
class DatasetConfig:
    """A dataset and the part of it to read."""

    name: str
    """A catalog name or a path. With `data`, the name that messages use."""
    data: Any = None
    """In-memory data: an array, a tensor, an (x, y) pair, a DataFrame or a torch dataset."""
    split: Split = "test"
    is_split_explicit: bool = False
    """Whether the user asked for `split`, so that it must be obeyed or refused."""
    data_dir: str | None = None
    labels: Any = None
    """An array, or the name of a file, tensor or column."""
    ids: str | None = None
    """The column or tensor that names the rows, if the dataset has one of this name."""
    columns: Sequence[str] = ()
    default_label_column: str | None = None
    """The column that holds the labels if a table has it and `labels` is None."""
    limit: int | None = None
    multilabel: bool = False
    """Whether labels of shape (rows, outputs) are multi-hot, and keep that shape."""
