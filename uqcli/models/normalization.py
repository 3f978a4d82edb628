"""`--normalize`: the pixel means and standard deviations of an external model."""

import math
from typing import NamedTuple

from uqcli.errors import InputError


class Normalization(NamedTuple):
    """One value for all channels, or one per channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


NAMED_NORMALIZATIONS = {
    "none": Normalization((0.0,), (1.0,)),
    "mnist": Normalization((0.1307,), (0.3081,)),
    "cifar10": Normalization((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    "imagenet": Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}
NORMALIZATION_CHOICES = (
    f"{', '.join(NAMED_NORMALIZATIONS)}, or MEANS/STDS as in 0.5,0.5,0.5/0.25,0.25,0.25"
)


def parse_normalization(text: str) -> Normalization:
    """Parse a name in `NAMED_NORMALIZATIONS`, or MEANS/STDS."""
    if normalization := NAMED_NORMALIZATIONS.get(text.strip().lower()):
        return normalization
    try:
        mean, std = (tuple(map(float, part.split(","))) for part in text.split("/"))
        if len(mean) != len(std) or min(std) <= 0 or not math.isfinite(sum(mean + std)):
            raise ValueError
    except ValueError:
        raise InputError(
            f"--normalize {text} is neither a known name nor as many means as positive deviations.",
            f"Use {NORMALIZATION_CHOICES}.",
        ) from None
    return Normalization(mean, std)
