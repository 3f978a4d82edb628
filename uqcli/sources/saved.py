"""Opening of saved outputs with their labels, ids and mask."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple, overload

import numpy as np

from uqcli.config.read import ReadConfig
from uqcli.config.types import DISABLED, InputLayout, Role
from uqcli.errors import InputError, format_count, format_list
from uqcli.sources.alignment import get_row_ids
from uqcli.sources.axes import validate_member_axis
from uqcli.sources.binary import (
    find_decision_threshold,
    get_output_class_index,
    infer_binary_class_names,
    orient_binary_outputs,
)
from uqcli.sources.files import InputItem, build_member_array, build_member_arrays, load_items
from uqcli.sources.ids import is_range_index
from uqcli.sources.kind import InferredKind, apply_kind, infer_evidence_kind, infer_kinds
from uqcli.sources.labels import IGNORE_INDEX, reshape_labels, resolve_class_names
from uqcli.sources.model_outputs import MemberArray, ModelOutputs
from uqcli.sources.read_options import broadcast_option
from uqcli.sources.rows import RowIndex, select_scored_rows, validate_ids, validate_mask
from uqcli.sources.stored_outputs import RowAnnotation, StoredOutputs
from uqcli.sources.targets import (
    SEGMENTATION_IGNORE_INDEX,
    encode_targets,
    has_segmentation_ignore_index,
)
lazy from uqcli.sources.annotations import build_missing_annotation_error, read_annotation
lazy from uqcli.sources.top_class import TopClassPredictions, build_top_class_predictions

_MAX_PREDICTION_VALUE_COUNT = 1 << 22


class SavedOutputs(NamedTuple):
    """Opened outputs, restricted to the rows to score."""

    models: list[ModelOutputs]
    labels: np.ndarray | InputError | None
    """The encoded labels. An error for invalid stored labels is raised only if they are used."""
    labels_name: str | None
    row_index: RowIndex
    notes: Sequence[str] = ()
    """Interpretations of the input that the report should state."""


@overload
def open_saved_outputs(
    items: Sequence[InputItem],
    config: ReadConfig,
    layout: InputLayout = ...,
    *,
    allow_top_class: Literal[False] = ...,
) -> SavedOutputs: ...
@overload
def open_saved_outputs(
    items: Sequence[InputItem],
    config: ReadConfig,
    layout: InputLayout = ...,
    *,
    allow_top_class: bool,
) -> SavedOutputs | TopClassPredictions: ...
def open_saved_outputs(
    items: Sequence[InputItem],
    config: ReadConfig,
    layout: InputLayout = "model",
    *,
    allow_top_class: bool = False,
) -> SavedOutputs | TopClassPredictions:
    """Open `items` as the models that `layout` describes.

    An input with only the top class of each row is an error, unless `allow_top_class` is true.
    """
    allow_top_class &= len(items) == 1
    preferred_names = ("evidence", "alpha") if layout == "evidence" else ()
    shard_lists = load_items(items, config, preferred_names, allow_top_class=allow_top_class)
    names = [item if isinstance(item, str) else item.path for item in items]
    first_shards = [shards[0] for shards in shard_lists]
    for file in first_shards:
        if file.top_class is not None and not allow_top_class:
            raise InputError(
                f"{file.path} holds only the top classes of each row, with their confidence in "
                f"'{file.key}'. Only uq evaluate reads such a table, as its only input.",
                "Evaluate it on its own, or save the scores of all classes.",
            )
    has_members = _infer_member_axes(first_shards, layout)
    files, arrays = build_member_arrays(names, shard_lists, config, has_members)
    notes = [*file.notes for file in files]
    labels, row_index = _select_rows(files, arrays, config, notes)
    if row_index.indices is not None:
        arrays = [array.select_rows(row_index.indices) for array in arrays]
    if files[0].top_class is not None:
        return build_top_class_predictions(shard_lists[0], arrays[0], labels, row_index, config)

    models = build_model_outputs(files, arrays, config, layout, notes)
    if layout != "sides" and len(arrays[0].values) > 1 and not config.axes:
        first_array = build_member_array(first_shards[0], arrays[0].origin.axes)
        first_array = first_array._replace(kind=models[0].arrays[0].kind)
        notes += validate_member_axis(models[0]._replace(arrays=[first_array]), first_shards[0])
    if arrays[0].values.shape[-1] == 1:
        indices = [get_output_class_index(f.output_class, row_index.class_names) for f in files]
        models = orient_binary_outputs(models, indices)
        notes += [
            f"'{file.key}' is read as the output of class {(row_index.class_names or '01')[index]}."
            for file, index in zip(files, indices, strict=True)
            if file.output_class not in (None, "1")
        ]
    targets: np.ndarray | InputError | None
    try:
        targets = labels and encode_targets(labels, models[0], files, row_index, config)
    except InputError as error:
        if "labels" in config.annotations and config.require_annotations:
            raise
        targets = error
    return SavedOutputs(models, targets, labels and labels.name, row_index, [*dict.fromkeys(notes)])


def build_model_outputs(
    files: Sequence[StoredOutputs],
    arrays: Sequence[MemberArray],
    config: ReadConfig,
    layout: InputLayout,
    notes: list[str] | None = None,
) -> list[ModelOutputs]:
    """Infer the kind of each array, and group the arrays into the models of `layout`.

    Notes about the inferred kinds are appended to `notes`.
    """
    requested_kinds = broadcast_option(config.kinds, len(files), "--kind")
    if layout == "evidence":
        inputs = zip(arrays, files, requested_kinds, strict=True)
        kinds = [InferredKind(infer_evidence_kind(*arguments)) for arguments in inputs]
    else:
        kinds = infer_kinds(arrays, files, requested_kinds, multilabel=config.multilabel)
    if notes is not None:
        notes += [kind.note for kind in kinds if kind.note]
    is_binary = config.multilabel or arrays[0].values.shape[-1] == 1
    arrays = list(map(partial(apply_kind, is_binary=is_binary), arrays, kinds, strict=True))
    return group_models(arrays, layout, config.floor, is_binary)


def group_models(
    arrays: Sequence[MemberArray], layout: InputLayout, floor: float | None, is_binary: bool
) -> list[ModelOutputs]:
    """Group one array per item into the models of `layout`."""
    split_index = {"sides": 1, "model and candidate": len(arrays) - 1}.get(layout, len(arrays))
    groups = filter(None, (arrays[:split_index], arrays[split_index:]))
    return [ModelOutputs(group, floor, is_binary) for group in groups]


def load_external_annotation(
    role: Role,
    config: ReadConfig,
    row_count: int,
    ids: RowAnnotation | None,
    class_names: Sequence[str],
    array: MemberArray | None = None,
) -> RowAnnotation | None:
    """Return an annotation that was passed as an array, a table or a separate file."""
    source = config.annotations.get(role, DISABLED)
    if isinstance(source, np.ndarray):
        return RowAnnotation(role, source)
    if isinstance(source, str):
        is_path = os.path.exists(source) or source == "-" or "*" in source or "?" in source
        if source == DISABLED or not is_path:
            return None
    predict = partial(_predict_first_rows, array) if array and role == "labels" else None
    values = read_annotation(source, role, row_count, ids, class_names, predict)
    return RowAnnotation(source if isinstance(source, str) else source.path, values)


def validate_class_names(config: ReadConfig, class_count: int, input_name: str) -> Sequence[str]:
    """Return the names of `--classes`, which must be empty or one distinct name per class."""
    names = config.class_names
    if names and not len(names) == len(set(names)) == class_count:
        raise InputError(
            f"--classes has {format_count(len(set(names)), 'distinct name')}, but {input_name} has "
            f"{class_count:,} classes.",
            "Pass one name per class, in the order of the outputs.",
        )
    return names


def _select_rows(
    files: Sequence[StoredOutputs],
    arrays: Sequence[MemberArray],
    config: ReadConfig,
    notes: list[str],
) -> tuple[RowAnnotation | None, RowIndex]:
    """Return the labels of all stored rows and the index of the scored rows, and extend `notes`."""
    members, is_top_class = list(zip(files, arrays, strict=True)), files[0].top_class is not None
    row_shape, input_name = arrays[0].row_shape, files[0].path
    class_count = max(2, arrays[0].values.shape[-1])
    named_file = next((file for file in files if file.class_names), files[0])
    class_names = (
        config.class_names
        if is_top_class
        else _select_class_names(named_file, config, class_count, notes)
    )

    ids = _find_annotation("ids", members, config)
    labels = _find_annotation("labels", members, config, ids, class_names)
    values = None
    if labels is not None and labels.error is None:
        try:
            values = reshape_labels(labels.values, row_shape, input_name)
        except InputError as error:
            labels = labels._replace(error=error)
    if labels is not None and values is not None:
        if not is_top_class and has_segmentation_ignore_index(values, class_count, class_names):
            values = np.where(values == SEGMENTATION_IGNORE_INDEX, np.int64(IGNORE_INDEX), values)
            notes.append(f"Rows with label {SEGMENTATION_IGNORE_INDEX} are excluded.")
        labels = labels._replace(values=values)
        notes += () if "labels" in config.annotations else files[0].label_notes
    if not config.class_names:
        class_names = resolve_class_names(values, class_names, named_file.columns)
    class_names = class_names or infer_binary_class_names([f.output_class for f in files], values)

    stored_mask = _find_annotation("mask", members, config, ids)
    mask = stored_mask and validate_mask(stored_mask.values, row_shape, input_name)
    row_indices = select_scored_rows(row_shape, values, mask, config.shift)
    id_values = (
        None
        if ids is None or is_range_index(ids)
        else validate_ids(ids.values, row_shape, input_name)
    )
    return labels, RowIndex(class_names, id_values, row_indices, row_shape)


def _select_class_names(
    file: StoredOutputs, config: ReadConfig, class_count: int, notes: list[str]
) -> Sequence[str]:
    """Return the names of `--classes` or else those of `file`, which must not conflict."""
    names, stored_names = validate_class_names(config, class_count, file.path), file.class_names
    if list(names) != list(stored_names) and sorted(names) == sorted(stored_names):
        raise InputError(
            f"--classes has the classes of {file.path} in another order than the stored one, "
            f"{format_list(stored_names)}.",
            "Remove --classes. To reorder the columns of a table, use --columns.",
        )
    if names or len(stored_names) in (0, class_count):
        return names or stored_names
    cause = (
        f"{file.path} names {len(stored_names):,} classes, but its class axis has {class_count:,}"
    )
    if len(stored_names) in file.values.shape and not config.axes:
        raise InputError(
            f"{cause}, in shape {tuple(file.values.shape)}.", "Name the axes with --axes."
        )
    notes.append(f"{cause}. The names are not used.")
    return ()


def _predict_first_rows(array: MemberArray) -> np.ndarray:
    """Return the first member's predicted classes, which do not depend on the kind."""
    row_count = min(array.row_count, 1 + _MAX_PREDICTION_VALUE_COUNT // array.values.shape[-1])
    values = array.read_rows(0, row_count).select_members(0, 1).to_float()[0]
    if values.shape[1] == 1:
        return np.asarray(values[:, 0] > find_decision_threshold(values, None))
    return np.asarray(values.argmax(axis=1))


def _find_annotation(
    role: Role,
    members: Sequence[tuple[StoredOutputs, MemberArray]],
    config: ReadConfig,
    ids: RowAnnotation | None = None,
    class_names: Sequence[str] = (),
) -> RowAnnotation | None:
    """Return the annotation that `config` specifies or, by default, the first stored one."""
    name, (file, array) = config.get_embedded_names().get(role), members[0]
    if role == "ids" and role not in config.annotations:
        return next(filter(None, (get_row_ids(*member) for member in members)), None)
    for member_file, member_array in members:
        if (stored := member_file.annotations.get(role)) and (
            role not in config.annotations
            or stored.name.casefold() == (name or "").strip().casefold()
        ):
            return _remove_member_axis(stored, member_array) if role == "labels" else stored
    annotation = load_external_annotation(role, config, array.row_count, ids, class_names, array)
    if annotation is None and name not in (None, DISABLED) and config.require_annotations:
        raise build_missing_annotation_error(role, name, file.path, file.contents)
    if annotation is not None and role == "ids":
        return annotation._replace(name="id")
    return annotation and (
        _remove_member_axis(annotation, array) if role == "labels" else annotation
    )


def _remove_member_axis(labels: RowAnnotation, array: MemberArray) -> RowAnnotation:
    """Return the first member's labels, if the same labels are stored for every member."""
    values = labels.values
    is_per_member = values.shape == array.values.shape[:-1] and values.ndim > 1
    return (
        labels._replace(values=values[0])
        if is_per_member and (values == values[0]).all()
        else labels
    )


def _infer_member_axes(files: Sequence[StoredOutputs], layout: InputLayout) -> list[bool]:
    """Return, per item, whether its first axis is members by default."""
    ranks = [max(2, file.values.ndim) for file in files]
    if layout == "sides":
        return [rank == min(ranks) + 1 for rank in ranks]
    if layout == "model and candidate":
        is_single_file = len(files) == 2
        return [*[is_single_file] * (len(files) - 1), ranks[-1] == ranks[0] + (not is_single_file)]
    return [len(files) == 1] * len(files)
