"""Format detection, and one reader per tensor file format. No reader executes code from a file."""

import os

from uqcli.errors import InputError
from uqcli.io.signatures import (
    PREFIX_BYTES,
    TORCH_LEGACY_MAGIC,
    ZIP_MAGIC,
    detect_zip_format,
    is_safetensors,
    validate_signature,
)
from uqcli.io.staging import get_local_path
from uqcli.io.tensors.stored import TensorFile, wrap_read_errors
lazy from uqcli.io.tensors.numpy_files import read_npy, read_npz
lazy from uqcli.io.tensors.pt import read_torch_file
lazy from uqcli.io.tensors.safetensors import read_safetensors

TENSOR_FORMATS = {
    ".safetensors": "safetensors",
    ".npy": "npy",
    ".npz": "npz",
    ".pt": "pt",
    ".pth": "pt",
}
"""The tensor format of each extension."""
TABLE_EXTENSIONS = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json", ".parquet", ".pq")
TABLE_FORMATS = ("parquet", "json", "delimited")


def get_extension(path: str) -> str:
    """Return the lowercase extension of `path`, ignoring a final `.gz`."""
    return os.path.splitext(path.lower().removesuffix(".gz"))[1]


def detect_format(path: str) -> str:
    """Return the format of a tensor file's extension, or else the format of the content."""
    local_path = get_local_path(path)
    with wrap_read_errors(path), open(local_path, "rb") as file:
        prefix = file.read(PREFIX_BYTES)
    validate_signature(path, prefix)
    if file_format := TENSOR_FORMATS.get(get_extension(path)):
        return file_format
    if is_safetensors(prefix):
        return "safetensors"
    if prefix.startswith(ZIP_MAGIC):
        with wrap_read_errors(path):
            return detect_zip_format(path, local_path)
    if TORCH_LEGACY_MAGIC in prefix[:32]:
        return "pt"
    for magic, file_format in ((b"\x93NUMPY", "npy"), (b"PAR1", "parquet")):
        if prefix.startswith(magic):
            return file_format
    if b"\0" in prefix[:1024]:
        raise InputError(
            f"{path} has an unknown format.",
            f"Save it as one of {', '.join(TENSOR_FORMATS)}, as Parquet, or as a table in UTF-8.",
        )
    text = prefix.decode("utf-8-sig", "replace").lstrip()
    if get_extension(path) in (".json", ".jsonl", ".ndjson") and text.startswith(("#", "/", "`")):
        cause = f"{path} starts with a comment or a code fence, which JSON does not allow."
        raise InputError(cause, "Remove every line that is not JSON.")
    is_json = text[:1] == "{" or (text[:1] == "[" and text[1:].lstrip()[:1] in set("[{-0123456789"))
    return "json" if is_json else "delimited"


def open_tensor_file(path: str) -> TensorFile:
    """List the tensors of a file without loading them."""
    file_format = detect_format(path)
    if file_format in TABLE_FORMATS:
        raise InputError(f"{path} is a table.", f"Pass a tensor file: {', '.join(TENSOR_FORMATS)}.")
    # Resolving a lazy import here keeps an import failure from being reported as a damaged file.
    if file_format in ("npy", "npz"):
        read_file = read_npy if file_format == "npy" else read_npz
    else:
        read_file = read_torch_file if file_format == "pt" else read_safetensors
    with wrap_read_errors(path):
        return read_file(path)
