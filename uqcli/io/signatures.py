"""Identification of common formats that `uq` does not read, so that an error can name them."""

import re
from pathlib import Path
lazy import zipfile

from uqcli.errors import InputError

PREFIX_BYTES = 4096
ZIP_MAGIC = b"PK\x03\x04"
TORCH_LEGACY_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"

_SAVE_TABLE = "Save the table as CSV in UTF-8, or as Parquet."
_SAVE_ARRAYS = "Save its arrays as .npz or .safetensors."
_EXTRACT = "Extract it, and pass the extracted files."
# Description: (pattern of the first bytes, fix). The first match wins.
_SIGNATURES = {
    "a Git LFS pointer, and not the file that it refers to": (
        rb"version https://git-lfs",
        "Download the file with git lfs pull.",
    ),
    "an HTML page": (rb"(?i)\s*<(!doctype )?html\b", "Download the raw file, not its web page."),
    "a Python pickle, and loading it could run code": (
        rb"\x80[\x02-\x05]",
        f"Load it in Python only if you trust it. {_SAVE_ARRAYS}",
    ),
    "an ARFF file": (rb"(?i)(\xef\xbb\xbf)?(\s|%.*)*+@relation\s", _SAVE_TABLE),
    "UTF-32 text": (rb"\xff\xfe\0\0|\0\0\xfe\xff", "Save it again as UTF-8."),
    "UTF-16 text": (rb"\xff\xfe|\xfe\xff|\0?([\t-~]\0){8}", "Save it again as UTF-8."),
    "an Excel 97-2003 workbook or another Office file": (rb"\xd0\xcf\x11\xe0\xa1\xb1", _SAVE_TABLE),
    "a Feather or Arrow IPC file": (rb"ARROW1|FEA1|\xff{4}..\0\0", _SAVE_TABLE),
    "an SQLite database": (rb"SQLite format 3\0", _SAVE_TABLE),
    "an R data file": (rb"(RDX[23]\n)?X\n\0\0\0", _SAVE_TABLE),
    "an HDF5 file": (rb"\x89HDF\r\n", _SAVE_ARRAYS),
    "a MATLAB file": (rb"MATLAB \d\.\d MAT-file", _SAVE_ARRAYS),
    "a tar archive": (rb"(?s).{257}ustar *\0", _EXTRACT),
    "a bzip2, xz, Zstandard or 7z archive": (
        rb"BZh\d1AY|\xfd7zXZ|\(\xb5/\xfd|7z\xbc\xaf",
        _EXTRACT,
    ),
}
# These have no signature, or may have it after a long comment.
_EXTENSIONS = {
    ".onnx": ("an ONNX model", "Run the model, and save its outputs as .npy or .safetensors."),
    ".arff": ("an ARFF file", _SAVE_TABLE),
}


def validate_signature(path: str, prefix: bytes) -> None:
    """Raise `InputError` if the first bytes of `path` identify an unsupported format."""
    if is_safetensors(prefix) or TORCH_LEGACY_MAGIC in prefix[:32]:
        return
    for description, (pattern, fix) in _SIGNATURES.items():
        if re.match(pattern, prefix):
            raise InputError(f"{path} is {description}.", fix)
    if entry := _EXTENSIONS.get(Path(path).suffix.lower()):
        raise InputError(f"{path} is {entry[0]}.", entry[1])


def is_safetensors(prefix: bytes) -> bool:
    """Return whether `prefix` is a 64-bit header length followed by a JSON object."""
    return prefix[4:9] == b"\0\0\0\0{"


def detect_zip_format(path: str, local_path: str) -> str:
    """Return "pt" or "npz" for a zip archive, or raise `InputError` if it is neither."""
    with zipfile.ZipFile(local_path) as archive:
        names = archive.namelist()
    if any(name.endswith("/data.pkl") for name in names):
        return "pt"
    if any(name.endswith(".npy") for name in names):
        return "npz"
    if any(name.startswith("xl/") or name == "content.xml" for name in names):
        raise InputError(f"{path} is an Excel or OpenDocument workbook.", _SAVE_TABLE)
    raise InputError(f"{path} is a zip archive.", _EXTRACT)
