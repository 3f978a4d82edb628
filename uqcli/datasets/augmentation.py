"""Random, label-preserving transforms of a batch of images."""

import math

import torch
from torch import Tensor

CROP_SAMPLE_COUNT = 8
"""Uniform samples per image that `crop_images` takes."""
_MIN_CROP_AREA = 0.8
_MIN_ASPECT_RATIO, _MAX_ASPECT_RATIO = 0.9, 1.1


def warp_images(images: Tensor, strength: float) -> Tensor:
    """Apply an affine map per image, whose entries deviate from the identity by up to `strength`.

    Sampling is nearest-neighbor: interpolation would blur all training images, and so make sharp
    test images out-of-distribution.
    """
    offsets = images.new_empty(len(images), 2, 3).uniform_(-strength, strength)
    return _apply_affine_maps(images, offsets + torch.eye(2, 3, device=images.device), "nearest")


def crop_images(images: Tensor, samples: Tensor, *, flip: bool) -> Tensor:
    """Return random resized crops, half of them flipped horizontally if `flip` is true."""
    area, ratio, x, y, flip_sample = samples.T[:5]
    area = _MIN_CROP_AREA + area * (1 - _MIN_CROP_AREA)
    ratio = _MIN_ASPECT_RATIO * (ratio * math.log(_MAX_ASPECT_RATIO / _MIN_ASPECT_RATIO)).exp()
    width, height = (area * ratio).sqrt().clamp(max=1), (area / ratio).sqrt().clamp(max=1)
    maps = images.new_zeros(len(images), 2, 3)
    maps[:, 0, 0], maps[:, 1, 1] = torch.where((flip_sample < 0.5) & flip, -width, width), height
    maps[:, 0, 2], maps[:, 1, 2] = (2 * x - 1) * (1 - width), (2 * y - 1) * (1 - height)
    return _apply_affine_maps(images, maps, "bilinear")


def compute_pixel_centers(images: Tensor) -> list[Tensor]:
    """Return the y and x coordinates of the pixel centers, for an image that spans [-1, 1]."""
    return [(2 * torch.arange(n, device=images.device) + 1) / n - 1 for n in images.shape[2:]]


def _apply_affine_maps(images: Tensor, maps: Tensor, mode: str) -> Tensor:
    y, x = compute_pixel_centers(images)
    points = torch.stack(torch.broadcast_tensors(x, y[:, None], x.new_ones(1)))
    # One matrix product for the batch, where `affine_grid` computes one per image.
    grid = (maps.view(-1, 3) @ points.flatten(1)).view(-1, 2, len(y), len(x)).permute(0, 2, 3, 1)
    return torch.nn.functional.grid_sample(images, grid, mode, "border", align_corners=False)
