"""Inputs whose rows are split over the files of a directory or a glob pattern."""

import glob
import os
import re
from collections.abc import Sequence

import numpy as np

from uqcli.config.types import Role
from uqcli.errors import InputError
from uqcli.io.tensors import TABLE_EXTENSIONS, TENSOR_FORMATS, get_extension
from uqcli.sources.arrays import ShardedArray
from uqcli.sources.binary import get_output_class_index
from uqcli.sources.ids import decode_bytes, is_range_index
from uqcli.sources.model_outputs import MemberArray
from uqcli.sources.stored_outputs import RowAnnotation, StoredOutputs

_EXTENSIONS = (*TENSOR_FORMATS, *TABLE_EXTENSIONS)
_MIN_SAMPLE_ROW_COUNT, _MAX_SAMPLE_ROW_COUNT = 16, 64
_MAX_SHARD_CORRELATION = 0.7


def expand_path(path: str) -> list[str]:
    """Return the files of a directory or a glob pattern in natural order, or else `[path]`."""
    if os.path.isdir(path):
        visible_paths = glob.glob(os.path.join(glob.escape(path), "[!_]*"))
        paths = [p for p in visible_paths if get_extension(p) in _EXTENSIONS]
    else:
        paths = [] if os.path.lexists(path) else glob.glob(path)
    return sorted(paths, key=_get_natural_sort_key) or [path]


def list_shards(path: str) -> list[str]:
    """Return `expand_path(path)`, and validate that a directory has files of one extension."""
    paths = expand_path(path)
    if os.path.isdir(path) and paths == [path]:
        raise InputError(
            f"{path} is a directory without any file of outputs.",
            f"For shards in subdirectories, quote a pattern: '{os.path.join(path, '*', '*')}'.",
        )
    if os.path.isdir(path) and len(extensions := sorted(set(map(get_extension, paths)))) > 1:
        raise InputError(
            f"{path} holds files with several extensions: {', '.join(extensions)}.",
            f"Select shards with a quoted pattern: '{os.path.join(path, '*' + extensions[0])}'.",
        )
    return paths


def merge_shards(
    name: str, files: Sequence[StoredOutputs], arrays: Sequence[MemberArray]
) -> tuple[StoredOutputs, MemberArray]:
    """Merge the shards of one input, which may differ only in their rows."""
    if len(files) == 1:
        return files[0], arrays[0]
    # Ids that only some shards have, or that restart in each shard, do not identify rows.
    has_ids = all((ids := f.annotations.get("ids")) and not is_range_index(ids) for f in files)
    role_lists = [[role for role in f.annotations if role != "ids" or has_ids] for f in files]
    schemas = list(map(_format_schema, files, arrays, role_lists, strict=True))
    for file, schema in zip(files, schemas, strict=True):
        if schema != schemas[0] or file.dtype != files[0].dtype:
            raise InputError(
                f"The shards of {name} differ: {files[0].name} holds {schemas[0]}, but {file.name} "
                f"holds {schema}.",
                "Save them with the same layout, or select the shards with a quoted pattern.",
            )
    values = ShardedArray([array.values for array in arrays])
    annotations = {
        role: _concatenate_annotation(role, files, arrays, len(values.shape))
        for role in role_lists[0]
    }
    columns = next(filter(None, (array.origin.columns for array in arrays)), ())
    origin = arrays[0].origin._replace(paths=[file.path for file in files], columns=columns)
    error = next(filter(None, (file.class_order_error for file in files)), None)
    merged_file = files[0]._replace(path=name, annotations=annotations, class_order_error=error)
    return merged_file, arrays[0]._replace(values=values, name=name, origin=origin)


@np.errstate(all="ignore")
def validate_shards_differ(name: str, arrays: Sequence[MemberArray]) -> None:
    """Reject shards that are so correlated that they must be members scored on the same rows."""
    if len(arrays) < 2 or arrays[0].values.shape != arrays[1].values.shape:
        return
    indices = np.unique(np.linspace(0, arrays[0].row_count - 1, _MAX_SAMPLE_ROW_COUNT, dtype=int))
    if len(indices) < _MIN_SAMPLE_ROW_COUNT:
        return

    def read_centered_sample(array: MemberArray) -> np.ndarray:
        rows = array.select_rows(indices).read_rows(0, len(indices)).select_members(0, 1)
        values = np.nan_to_num(rows.to_float()[0], posinf=0, neginf=0).astype(float)
        return np.asarray(values - values.mean(axis=0))

    a, b = map(read_centered_sample, arrays[:2])
    if (a * b).sum() / np.sqrt((a**2).sum() * (b**2).sum()) > _MAX_SHARD_CORRELATION:
        raise InputError(
            f"{name} reads as shards of one model, but {arrays[0].name} and {arrays[1].name} look "
            "like two models on the same rows.",
            "Pass members as separate arguments, with an unquoted pattern such as runs/*.npy. If "
            "they are shards, confirm it with --axes, as in --axes row,class.",
        )


def _format_schema(file: StoredOutputs, array: MemberArray, roles: Sequence[Role]) -> str:
    member_count, *row_shape, class_count = array.values.shape
    shape = f"({member_count}, {'rows, ' * len(row_shape)}{class_count})"
    # One column is ambiguous, so each shard must have the same interpretation.
    content = "top-class confidences" if file.top_class else str(array.values.dtype)
    if get_output_class_index(file.output_class, ()) == 0:
        content += f" for class {file.output_class}"
    return " and ".join([f"{content} {shape}", *sorted(roles)])


def _concatenate_annotation(
    role: Role, files: Sequence[StoredOutputs], arrays: Sequence[MemberArray], merged_rank: int
) -> RowAnnotation:
    chunks: list[np.ndarray] = []
    for file, array in zip(files, arrays, strict=True):
        values = np.atleast_1d(file.annotations[role].values)
        if len(array.values) > 1 and values.shape == array.values.shape[:-1]:
            if not (values == values[0]).all():
                raise InputError(
                    f"{file.name} reads as {len(values):,} members, but their {role} differ.",
                    "For one model's sequences, pass --axes row,row,class.",
                )
            values = values[0]
        if merged_rank < array.values.ndim and values.shape == array.row_shape:
            values = values.ravel()
        chunks.append(values)
        has_row_length = len(values) in (array.row_count, *array.row_shape[:1])
        if not has_row_length or values.shape[1:] != chunks[0].shape[1:]:
            raise InputError(
                f"{file.name} has row shape {array.row_shape}, but {role} of shape {values.shape}.",
                f"Save each shard with the {role} of its rows, or pass --{role} none.",
            )
    if len({chunk.dtype.kind in "biuf" for chunk in chunks}) > 1:
        chunks = [decode_bytes(chunk).astype(str) for chunk in chunks]
    error = next(filter(None, (file.annotations[role].error for file in files)), None)
    return files[0].annotations[role]._replace(values=np.concatenate(chunks), error=error)


def _get_natural_sort_key(path: str) -> list[str | int]:
    tokens = re.split(r"([0-9]+)", path)
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]
