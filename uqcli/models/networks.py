"""The built-in encoders. Each maps an input of the given shape to a feature vector."""

import math
from collections.abc import Callable
from functools import partial

from torch import nn

from uqcli.errors import InputError
from uqcli.models.resnet import CifarResNet

type Shape = tuple[int, ...]


def build_cnn(shape: Shape, width: int | None = None, dropout: float = 0.0) -> nn.Module:
    """Build convolutions with batch norm, which halve the image down to at most 3 × 3."""
    channel_count, *sides = _validate_image_shape(shape, "cnn")
    width = width or (16 if channel_count == 1 else 32)
    # A strided first layer avoids full-size feature maps, which would dominate the run time.
    stride = 2 if min(sides) > 16 else 1
    layers: list[nn.Module] = [
        nn.Conv2d(channel_count, width, 2 * stride + 1, stride, stride, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(inplace=True),
    ]
    channel_count, sides = width, [math.ceil(side / stride) for side in sides]
    while max(sides) > 3:
        # No padding where the unpadded sides are still even.
        padding = 0 if min(sides) > 4 and not any(side % 2 for side in sides) else 1
        output_count = min(2 * channel_count, 8 * width)
        layers += [
            nn.Conv2d(channel_count, output_count, 3, padding=padding, bias=False),
            nn.MaxPool2d(2, ceil_mode=True),
            nn.BatchNorm2d(output_count),
            nn.ReLU(inplace=True),
        ]
        channel_count, sides = output_count, [math.ceil(side / 2) - 1 + padding for side in sides]
    hidden = _build_dense_block(channel_count * math.prod(sides), 16 * width, dropout)
    return nn.Sequential(*layers, nn.Flatten(), *hidden)


def build_mlp(shape: Shape, width: int = 256, dropout: float = 0.0) -> nn.Module:
    """Build two hidden layers with batch norm."""
    layers = [*_build_dense_block(size, width, dropout) for size in (math.prod(shape), width)]
    return nn.Sequential(nn.Flatten(), *layers)


def build_lenet(shape: Shape) -> nn.Module:
    """Build the LeNet of the classic recipe."""
    channel_count, *sides = _validate_image_shape(shape, "lenet", min_side=16)
    feature_count = 50 * math.prod(((side - 4) // 2 - 4) // 2 for side in sides)
    return nn.Sequential(
        *(nn.Conv2d(channel_count, 20, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(feature_count, 500), nn.ReLU(), nn.Dropout(0.2)),
    )


def build_resnet(depth: int, shape: Shape) -> nn.Module:
    """Build a CIFAR ResNet without its last layer."""
    return CifarResNet(depth, _validate_image_shape(shape, f"resnet{depth}")[0])


RESNET_DEPTHS = {f"resnet{depth}": depth for depth in (20, 32, 44, 56)}
# Checkpoints store these names, so a change to the layers of one needs a new name.
NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "cnn": build_cnn,
    "mlp": build_mlp,
    "lenet": build_lenet,
    **{name: partial(build_resnet, depth) for name, depth in RESNET_DEPTHS.items()},
}


def select_default_encoder(shape: Shape) -> str:
    """Return the name of the default encoder for inputs of `shape`."""
    return "cnn" if len(shape) == 3 else "mlp"


def _build_dense_block(input_count: int, output_count: int, dropout: float) -> list[nn.Module]:
    linear = nn.Linear(input_count, output_count, bias=False)
    return [linear, nn.BatchNorm1d(output_count), nn.ReLU(inplace=True), nn.Dropout(dropout)]


def _validate_image_shape(shape: Shape, name: str, min_side: int = 1) -> Shape:
    if len(shape) != 3 or min(shape[1:]) < min_side:
        size = f", of at least {min_side} × {min_side} pixels" if min_side > 1 else ""
        raise InputError(
            f"The encoder {name} takes images of shape (channels, height, width){size}, but each "
            f"input has shape {shape}.",
            f"Pass --encoder {select_default_encoder(shape)}.",
        )
    return shape
