"""Tensors with a versioned JSON description, in one safetensors file."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save, save_file
from torch import Tensor, contiguous_format

from uqcli.errors import InputError
from uqcli.io.atomic import write_atomically
from uqcli.io.staging import validate_regular_file
from uqcli.io.tensors.stored import wrap_read_errors


class FileFormat(NamedTuple):
    """A file type. It has one metadata entry, because the order of several is not reproducible."""

    key: str
    version: int
    type_name: str
    fix: str
    """The advice for a file that is not of this type."""

    def save(
        self, path: str, description: Mapping[str, Any], tensors: Mapping[str, Tensor]
    ) -> None:
        # Copies, because safetensors rejects other memory formats, and tensors that share memory.
        copies = {
            name: tensor.detach().to("cpu", copy=True, memory_format=contiguous_format)
            for name, tensor in tensors.items()
        }
        with write_atomically(path) as temporary:
            try:
                save_file(copies, temporary, self._build_metadata(description))
            except SafetensorError as error:
                raise OSError(str(error)) from error

    def serialize_description(self, description: Mapping[str, Any]) -> bytes:
        """Return the content of a file that has no tensors."""
        return save({}, self._build_metadata(description))

    def matches_file(self, path: str) -> bool:
        """Return whether the file is of this type."""
        return self._read_metadata(path) is not None

    def read_description(self, path: str) -> dict[str, Any]:
        if (text := self._read_metadata(path)) is None:
            raise InputError(f"{path} is not {self.type_name}, or is damaged.", self.fix)
        with wrap_read_errors(path):
            description: dict[str, Any] = json.loads(text)
            version = description.pop("format")
        if version != self.version:
            raise InputError(
                f"{path} has format {version}, and this release reads {self.version}.",
                "Upgrade uq.",
            )
        return description

    def _build_metadata(self, description: Mapping[str, Any]) -> dict[str, str]:
        return {self.key: json.dumps({"format": self.version, **description}, default=repr)}

    def _read_metadata(self, path: str) -> str | None:
        validate_regular_file(path)
        try:
            with safe_open(path, framework="pt") as file:
                return (file.metadata() or {}).get(self.key)
        except SafetensorError:
            return None


def load_tensors(path: str) -> dict[str, Tensor]:
    """Return copies of a file's tensors, which are unaffected by later writes to it."""
    with wrap_read_errors(path):
        return {name: tensor.clone() for name, tensor in load_file(path).items()}
