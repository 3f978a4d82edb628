"""Resizing and cropping images, with the same pixels as torchvision on Pillow images."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

lazy from PIL.Image import Image, Resampling

from uqcli.config.types import Interpolation
from uqcli.errors import InputError

MAX_SIDE = 8192


class Geometry(NamedTuple):
    """A resize, followed by a center crop."""

    resize: Sequence[int] = ()
    """The shorter side, or the height and the width."""
    crop: Sequence[int] = ()
    """The side, or the height and the width."""
    interpolation: Interpolation = "bilinear"

    @property
    def changes_images(self) -> bool:
        return bool(self.resize or self.crop)

    def to_dict(self) -> dict[str, Any]:
        """Serialize to the keys that checkpoints store."""
        return {"resize": self.resize, "crop": self.crop, "interpolation": self.interpolation}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Geometry:
        return cls(stored["resize"], stored["crop"], stored["interpolation"])

    def transform_image(self, image: Image, name: str) -> Image:
        """Resize and crop `image`, which error messages call `name`."""
        if self.resize:
            height, width = self.resize[0], self.resize[-1]
            if len(self.resize) == 1:
                width, height = (self.resize[0] * side // min(image.size) for side in image.size)
            image = image.resize((width, height), Resampling[self.interpolation.upper()])
        if not self.crop:
            return image
        height, width = self.crop[0], self.crop[-1]
        if height > image.height or width > image.width:
            raise InputError(
                f"{name} is {image.height} × {image.width}, too small for the crop of "
                f"{height} × {width}.",
                "Pass a larger --resize, or a smaller --crop.",
            )
        top, left = round((image.height - height) / 2), round((image.width - width) / 2)
        return image.crop((left, top, left + width, top + height))


def create_square_geometry(side: int) -> Geometry:
    """Return the geometry that resizes and crops any image to a square."""
    return Geometry([side], [side])


def parse_geometry(
    resize: int | str | None, crop: int | str | None, interpolation: Interpolation = "bilinear"
) -> Geometry:
    """Parse the values of `--resize`, `--crop` and `--interpolation`."""
    return Geometry(_parse_size(resize, "--resize"), _parse_size(crop, "--crop"), interpolation)


def _parse_size(text: int | str | None, option: str) -> list[int]:
    """Parse a size such as `256` or `224x320`."""
    if text is None:
        return []
    match = re.fullmatch(r"([0-9]{1,5})(?:[x×,]([0-9]{1,5}))?", str(text).strip().lower())
    sides = [int(side) for side in match.groups() if side] if match else [0]
    if not 0 < min(sides) <= max(sides) <= MAX_SIDE:
        raise InputError(
            f"{option} {text} is not a size.",
            f"Pass one side or HEIGHTxWIDTH, from 1 to {MAX_SIDE:,}, as in {option} 224.",
        )
    return sides
