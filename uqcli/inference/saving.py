"""Saving the outputs of models as they are computed."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from uqcli.errors import InputError
from uqcli.inference.source import ModelSource, OutputChunk, SavedLayout
from uqcli.io.dtypes import to_numpy
from uqcli.io.metadata import AXES_KEY, FORMAT_KEY, FORMAT_VERSION, KIND_KEY
from uqcli.io.output_writer import OutputFileSpec, write_outputs
from uqcli.runtime.progress import track_progress
from uqcli.sources.labels import IGNORE_INDEX


class SavedFile(NamedTuple):
    """What `save_outputs` wrote."""

    input: dict[str, Any]
    member_accuracies: list[float]
    """Empty without labels."""
    notes: list[str]


def save_outputs(source: ModelSource, path: str, serialized_input: Mapping[str, Any]) -> SavedFile:
    """Write the outputs with their labels and mask. Only a loader's are first held in memory."""
    model, notes = source.sample.models[0], list(source.metadata.notes)
    if len(model.kinds) > 1:
        kinds = ",".join(model.kinds)
        raise InputError(f"The models' outputs are of several kinds: {kinds}.", "Save each apart.")
    chunks: Iterable[OutputChunk] = source.iterate_chunks()
    if (layout := source.get_saved_layout()) is None:
        layout = _merge_annotations(chunks := list(chunks))
    shape, annotations, is_selected = layout
    if is_selected is not None:
        # Ids keep the rows' original indices.
        annotations["ids"], shape = np.arange(shape[0]), (int(is_selected.sum()), *shape[1:])
    selection = slice(None) if is_selected is None else is_selected
    stored = {name: values[selection] for name, values in annotations.items() if values is not None}
    if source.metadata.inference and source.metadata.inference.unknown_labels:
        notes.append("No labels are saved, because they are not of the models' classes.")
    if source.metadata.text and len(shape) > 1 and not path.lower().endswith(".safetensors"):
        axes = _format_axes(model.member_count, len(shape))
        notes.append(f"Only safetensors records the axes, so read this file with --axes {axes}.")
    if "attention_mask" in stored and path.lower().endswith(".npy"):
        notes.append("A .npy file cannot hold the mask of the padding.")
    (kind,) = model.kinds
    labels = stored.get("labels")
    correct_counts = np.zeros(model.member_count)

    def iterate_values() -> Iterator[np.ndarray]:
        input_count = saved_count = 0
        for chunk in chunks:
            values = np.concatenate([to_numpy(array.values) for array in chunk.models[0].arrays])
            start, input_count = input_count, input_count + values.shape[1]
            values = values if is_selected is None else values[:, is_selected[start:input_count]]
            if kind in ("evidence", "alpha") and (values < 0).any():
                raise InputError(f"The outputs are not {kind}: some are negative.", "Omit --kind.")
            start, saved_count = saved_count, saved_count + values.shape[1]
            if labels is not None and labels.shape == shape:
                is_correct = _predict_classes(values, kind) == labels[start:saved_count]
                correct_counts[:] += is_correct.sum(axis=tuple(range(1, is_correct.ndim)))
            report_progress(saved_count)
            yield values

    entries = {key: value for key, value in serialized_input.items() if key != "rows_left_out"}
    entries |= {"rows": math.prod(shape)} | ({"row_shape": shape} if len(shape) > 1 else {})
    file_shape = (model.member_count, *shape, model.column_count)
    spec = OutputFileSpec(kind, file_shape, stored, _build_metadata(entries, kind, len(shape)))
    with track_progress("Running", shape[0]) as report_progress:
        write_outputs(path, spec, iterate_values())
    if labels is None or labels.shape != shape:
        return SavedFile(entries, [], notes)
    return SavedFile(entries, (correct_counts / (labels != IGNORE_INDEX).sum()).tolist(), notes)


def _merge_annotations(chunks: list[OutputChunk]) -> SavedLayout:
    shapes = [chunk.models[0].row_shape for chunk in chunks]
    if len({shape[1:] for shape in shapes}) > 1:
        raise InputError("The batches differ in length, so they form no tensor.", "Pad them alike.")
    _, labels, masks = zip(*chunks, strict=True)
    columns = {"labels": labels, "attention_mask": masks}
    annotations: dict[str, Any] = {
        n: np.concatenate(a) for n, a in columns.items() if a[0] is not None
    }
    if "labels" in annotations and annotations["labels"].dtype.kind == "f":
        raise InputError("Label distributions cannot be saved.", "Pass --labels none.")
    return SavedLayout((sum(shape[0] for shape in shapes), *shapes[0][1:]), annotations)


def _build_metadata(entries: Mapping[str, Any], kind: str, row_axis_count: int) -> dict[str, str]:
    # The file may be shared, so it names no directories.
    names = {
        "files": [Path(p).name for p in entries["files"]],
        "dataset": Path(entries["dataset"]).resolve().name,
    }
    return {
        FORMAT_KEY: str(FORMAT_VERSION),
        f"{KIND_KEY}.{kind}": kind,
        f"{AXES_KEY}.{kind}": _format_axes(entries["members"], row_axis_count),
        "uq.origin": json.dumps({**entries, **names}),
    }


def _format_axes(member_count: int, row_axis_count: int) -> str:
    return ",".join([*["member"] * (member_count > 1), *["row"] * row_axis_count, "class"])


def _predict_classes(outputs: np.ndarray, kind: str) -> np.ndarray:
    if outputs.shape[-1] == 1:
        return outputs[..., 0] > (0.5 if kind == "probs" else 0)
    return np.asarray(outputs.argmax(axis=-1))
