"""Synthetic outliers, generated from noise and from the training data."""

import math

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from uqcli.datasets.augmentation import compute_pixel_centers, warp_images

_NOISE_SIDES = (2, 3, 4, 6, 9, 14, 28)
_MAX_STROKE_COUNT, _STROKE_POINT_COUNT = 4, 16


def generate_outliers(inputs: Tensor, count: int) -> Tensor:
    """Return `count` outliers shaped like the rows of `inputs`, equally many of each kind."""
    generators = _IMAGE_GENERATORS if inputs.ndim == 4 else [_perturb_features]
    kind_size = math.ceil(count / len(generators))
    outliers = torch.cat([generate(inputs, kind_size) for generate in generators])
    return outliers[torch.randperm(len(outliers), device=inputs.device)[:count]]


def _generate_blobs(images: Tensor, count: int) -> Tensor:
    """Generate textured shapes with soft or hard edges, some of which fill the image."""
    y, x = compute_pixel_centers(images)

    def sample_range(low: float, high: float) -> Tensor:
        return _sample_uniform(images, count, low, high)

    distance = y[:, None].square() * sample_range(0, 5) + x.square() * sample_range(0, 5)
    outline = _sample_noise(images, count, 1) * sample_range(0, 1.5) + sample_range(0, 2.5)
    base = sample_range(0.2, 1)
    texture = base + _sample_noise(images, count, images.shape[1]) * sample_range(0, 0.3)
    return _scale_intensity(
        images, ((outline - distance) * sample_range(1, 10)).sigmoid() * texture
    )


def _generate_strokes(images: Tensor, count: int) -> Tensor:
    """Generate images of two or more quadratic Bézier curves."""
    device = images.device
    t = torch.linspace(0, 1, _STROKE_POINT_COUNT, device=device)[:, None]
    # The middle control point is overweighted, so that the curves span the image.
    basis = torch.cat([(1 - t).square(), 1.3 * 2 * t * (1 - t), t.square()], dim=1)
    controls = images.new_empty(count, _MAX_STROKE_COUNT, 3, 2).uniform_(-1, 1)
    points = (basis @ (controls * _sample_uniform(images, count, 0.6, 1))).flatten(1, 2)
    width = _sample_uniform(images, count, 0.04, 0.1)[:, 0]
    # A Gaussian is separable, so the sum over all points is one matrix product.
    y, x = (
        (-((coordinates[..., None] - centers) / width).square().clamp(max=30)).exp()
        for coordinates, centers in zip(
            points.unbind(-1), compute_pixel_centers(images), strict=True
        )
    )
    stroke_counts = torch.randint(2, _MAX_STROKE_COUNT + 1, width.shape, device=device)
    y *= torch.arange(points.shape[1], device=device)[:, None] < _STROKE_POINT_COUNT * stroke_counts
    return _scale_intensity(images, (y.mT @ x)[:, None] * _sample_uniform(images, count, 0.8, 2))


def _flip_images(images: Tensor, count: int) -> Tensor:
    sample = _sample_rows(images, count)
    return torch.where(_sample_bernoulli(images, count), sample.flip(-1), sample.flip(-2))


def _rotate_images(images: Tensor, count: int) -> Tensor:
    """Rotate by 90 degrees in either direction, and resize to the original shape."""
    return interpolate(_flip_images(images, count).mT, images.shape[2:])


def _overlay_images(images: Tensor, count: int) -> Tensor:
    """Combine two images, taking each pixel from the one that is further from the background."""
    first = warp_images(_rotate_images(images, count), 0.3)
    second = warp_images(_flip_images(images, count), 0.3)
    background = _estimate_background(images)
    return torch.where((first - background).abs() > (second - background).abs(), first, second)


def _splice_images(images: Tensor, count: int) -> Tensor:
    """Join halves of two images."""
    y, x = compute_pixel_centers(images)
    position = torch.where(_sample_bernoulli(images, count), y[:, None], x)
    is_first_half = position < _sample_uniform(images, count, -0.2, 0.2)
    return torch.where(is_first_half, _rotate_images(images, count), _flip_images(images, count))


def _perturb_features(inputs: Tensor, count: int) -> Tensor:
    """Add Gaussian noise of one to five standard deviations to every feature."""
    rows = _sample_rows(inputs, count)
    return rows + torch.randn_like(rows) * inputs.std(0) * _sample_uniform(inputs, count, 1, 5)


_IMAGE_GENERATORS = [
    _generate_blobs,
    _generate_strokes,
    _rotate_images,
    _overlay_images,
    _splice_images,
]


def _sample_noise(images: Tensor, count: int, channel_count: int) -> Tensor:
    """Sample smooth Gaussian noise, each image at one of several scales."""
    shape = (math.ceil(count / len(_NOISE_SIDES)), channel_count)
    grids = (images.new_empty(*shape, side, side).normal_() for side in _NOISE_SIDES)
    noise = torch.cat([interpolate(grid, images.shape[2:], mode="bilinear") for grid in grids])
    return _sample_rows(noise, count)


def _scale_intensity(images: Tensor, intensity: Tensor) -> Tensor:
    """Map [0, 1] to the pixel range of `images`, inverted if their background is light."""
    low, high = images.amin((0, 2, 3), keepdim=True), images.amax((0, 2, 3), keepdim=True)
    intensity, is_light = intensity.clamp(0, 1), 2 * _estimate_background(images) > low + high
    return low + (high - low) * torch.where(is_light, 1 - intensity, intensity)


def _estimate_background(images: Tensor) -> Tensor:
    return images[..., :1, :1].mean(0, keepdim=True)


def _sample_rows(inputs: Tensor, count: int) -> Tensor:
    return inputs.index_select(0, torch.randint(len(inputs), (count,), device=inputs.device))


def _sample_uniform(inputs: Tensor, count: int, low: float, high: float) -> Tensor:
    """Sample a number per outlier, shaped to broadcast against it."""
    return inputs.new_empty(count, *[1] * (inputs.ndim - 1)).uniform_(low, high)


def _sample_bernoulli(inputs: Tensor, count: int) -> Tensor:
    return _sample_uniform(inputs, count, 0, 1) < 0.5
