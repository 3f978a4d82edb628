"""Images that are decoded in parallel, and only when their rows are accessed."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
lazy from PIL import ExifTags, Image, ImageOps

from uqcli.datasets.geometry import Geometry
from uqcli.datasets.image_formats import IMAGE_FORMATS
from uqcli.errors import InputError
from uqcli.io.tensors.stored import wrap_read_errors
from uqcli.runtime.threads import get_core_count

_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)


class LazyImages:
    """An array-like of shape (rows, channels, height, width). Indexing rows returns an array."""

    ndim = 4

    def __init__(self, names: Sequence[object], load_image: Callable[[int], np.ndarray]) -> None:
        self._names, self._load_image = names, load_image
        first = load_image(0)
        self.shape, self.dtype = (len(names), *first.shape), first.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        if isinstance(key, int | np.integer):
            return self._load_image(int(key))
        rows = range(len(self))[key] if isinstance(key, slice) else np.arange(len(self))[key]
        images = np.empty((len(rows), *self.shape[1:]), self.dtype)

        def decode_row(index: int) -> None:
            pixels = self._load_image(rows[index])
            if pixels.shape != self.shape[1:]:
                raise InputError(
                    f"The images differ in shape: {self._names[0]} has {self.shape[1:]}, but "
                    f"{self._names[rows[index]]} has {pixels.shape}.",
                    "Bring them to one size, as with --resize 256 --crop 224."
                    if len(pixels) == self.shape[1]
                    else "The model takes grayscale images: convert the color images.",
                )
            images[index] = pixels

        with ThreadPoolExecutor(get_core_count()) as pool:
            list(pool.map(decode_row, range(len(rows))))
        return images


def create_file_images(paths: Sequence[str], geometry: Geometry, is_gray: bool) -> LazyImages:
    """Return RGB images or, if `is_gray`, one channel of each image that has no color."""

    def load_image(index: int) -> np.ndarray:
        image = geometry.transform_image(decode_image(paths[index]), paths[index])
        pixels = np.moveaxis(np.asarray(image), -1, 0)
        return pixels[:1] if is_gray and (pixels == pixels[:1]).all() else pixels

    return LazyImages(paths, load_image)


def create_array_images(x: np.ndarray, geometry: Geometry, name: str) -> LazyImages:
    """Return the images of `x`, resized and cropped."""

    def load_image(index: int) -> np.ndarray:
        channels = map(Image.fromarray, x[index].astype("u1" if x.dtype == np.uint8 else "f4"))
        images = (geometry.transform_image(image, f"Each image of {name}") for image in channels)
        return np.stack([np.asarray(image) for image in images])

    return LazyImages(range(len(x)), load_image)


def is_stored_as_gray(path: str) -> bool:
    """Return whether an image's header states a grayscale mode."""
    with wrap_read_errors(path), Image.open(path, formats=IMAGE_FORMATS) as image:
        return Image.getmodebase(image.mode) == "L"


def read_image_size(path: str) -> tuple[int, int]:
    """Return an image's width and height after its EXIF orientation is applied."""
    with wrap_read_errors(path), Image.open(path, formats=IMAGE_FORMATS) as image:
        # Reading the EXIF data of a PNG decodes it, which a square does not need.
        exif = {} if image.width == image.height else image.getexif()
        is_transposed = exif.get(ExifTags.Base.Orientation) in _TRANSPOSING_ORIENTATIONS
        # Some formats already report the transposed size, so only decoding is reliable.
        return decode_image(path).size if is_transposed else image.size


def decode_image(path: str) -> Image.Image:
    """Decode to RGB, apply the EXIF orientation, and composite transparency over white."""
    with wrap_read_errors(path), Image.open(path, formats=IMAGE_FORMATS) as stored:
        image = ImageOps.exif_transpose(stored)
        # Pillow scales a PGM of more than 8 bits to 16 bits, in mode I.
        if image.mode.startswith("I;16") or (image.mode, stored.format) == ("I", "PPM"):
            # Pillow's conversion would clip these to white.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode in ("I", "F"):
            raise InputError(
                f"{path} has pixels of no fixed range.", "Save the images as 'x' in an .npz file."
            )
        if image.has_transparency_data:
            background = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(background, image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")
