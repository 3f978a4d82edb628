"""The local files of a model, which are first downloaded if it is on the Hugging Face Hub."""

import re
import sys
import zlib
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

lazy import huggingface_hub
lazy from huggingface_hub import errors as hub_errors
lazy from huggingface_hub.utils.tqdm import disable_progress_bars

from uqcli.errors import InputError, format_reason
from uqcli.io.resources import validate_resources
from uqcli.io.staging import validate_regular_file
from uqcli.io.tensors.stored import map_file
from uqcli.pretrained.names import HUB_PREFIX, is_gguf

_HUB_NAME_PATTERN = (
    r"(?P<repository>[\w.-]+(?:/[\w.-]+)?)(?:@(?P<revision>[^@]+?))??"
    r"(?:/(?P<file>[^/@*?\[]+\.(?i:gguf)))?"
)
# In order of preference. Transformers reads the second with the restricted unpickler of torch.
_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")
_SETTINGS_PATTERNS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken")
_TOKENIZER_PATTERNS = ("tokenizer*", "vocab*", "tekken.json", "*.model")


class ModelFiles(NamedTuple):
    """A `save_pretrained` directory, or a GGUF file in a directory."""

    directory: Path
    gguf_file: str | None = None

    @property
    def has_tokenizer(self) -> bool:
        """Without the files, Transformers would create a tokenizer with an empty vocabulary."""
        return bool(self.gguf_file) or any(any(self.directory.glob(p)) for p in _TOKENIZER_PATTERNS)

    def list_paths(self) -> list[Path]:
        """Return every file that may be read."""
        if self.gguf_file:
            return self.list_weights()
        settings = (path for pattern in _SETTINGS_PATTERNS for path in self.directory.glob(pattern))
        return [*self.list_weights(), *settings]

    def list_weights(self) -> list[Path]:
        if self.gguf_file:
            return [self.directory / self.gguf_file]
        matches = (sorted(self.directory.glob(pattern)) for pattern in _WEIGHT_PATTERNS)
        return next(filter(None, matches), [])

    def compute_size(self) -> int:
        """Return the bytes of the weight files."""
        return sum(path.stat().st_size for path in self.list_weights())

    def compute_checksum(self) -> int:
        """Return a checksum of the weight files."""
        return sum(zlib.crc32(map_file(str(path))) for path in self.list_weights())


def locate_model(name: str) -> ModelFiles:
    """Return the files of a directory, a GGUF file or an `hf://` name."""
    if name.startswith(HUB_PREFIX):
        files = _download_model(name)
    else:
        files = (
            ModelFiles(Path(name).parent, Path(name).name)
            if is_gguf(name)
            else ModelFiles(Path(name))
        )
    if not (weights := files.list_weights()):
        raise InputError(
            f"{name} has no weights named {' or '.join(_WEIGHT_PATTERNS)}.",
            "Save the model with save_pretrained. For a GGUF file, add /FILE.gguf to the name.",
        )
    for path in weights:
        validate_regular_file(str(path))
    return files


def _download_model(name: str) -> ModelFiles:
    match = re.fullmatch(_HUB_NAME_PATTERN, name.removeprefix(HUB_PREFIX).rstrip("/"))
    if match is None:
        raise InputError(
            f"{name} is not the name of a model on the Hub.",
            "Write hf://ORG/NAME, hf://ORG/NAME@REVISION or hf://ORG/NAME/FILE.gguf.",
        )
    alternatives = [[*_SETTINGS_PATTERNS, pattern] for pattern in _WEIGHT_PATTERNS]
    for patterns in [[match["file"]]] if match["file"] else alternatives:
        try:
            with nullcontext() if sys.stderr.isatty() else disable_progress_bars():
                directory = huggingface_hub.snapshot_download(
                    match["repository"],
                    revision=match["revision"],
                    allow_patterns=patterns,
                    ignore_patterns="*/*",
                )
        except Exception as error:
            validate_resources(error, f"download {name}")
            raise _build_download_error(name, error) from None
        if (files := ModelFiles(Path(directory), match["file"])).list_weights():
            break
    return files


def _build_download_error(name: str, error: Exception) -> InputError:
    if isinstance(error, hub_errors.GatedRepoError):
        return InputError(
            f"{name} is gated, and you have no access to it.",
            "Request access on the model's page, and run hf auth login or set HF_TOKEN.",
        )
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return InputError(
            f"The revision of {name} does not exist.", "Give a branch, tag or commit."
        )
    if isinstance(error, hub_errors.RepositoryNotFoundError | hub_errors.HFValidationError):
        return InputError(
            f"{name} does not exist on the Hub, or is private.",
            "Check the name. For a private model, run hf auth login or set HF_TOKEN.",
        )
    return InputError(
        f"Cannot download {name}, and it is not in the cache "
        f"({format_reason(error.__cause__ or error)}).",
        "Check the name, the network connection and HF_HUB_OFFLINE, or give a local directory.",
    )
