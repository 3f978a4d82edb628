"""Loading of the outputs in a file, and selection of the tensors of a tensor file."""

import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress

import numpy as np

from uqcli.config.types import DISABLED, Kind, Role
from uqcli.errors import InputError, format_list
from uqcli.functional.kinds import KINDS
from uqcli.io.dtypes import FLOAT_DTYPES, INTEGER_DTYPES
from uqcli.io.metadata import AXES_KEY, CHECKPOINT_KEY, FORMAT_KEY, FORMAT_VERSION, KIND_KEY
from uqcli.io.tensors import TABLE_FORMATS, detect_format, open_tensor_file
from uqcli.io.tensors.lookup import load_tensor
from uqcli.io.tensors.stored import TensorFile, validate_not_pickled, wrap_read_errors
from uqcli.sources import roles
from uqcli.sources.interpretation import CONTEXT_PATTERNS, interpret_entries
from uqcli.sources.stored_outputs import RowAnnotation, StoredOutputs, TensorSelection
lazy from uqcli.io.tables.table import Table
lazy from uqcli.sources.tables.outputs import load_table_outputs

_ANNOTATION_DTYPES = (*INTEGER_DTYPES, *FLOAT_DTYPES, "bool", "str", "bytes")
_DEFAULT_NAMES: dict[Role, str] = {"ids": "ids?", "mask": "attention_mask|held_out"}
_SPLIT_PATTERN = rf"(?:^|_)({roles.SPLIT})(?:_|$)"


def load_outputs(source: str | Table, selection: TensorSelection) -> StoredOutputs:
    """Return the outputs that `selection` specifies or, by default, the only plausible ones."""
    if not isinstance(source, str) or detect_format(source) in TABLE_FORMATS:
        return load_table_outputs(source, selection)

    path, file = source, open_tensor_file(source)
    key = _select_key(path, file, selection)
    tensor = file.tensors[key]
    validate_not_pickled(path, tensor)
    if tensor.dtype not in FLOAT_DTYPES + INTEGER_DTYPES:
        raise InputError(
            f"{path} holds values of dtype {tensor.dtype}.",
            f"Save them as one of {', '.join(FLOAT_DTYPES)}, or as integers.",
        )
    with wrap_read_errors(path):
        values = tensor.load_array()

    keys = _list_related_tensors(file, key)
    annotation_keys = {
        role: keys[names[0]]
        for role, pattern in _DEFAULT_NAMES.items()
        if len(names := roles.filter_names(keys, pattern)) == 1
        if selection.annotation_names.get(role) != DISABLED
    }
    annotation_keys |= {
        role: name
        for role, name in selection.annotation_names.items()
        if name in file.tensors and name not in (key, DISABLED)
    }
    keys = {name: k for name, k in keys.items() if k not in annotation_keys.values()}
    entries = _read_class_metadata(file) | {
        name: load_tensor(path, file, k)
        for name, k in keys.items()
        if roles.is_match(name, *CONTEXT_PATTERNS, roles.CLASS_NAMES)
        or (roles.is_match(name, roles.CLASS_LIST) and file.tensors[k].shape == tensor.shape)
        # A float matrix holds other outputs, unless it holds soft labels.
        if roles.is_match(name, roles.GENERIC_LABEL, roles.TRUE_LABEL)
        or not _is_float_matrix(file, k)
    }
    outputs = StoredOutputs(
        path,
        key,
        values,
        tensor.dtype,
        declared_kind=_get_declared_kind(path, file, key),
        named_kind=_get_named_kind(key),
        declared_axes=file.metadata.get(f"{AXES_KEY}.{key}"),
        annotations={
            role: RowAnnotation(name, load_tensor(path, file, name))
            for role, name in annotation_keys.items()
        },
        contents=list(filter(None, file.tensors)),
    )

    def read_unassigned_tensors() -> dict[str, np.ndarray]:
        names = [name for name, k in keys.items() if len(file.tensors[k].shape) == 1]
        return {name: load_tensor(path, file, keys[name]) for name in names if name not in entries}

    return interpret_entries(outputs, entries, read_unassigned_tensors, selection)


def _select_key(path: str, file: TensorFile, selection: TensorSelection) -> str:
    if CHECKPOINT_KEY in file.metadata:
        raise InputError(
            f"{path} is a checkpoint, not saved outputs.", "Pass --dataset to run it on a dataset."
        )
    if not file.tensors:
        raise InputError(f"{path} holds no tensors.", "Save the outputs as a tensor or an array.")
    # A file without names leaves no choice, so one --key can apply to files of mixed formats.
    if list(file.tensors) == [""]:
        return ""
    if selection.key is None:
        preferred = (name for name in selection.preferred_names if name in file.tensors)
        return next(preferred, None) or _infer_key(path, file, selection.annotation_names.values())
    if selection.key not in file.tensors:
        raise InputError(
            f"{path} has no tensor called '{selection.key}'.",
            f"Set --key to one of: {_format_tensors(file, file.tensors)}.",
        )
    return selection.key


def _infer_key(path: str, file: TensorFile, annotation_names: Collection[str]) -> str:
    """Return the only tensor of the first tier that has any: by name, and then by dtype."""
    names = {key: roles.get_base_name(key) for key in file.tensors if key not in annotation_names}
    names = {k: n for k, n in names.items() if not roles.is_match(n, "labels|ids?|attention_mask")}
    stems = {k: re.sub(_SPLIT_PATTERN, "", roles.normalize_name(n)) for k, n in names.items()}
    matrices = [key for key in names if len(file.tensors[key].shape) > 1]
    float_matrices = [key for key in names if _is_float_matrix(file, key)]
    named = [key for key in names if roles.is_match(names[key], "logits|probs|evidence")]
    named = named or [key for key in matrices if roles.get_stem_kind(stems[key])]
    non_labels = [k for k in names if not roles.is_match(names[k], *CONTEXT_PATTERNS, "classes")]
    floats = [key for key in names if file.tensors[key].dtype in FLOAT_DTYPES]
    candidates = (
        named
        or [key for key in float_matrices if roles.is_output_stem(stems[key])]
        or [key for key in floats if key in non_labels or key in matrices]
        or [key for key in non_labels if key in matrices]
        or floats
        or list(names)
    )
    if len(candidates) == 1:
        return candidates[0]
    fix = "Select one with --key NAME."
    if len(candidates) > 1 and not named:
        fix += " If this is a checkpoint, pass --dataset. If they are members, save them as one "
        fix += "tensor with stack(); if batches, with cat()."
    raise InputError(
        f"Cannot tell which tensor of {path} holds the outputs: "
        f"{_format_tensors(file, candidates or file.tensors)}.",
        fix,
    )


def _list_related_tensors(file: TensorFile, key: str) -> dict[str, str]:
    """Return, by base name, the keys of the other tensors that may describe the rows of `key`.

    Tensors of another split are excluded, and siblings take precedence over other nested tensors.
    """

    def get_split(name: str) -> str | None:
        match = re.search(_SPLIT_PATTERN, roles.normalize_name(name))
        return match and match[1][:3]

    by_name: dict[str, list[str]] = {}
    split, parent = get_split(key), key.rpartition(".")[0]
    for name, tensor in file.tensors.items():
        is_same_split = get_split(name) in (None, split) if split else get_split(name) != "tra"
        if name != key and is_same_split and tensor.dtype.startswith(_ANNOTATION_DTYPES):
            by_name.setdefault(roles.get_base_name(name), []).append(name)
    siblings = {name: f"{parent}.{name}".lstrip(".") for name in by_name}
    return {
        name: keys[0] if len(keys) == 1 else siblings[name]
        for name, keys in by_name.items()
        if len(keys) == 1 or siblings[name] in keys
    }


def _read_class_metadata(file: TensorFile) -> dict[str, np.ndarray]:
    """Return the class names that the metadata holds as a JSON list or an id2label mapping."""
    for name in roles.filter_names(file.metadata, roles.CLASS_NAMES):
        with suppress(ValueError, KeyError, RecursionError):
            names = json.loads(file.metadata[name])
            if isinstance(names, dict):
                names = [names[str(index)] for index in range(len(names))]
            if isinstance(names, list):
                return {"class_names": np.array(list(map(str, names)))}
    return {}


def _is_float_matrix(file: TensorFile, key: str) -> bool:
    return file.tensors[key].dtype in FLOAT_DTYPES and len(file.tensors[key].shape) > 1


def _get_named_kind(key: str) -> Kind | None:
    name = re.sub(_SPLIT_PATTERN, "_", roles.normalize_name(roles.get_base_name(key)))
    kind = roles.get_named_kind(name)
    # A qualifier, as in `alpha_raw`, may mean that the activation is not yet applied.
    return roles.get_stem_kind(name) if kind in ("evidence", "alpha") else kind


def _get_declared_kind(path: str, file: TensorFile, key: str) -> Kind | None:
    version = file.metadata.get(FORMAT_KEY, str(FORMAT_VERSION))
    if version != str(FORMAT_VERSION):
        raise InputError(
            f"{path} has uq format {version}, and this release reads {FORMAT_VERSION}.",
            "Upgrade uq.",
        )
    return next((kind for kind in KINDS if kind == file.metadata.get(f"{KIND_KEY}.{key}")), None)


def _format_tensors(file: TensorFile, keys: Iterable[str]) -> str:
    return format_list(
        f"'{key}' {file.tensors[key].shape} {file.tensors[key].dtype}" for key in keys
    )
