"""A model's input specification, and the conversion of stored values to model input."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from uqcli.datasets.dataset import Dataset
from uqcli.datasets.geometry import Geometry
from uqcli.errors import InputError, format_list

_MAX_CHUNK_VALUE_COUNT = 1 << 20
_MAX_SAMPLED_PIXEL_COUNT = 1 << 22
_MAX_PINNED_VALUE_COUNT = 1 << 25
_MAX_RANGE_RATIO = 8


class Preprocessing(NamedTuple):
    """The uint8 pixels of images are divided by 255. Then input becomes (x - mean) / std."""

    shape: tuple[int, ...]
    mean: Sequence[float]
    """One value, or one per entry of the first axis of `shape`: per channel or per feature."""
    std: Sequence[float]
    peak: float
    """The largest magnitude in the training data, after any division by 255."""
    feature_names: Sequence[str] = ()
    geometry: Geometry = Geometry()
    """The transform that is applied to image files."""
    label_column: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Serialize to the keys that checkpoints store."""
        return {
            "shape": self.shape,
            "mean": self.mean,
            "std": self.std,
            "peak": self.peak,
            "feature_names": self.feature_names,
            "geometry": self.geometry.to_dict(),
            "label_column": self.label_column,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Preprocessing:
        shape, geometry = tuple(stored["shape"]), Geometry.from_dict(stored["geometry"])
        statistics = stored["mean"], stored["std"], stored["peak"]
        return cls(shape, *statistics, stored["feature_names"], geometry, stored["label_column"])

    def validate_dataset(self, dataset: Dataset, model_name: str) -> None:
        """Reject data whose shape, columns or pixel range differ from the training data."""
        self.validate_shape(dataset, model_name)
        self.validate_range(dataset, model_name)

    def validate_shape(self, dataset: Dataset, model_name: str) -> None:
        if dataset.row_shape != self.shape:
            raise InputError(
                f"{model_name} takes inputs of shape {self.shape}, but those of {dataset.name} "
                f"have shape {dataset.row_shape}.",
                "Pass data of the shape that it was trained on.",
            )
        expected, actual = (list(map(str.casefold, item.feature_names)) for item in (self, dataset))
        if expected and actual and expected != actual:
            raise InputError(
                f"{model_name} takes the columns {format_list(self.feature_names)}, but got "
                f"{format_list(dataset.feature_names)}.",
                "Name and order the columns as in training.",
            )

    def validate_range(self, dataset: Dataset, model_name: str) -> None:
        if dataset.has_images:
            peak, is_uint8 = _compute_peak(dataset.x), _is_uint8_images(dataset.x)
            self.validate_peak(peak, is_uint8, model_name, dataset.name)

    def validate_peak(self, peak: float, is_uint8: bool, model_name: str, data_name: str) -> None:
        """Reject images whose largest magnitude, after scaling, is far from that of training."""
        # Small floats may be dark images, so their lower bound is looser.
        min_peak = self.peak / _MAX_RANGE_RATIO ** (1 if is_uint8 else 2)
        if 0 < peak < min_peak or (peak > _MAX_RANGE_RATIO * self.peak and not is_uint8):
            actual = "uint8, and read as 0 to 1" if is_uint8 else f"up to {peak:g}"
            raise InputError(
                f"{model_name} was trained on pixels up to {self.peak:g}, but those of "
                f"{data_name} are {actual}.",
                "Convert them to floats on the scale of training. Only uint8 is divided by 255.",
            )


def fit_preprocessing(dataset: Dataset, *, standardize: bool) -> Preprocessing:
    """Compute the preprocessing of a model from its training data."""
    mean, std = _compute_moments(dataset.x) if standardize else ([0.0], [1.0])
    layout = dataset.feature_names, dataset.geometry, dataset.label_column
    return Preprocessing(dataset.row_shape, mean, std, _compute_peak(dataset.x) or 1.0, *layout)


def convert_to_input_tensor(rows: np.ndarray, device: torch.device | str) -> Tensor:
    """Convert stored rows to float32 on `device`. Pixels are transferred as uint8."""
    dtype = torch.uint8 if _is_uint8_images(rows) else torch.float32
    # A copy from pinned memory does not wait for the GPU's earlier work.
    is_pinned = torch.device(device).type == "cuda" and rows.size <= _MAX_PINNED_VALUE_COUNT
    tensor = torch.empty(rows.shape, dtype=dtype, device="cpu", pin_memory=is_pinned)
    tensor.numpy()[...] = rows
    tensor = tensor.to(device, non_blocking=is_pinned)
    return tensor.float().div_(255) if dtype == torch.uint8 else tensor


class Standardize(nn.Module):
    """The first layer of a model, which applies its `Preprocessing` to a batch."""

    mean: Tensor
    std: Tensor

    def __init__(self, preprocessing: Preprocessing, *, channels_last: bool) -> None:
        super().__init__()
        shape = (-1, *[1] * (len(preprocessing.shape) - 1))
        for name in ("mean", "std"):
            values = torch.tensor(getattr(preprocessing, name), device="cpu").view(shape)
            self.register_buffer(name, values, persistent=False)
        self._memory_format = torch.channels_last if channels_last else torch.contiguous_format
        self.output_dtype: torch.dtype | None = None

    def forward(self, x: Tensor) -> Tensor:
        x = ((x - self.mean) / self.std).contiguous(memory_format=self._memory_format)
        return x if self.output_dtype is None else x.to(self.output_dtype)


def _is_uint8_images(x: np.ndarray) -> bool:
    return x.ndim == 4 and x.dtype == np.uint8


def _compute_peak(x: np.ndarray) -> float:
    return 1.0 if _is_uint8_images(x) else max(float(x.max()), -float(x.min()))


def _compute_moments(x: np.ndarray) -> tuple[list[float], list[float]]:
    """Use a sample of images, but all rows of features, which may be sparse."""
    if x.ndim == 4:
        x = x[:: max(1, x.size // _MAX_SAMPLED_PIXEL_COUNT)]
    step, axes = max(1, _MAX_CHUNK_VALUE_COUNT // x[0].size), (0, *range(2, x.ndim))
    origin = convert_to_input_tensor(x[:1], "cpu").double().mean(axes, keepdim=True)
    total = squares = torch.zeros(())
    for start in range(0, len(x), step):
        deviations = convert_to_input_tensor(x[start : start + step], "cpu") - origin
        total, squares = total + deviations.sum(axes), squares + deviations.square().sum(axes)
    value_count = x.size // x.shape[1]
    std = (squares / value_count - (total / value_count).square()).clamp(min=0).sqrt()
    return (origin.flatten() + total / value_count).tolist(), std.where(std > 0, 1).tolist()
