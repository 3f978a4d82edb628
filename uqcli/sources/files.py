"""Loading of files, tables and arrays as member arrays that are validated against each other."""

import os
from collections.abc import Sequence

from uqcli.config.read import ReadConfig
from uqcli.config.types import Axes
from uqcli.errors import InputError
from uqcli.io.staging import STANDARD_INPUT
from uqcli.sources import alignment
from uqcli.sources.axes import infer_axes, move_axes, parse_axes
from uqcli.sources.model_outputs import MemberArray, Origin
from uqcli.sources.read_options import broadcast_option
from uqcli.sources.selection import load_outputs
from uqcli.sources.shards import list_shards, merge_shards, validate_shards_differ
from uqcli.sources.stored_outputs import StoredOutputs, TensorSelection
lazy from uqcli.io.tables.table import Table

MAX_CLASS_COUNT = 2_000_000

type InputItem = str | Table | StoredOutputs
"""The path of a file or directory, a glob pattern, an open table, or outputs in memory."""


def load_items(
    items: Sequence[InputItem],
    config: ReadConfig,
    preferred_names: Sequence[str],
    *,
    allow_top_class: bool = False,
) -> list[list[StoredOutputs]]:
    """Return the shards of each item."""
    keys = broadcast_option(config.keys, len(items), "--key")
    kinds = broadcast_option(config.kinds, len(items), "--kind")
    # Repeated --columns accumulate, unless there is one for each repetition of the same file.
    sources = [item for item in items if not isinstance(item, StoredOutputs)]
    is_repeated = len(config.columns) == len(sources) > len(set(sources)) == 1
    shard_lists, files = [], []
    for index, (item, key, kind) in enumerate(zip(items, keys, kinds, strict=True)):
        values = config.columns[index : index + 1] if is_repeated else config.columns
        columns = [*value.split(",") for value in values]
        selection = TensorSelection(
            key,
            columns,
            preferred_names,
            config.get_embedded_names(),
            kind,
            config.class_names,
            allow_top_class,
        )
        if isinstance(item, str):
            shard_lists.append([load_outputs(path, selection) for path in list_shards(item)])
            files += shard_lists[-1]
        else:
            shard_lists.append(
                [item if isinstance(item, StoredOutputs) else load_outputs(item, selection)]
            )
    validate_distinct_files([file.path for file in files], [file.key for file in files])
    files = [*shards for shards in shard_lists]
    if config.columns and not any(file.columns for file in files):
        raise InputError(
            "--columns applies only to tables, and no input is one.", "Select a tensor with --key."
        )
    reference = next((file for file in files if file.class_names), files[0])
    return [[alignment.align_classes(reference, file) for file in shards] for shards in shard_lists]


def validate_distinct_files(paths: Sequence[str], keys: Sequence[str]) -> None:
    """Validate that no key of a file is selected twice, including through links."""
    first_indices: dict[tuple[object, str], int] = {}
    for index, (path, key) in enumerate(zip(paths, keys, strict=True)):
        identity = path if path == STANDARD_INPUT else os.stat(path)[1:3]
        if (first_index := first_indices.setdefault((identity, key), index)) != index:
            alias = "" if paths[first_index] == path else f", also as {paths[first_index]}"
            raise InputError(
                f"The same file is given twice: {path}{alias}.",
                "Pass each file once, or select different tensors with one --key per file.",
            )


def build_member_arrays(
    names: Sequence[str],
    shard_lists: Sequence[Sequence[StoredOutputs]],
    config: ReadConfig,
    has_members: Sequence[bool],
) -> tuple[list[StoredOutputs], list[MemberArray]]:
    """Return the merged outputs and the array of each item, with the rows in the same order."""
    members = []
    axes_options = broadcast_option(config.axes, len(shard_lists), "--axes")
    for name, shards, requested_axes, is_ensemble in zip(
        names, shard_lists, axes_options, has_members, strict=True
    ):
        declared_axes = shards[0].declared_axes and parse_axes(shards[0].declared_axes)
        axes = requested_axes or declared_axes or infer_axes(shards[0], has_members=is_ensemble)
        if len(config.axes) == 1 and any(has_members) and len(axes) == shards[0].values.ndim + 1:
            # One --axes can describe both an ensemble and the single model it is compared with.
            axes = tuple(axis for axis in axes if axis != "member" or is_ensemble)
        shard_arrays = [build_member_array(shard, axes) for shard in shards]
        if not requested_axes:
            validate_shards_differ(name, shard_arrays)
        members.append(merge_shards(name, shards, shard_arrays))
        _validate_shape(*members[-1])

    members = alignment.align_by_id(members)
    files, arrays = [file for file, _ in members], [array for _, array in members]
    for file, array in members:
        if array.values.shape[1:] != arrays[0].values.shape[1:]:
            raise InputError(
                f"The shapes differ: {files[0].name} has {_get_stored_shape(*members[0])}, but "
                f"{file.name} has {_get_stored_shape(file, array)}.",
                "Save the same rows and classes in each file, or name the axes with --axes.",
            )
    alignment.validate_same_labels(files, arrays)
    if "mask" not in config.annotations or "mask" in config.get_embedded_names():
        alignment.validate_same_masks(files)
    return files, arrays


def build_member_array(file: StoredOutputs, axes: Axes) -> MemberArray:
    """Return the values of `file` as (members, *row axes, classes)."""
    origin = Origin([file.path], file.key, axes, file.columns or [file.key] * file.is_converted)
    return MemberArray(move_axes(file, axes), file.dtype, name=file.name, origin=origin)


def _get_stored_shape(file: StoredOutputs, array: MemberArray) -> tuple[int, ...]:
    is_sharded = len(array.origin.paths) > 1
    return tuple(array.values.shape[len(array.values) == 1 :] if is_sharded else file.values.shape)


def _validate_shape(file: StoredOutputs, array: MemberArray) -> None:
    class_count = array.values.shape[-1]
    sizes = {"rows": array.row_count, "classes": class_count, "members": len(array.values)}
    for axis, size in sizes.items():
        if size == 0:
            raise InputError(
                f"{file.name} has no {axis}: its shape is {tuple(file.values.shape)}.",
                "Check the step that saved it.",
            )
    if class_count > MAX_CLASS_COUNT:
        raise InputError(
            f"{file.name} has {class_count:,} classes, past the limit of {MAX_CLASS_COUNT:,}.",
            "If the classes are not on the last axis, name the axes with --axes.",
        )
