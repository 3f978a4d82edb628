"""Construction of a `ReadConfig` from command-line options or function arguments."""

import os
from collections.abc import Sequence
from dataclasses import replace

from uqcli.config.read import ReadConfig
from uqcli.config.types import Role
from uqcli.errors import InputError, format_count
from uqcli.io.staging import STANDARD_INPUT
from uqcli.sources.axes import parse_axes
from uqcli.sources.kind import parse_kind
from uqcli.sources.shards import expand_path


def derive_secondary_config(config: ReadConfig) -> ReadConfig:
    """Return the config of an OOD or reference input, whose annotations may have the same names."""
    names: dict[Role, str] = {
        role: name
        for role, name in config.get_embedded_names().items()
        if role != "ids" and name != STANDARD_INPUT
        if not any(map(os.path.exists, expand_path(name)))
    }
    if "mask" in config.annotations and "mask" not in names:
        raise InputError(
            "One mask cannot apply to both the input and --ood or --reference.",
            "Store each mask in the file of its outputs, and pass its name to --mask.",
        )
    return replace(config, annotations=names, require_annotations=False)


def parse_read_config(
    keys: Sequence[str], axes: Sequence[str], kinds: Sequence[str], floor: float | None
) -> ReadConfig:
    """Return the config for the values of `--key`, `--axes`, `--kind` and `--floor`."""
    if floor is not None and not 0 < floor < 1:
        raise InputError(
            f"--floor {floor:g} is not between 0 and 1.",
            "Pass a small probability, such as --floor 1e-12.",
        )
    return ReadConfig(
        keys=keys, axes=list(map(parse_axes, axes)), kinds=list(map(parse_kind, kinds)), floor=floor
    )


def broadcast_option[T](values: Sequence[T], file_count: int, option: str) -> Sequence[T | None]:
    """Return one value per file, for an option that is absent, passed once, or once per file."""
    if len(values) == file_count:
        return values
    if len(values) > 1:
        raise InputError(
            f"{option} is given {len(values)} times, for {format_count(file_count, 'file')}.",
            "Pass it once, or once per file.",
        )
    return [values[0] if values else None] * file_count
