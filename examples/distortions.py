"""Substitutes for six of the official corruption types, with five custom severity levels."""

import io

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter


def add_gaussian_noise(image, level, rng):
    return np.asarray(image) + rng.normal(0, 6 + 20 * level, np.shape(image))


def add_impulse_noise(image, level, rng):
    samples, fraction = rng.random(np.shape(image)), 0.07 * level
    return np.where(samples < fraction, 255 * (samples < fraction / 2), image)


def apply_blur(image, level, rng):
    return image.filter(ImageFilter.GaussianBlur((0.2 + 0.8 * level) * (image.width / 32) ** 0.5))


def reduce_contrast(image, level, rng):
    return ImageEnhance.Contrast(image).enhance(1 - 0.85 * level)


def increase_brightness(image, level, rng):
    return np.asarray(image) + 80.0 * level


def compress_jpeg(image, level, rng):
    image.save(file := io.BytesIO(), "JPEG", quality=round(80 - 60 * level))
    return Image.open(file)


CORRUPTIONS = (
    add_gaussian_noise,
    add_impulse_noise,
    apply_blur,
    reduce_contrast,
    increase_brightness,
    compress_jpeg,
)


def corrupt_images(images, severity):
    """Corrupt channels-first uint8 color images, cycling through `CORRUPTIONS`."""
    rng, result = np.random.default_rng(severity), np.empty_like(images)
    for index, pixels in enumerate(images):
        corrupt_image = CORRUPTIONS[index % len(CORRUPTIONS)]
        image = corrupt_image(Image.fromarray(pixels.transpose(1, 2, 0)), severity / 5, rng)
        result[index] = np.asarray(image).round().clip(0, 255).transpose(2, 0, 1)
    return result
