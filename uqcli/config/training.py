"""What to train, on which data, and where."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from uqcli.config.dataset import DatasetConfig
from uqcli.config.execution import ExecutionConfig
from uqcli.config.options import Factory


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The settings that both trainers share."""

    dataset: DatasetConfig
    test_dataset: DatasetConfig | None
    test_labels: Any
    output_path: str | bool
    """True chooses a name from the dataset's, and False saves nothing."""
    encoder: Factory | None
    encoder_arguments: Sequence[str] | Mapping[str, Any]
    recipe_name: Any
    recipe_changes: Mapping[str, Any]
    image_size: int | None
    seed: int
    resume: bool
    overwrite: bool
    top_count: int
    execution: ExecutionConfig
    input_paths: Sequence[str]
    """Files besides the data that must not be replaced."""
