"""Files from `torch.save`, read by torch's restricted unpickler."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from uqcli.errors import InputError
from uqcli.io.dtypes import FLOAT_DTYPES, INTEGER_DTYPES, get_dtype_name, to_numpy
from uqcli.io.signatures import PREFIX_BYTES, ZIP_MAGIC, validate_signature
from uqcli.io.staging import get_local_path
from uqcli.io.tensors.pt_legacy import load_legacy_file
from uqcli.io.tensors.stored import StoredTensor, TensorFile, map_file, slice_zip_member

_TENSORS_ONLY_FIX = 'Save only the tensors, as in torch.save({"logits": logits}, path).'


def read_torch_file(path: str) -> TensorFile:
    """Return every tensor in nested dictionaries, lists and tuples, under its dotted name."""
    tensors, visited_ids, stack = {}, set(), [("", load_torch_file(path, [], _TENSORS_ONLY_FIX))]
    while stack:
        name, item = stack.pop()
        if isinstance(item, torch.Tensor | np.ndarray):
            load_array = partial(_convert_to_array, item, path)
            tensors[name] = StoredTensor(get_dtype_name(item.dtype), tuple(item.shape), load_array)
        elif isinstance(item, Mapping | list | tuple) and id(item) not in visited_ids:
            visited_ids.add(id(item))
            children = item.items() if isinstance(item, Mapping) else enumerate(item)
            prefix = f"{name}." if name else ""
            stack += reversed([(f"{prefix}{key}", child) for key, child in children])
    return TensorFile(tensors)


def load_torch_file(path: str, allowed_globals: list[Any], fix: str) -> object:
    """Load tensors, NumPy arrays, built-in values and `allowed_globals`, or raise with `fix`."""
    with open(local_path := get_local_path(path), "rb") as file:
        prefix = file.read(PREFIX_BYTES)
    validate_signature(path, prefix)
    try:
        with (
            torch.serialization.safe_globals([*_list_numpy_globals(), *allowed_globals]),
            warnings.catch_warnings(action="ignore"),
        ):
            if not prefix.startswith(ZIP_MAGIC):
                return load_legacy_file(local_path)
            _validate_archive(path, fix)
            return torch.load(local_path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        # Torch's message advises disabling the restriction, so only the global's name is quoted.
        if match := re.search(r"(?:GLOBAL |but got <class ')([\w.]+)", str(error)):
            cause = f"{path} is a pickle that refers to {match[1]}, and loading it could run code."
            raise InputError(cause, fix) from None
        raise InputError(
            f"{path} is truncated, damaged, or not in torch's default pickle protocol.",
            "Save it again with torch.save, without pickle_protocol.",
        ) from None


def _validate_archive(path: str, fix: str) -> None:
    with zipfile.ZipFile(get_local_path(path)) as archive:
        members = archive.infolist()
    if any(member.filename.endswith("/constants.pkl") for member in members):
        raise InputError(f"{path} is a TorchScript program, and loading it could run code.", fix)
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        # Torch would map the compressed bytes as if they were the values.
        raise ValueError("its content is compressed, which torch.save never does")
    # Torch verifies no checksum. It writes 0 if `set_crc32_options(False)` disables them.
    content = map_file(path)
    for member in members:
        if member.CRC:
            slice_zip_member(content, member)


def _list_numpy_globals() -> list[Any]:
    """Return the globals that rebuild NumPy arrays and scalars, with their NumPy 1 names too."""
    builders = [np.zeros(0).__reduce__()[0], np.float64().__reduce__()[0]]
    dtype_names = {*FLOAT_DTYPES, *INTEGER_DTYPES, "bool", "str"} - {"bfloat16"}
    aliases = [(f, f"numpy.core.multiarray.{f.__name__}") for f in builders if callable(f)]
    return [*builders, *aliases, np.ndarray, np.dtype, *{type(np.dtype(n)) for n in dtype_names}]


def _convert_to_array(item: torch.Tensor | np.ndarray, path: str) -> np.ndarray:
    if isinstance(item, np.ndarray):
        return item
    if item.layout != torch.strided or item.is_meta:
        raise InputError(
            f"{path} contains a sparse tensor or a meta tensor.",
            "Save the outputs as a dense tensor, with -inf for masked classes.",
        )
    return to_numpy(item)
