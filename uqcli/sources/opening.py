"""Files and arrays as an `ArraySource`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from uqcli.config.execution import ExecutionConfig
from uqcli.config.read import ReadConfig
from uqcli.config.types import InputLayout
from uqcli.errors import format_list
from uqcli.runtime.devices import CLUSTER, is_gpu_faster, select_device
from uqcli.sources.batch import OutputBatch
from uqcli.sources.files import InputItem
from uqcli.sources.kind import find_rounding_step
from uqcli.sources.metadata import InputMetadata, detect_label_format
from uqcli.sources.model_outputs import MemberArray, ModelOutputs
from uqcli.sources.saved import SavedOutputs, open_saved_outputs
from uqcli.sources.source import ArraySource
lazy from uqcli.sources.top_class import TopClassPredictions

_SAMPLE_VALUE_COUNT, _MIN_DISTINCT_VALUE_COUNT = 1 << 14, 50


def open_array_source(
    items: Sequence[InputItem],
    config: ReadConfig,
    execution: ExecutionConfig,
    layout: InputLayout,
    *,
    allow_top_class: bool = False,
) -> ArraySource:
    """Open saved outputs, and select the device that scores them."""
    opened = open_saved_outputs(items, config, layout, allow_top_class=allow_top_class)
    saved = opened if isinstance(opened, SavedOutputs) else _convert_top_class(opened)
    batch = OutputBatch(saved.models, saved.labels if type(saved.labels) is np.ndarray else None)
    if execution.scheduler is None and execution.device == "auto" and batch.has_tensors:
        execution = replace(execution, device=str(batch.models[0].arrays[0].values.device))
    elif execution.scheduler is None:
        prefer_gpu = is_gpu_faster(batch.row_count * batch.values_per_row, execution.thread_count)
        execution = replace(
            execution, device=select_device(execution.device, prefer_gpu=prefer_gpu)
        )
    notes = [*saved.notes, *(_describe_rounding(saved.models[0]) if saved is opened else ())]
    if columns := saved.models[0].arrays[0].origin.columns:
        label_text = f"; labels from {saved.labels_name}" if saved.labels_name else ""
        notes.insert(0, f"Columns: {format_list(columns, 6)}{label_text}")
    metadata = InputMetadata(
        files=[item if isinstance(item, str) else item.path for item in items],
        device=CLUSTER if execution.scheduler else execution.device,
        row_count=batch.row_count,
        row_index=saved.row_index,
        label_format=detect_label_format(saved.labels),
        is_pair=layout == "sides",
        is_top_class=saved is not opened,
        shift=config.shift,
        notes=notes,
    )
    return ArraySource(batch, metadata, execution)


def _convert_top_class(predictions: TopClassPredictions) -> SavedOutputs:
    """Return a binary model of whether each prediction is correct."""
    confidences, correct, row_index, columns, notes = predictions
    array = MemberArray(confidences[None, :, None], "float64", "probs")
    array = array._replace(origin=array.origin._replace(columns=columns))
    labels = None if correct is None else correct.astype(np.int64)
    row_index = row_index._replace(class_names=())
    return SavedOutputs([ModelOutputs([array], is_binary=True)], labels, None, row_index, notes)


def _describe_rounding(model: ModelOutputs) -> list[str]:
    array = model.arrays[0]
    if array.kind != "probs" or model.floor is not None:
        return []
    row_count = min(array.row_count, max(1, _SAMPLE_VALUE_COUNT // model.column_count))
    sample = array.read_rows(0, row_count).select_members(0, 1).to_float()
    step = find_rounding_step(sample) if (sample == 0).any() else None
    if step is None or len(np.unique(sample)) < _MIN_DISTINCT_VALUE_COUNT:
        return []
    return [
        f"The probabilities are rounded to {step:g}, and each 0 masks its class. Save more digits, "
        f"or pass --floor {step / 2:g}."
    ]
