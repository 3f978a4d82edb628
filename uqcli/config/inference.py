"""How models are built and run on a dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from uqcli.config.dataset import DatasetConfig
from uqcli.config.execution import ExecutionConfig
from uqcli.config.options import Factory
from uqcli.config.read import ReadConfig
from uqcli.config.types import ComputeDtype, InputLayout, Interpolation


@dataclass(frozen=True, kw_only=True)
class InferenceConfig:
    """The fields are the keywords of `InferenceOptions`."""

    model: Sequence[Factory] = ()
    model_arg: Sequence[str] | Mapping[str, Any] = ()
    normalize: Sequence[str] = ()
    resize: int | str | None = None
    crop: int | str | None = None
    interpolation: Interpolation = "bilinear"
    mc_dropout: int = 0
    tta: int = 0
    flip: bool | None = None
    seed: int = 0
    batch_size: int | None = None
    dtype: Sequence[ComputeDtype] = ()
    context: int | None = None
    skip_tokens: int | None = None

    @property
    def code_files(self) -> list[str]:
        """The files that factories of the form `file.py:factory` name."""
        return [name.rpartition(":")[0] for name in self.model if isinstance(name, str)]


@dataclass(frozen=True, kw_only=True)
class ModelSourceConfig:
    """Everything but the models that opening a `ModelSource` takes, here or on a worker."""

    dataset: DatasetConfig
    inference: InferenceConfig = InferenceConfig()
    read: ReadConfig = field(default_factory=ReadConfig)
    execution: ExecutionConfig
    layout: InputLayout = "model"
    role: Literal["input", "ood", "reference"] = "input"
    weights_checksum: str | None = None
