"""Recognition of files with model weights, from their names and headers only."""

import re
import zipfile
from collections.abc import Collection
from pathlib import Path

from safetensors import SafetensorError, safe_open

from uqcli.io.metadata import CHECKPOINT_KEY, FORMAT_KEY, SNAPSHOT_KEY
from uqcli.io.signatures import TORCH_LEGACY_MAGIC, ZIP_MAGIC, is_safetensors

_MODEL_EXTENSIONS = (".pt", ".pth", ".ckpt", ".bin", ".onnx", ".gguf", ".h5", ".keras", ".msgpack")
_PARAMETER_PATTERN = re.compile(
    r"(?i)(^|[./_])(weights?|bias(es)?|kernel|embedding|running_mean|[wb])"
    r"(_?\d+|_[ih]h_l\d+)?(:0)?$|[./]\d+[./]|^params[./]"
)


def is_checkpoint(path: str) -> bool:
    """Return whether `path` is a checkpoint or snapshot of `uq`, or an external checkpoint."""
    with open(path, "rb") as file:
        prefix = file.read(32)
    if prefix and Path(path).suffix.lower() in _MODEL_EXTENSIONS:
        return True
    try:
        if is_safetensors(prefix):
            with safe_open(path, framework="numpy") as tensors:
                metadata, names = tensors.metadata() or {}, tensors.keys()
            if CHECKPOINT_KEY in metadata or SNAPSHOT_KEY in metadata:
                return True
            return FORMAT_KEY not in metadata and _is_state_dict(names)
        if prefix.startswith(ZIP_MAGIC):
            with zipfile.ZipFile(path) as archive:
                names = [name.removesuffix(".npy") for name in archive.namelist()]
            return any(name.endswith("/data.pkl") for name in names) or _is_state_dict(names)
    except SafetensorError, zipfile.BadZipFile:
        return False
    return TORCH_LEGACY_MAGIC in prefix


def _is_state_dict(names: Collection[str]) -> bool:
    """Return whether `names` include a parameter's name and are not per-row results."""
    return "row" not in names and any(map(_PARAMETER_PATTERN.search, names))
