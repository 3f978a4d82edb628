"""The `input` and `top` entries of a report. Their keys are part of the JSON schema."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from uqcli.config.types import NO_PREDICTION, PREDICTION_COLUMNS, Columns
from uqcli.sources.labels import are_class_indices
from uqcli.sources.model_outputs import ModelOutputs
from uqcli.sources.rows import RowIndex
from uqcli.sources.source import OutputSource


def serialize_input(source: OutputSource) -> dict[str, Any]:
    """Describe how `source` was read. Keys that do not apply are omitted."""
    metadata, first = source.metadata, source.sample.models[0]
    models = source.sample.models if metadata.is_pair else [first]
    shape, class_names = metadata.row_index.shape, metadata.row_index.class_names
    origin, inference = first.arrays[0].origin, metadata.inference
    optional = {
        "sides": [_describe_models([model]) for model in models] if metadata.is_pair else None,
        "row_shape": shape if len(shape) > 1 else None,
        "floor": first.floor,
        "rows_left_out": metadata.row_count and math.prod(shape) - metadata.row_count,
        "multilabel": first.is_multilabel,
        "binary": first.is_binary and not first.is_multilabel and not metadata.is_top_class,
        "top_class_only": metadata.is_top_class,
        "columns": list(origin.columns),
        "shards": len(origin.paths) if len(origin.paths) > 1 else None,
        "class_names": None
        if are_class_indices(class_names) and not inference
        else list(class_names),
        "shift": metadata.shift,
    }
    entries = {
        "files": list(metadata.files),
        **_describe_models(models),
        "rows": metadata.row_count,
        "classes": None if metadata.is_top_class else first.class_count,
        **{key: value for key, value in optional.items() if value},
    }
    if inference is not None:
        counts = {"mc_dropout": inference.dropout_pass_count, "tta": inference.view_count}
        counts = {key: count for key, count in counts.items() if count}
        entries |= {"dataset": inference.dataset_name, "split": inference.split, **counts}
        entries |= {"seed": inference.seed} if counts else {}
        entries["sampling"] = " and ".join(counts) or "checkpoints"
        if inference.weights_checksum is not None:
            entries["weights_checksum"] = inference.weights_checksum
        if inference.compute_dtypes:
            entries["compute_dtypes"] = list(inference.compute_dtypes)
    if (text := metadata.text) is not None:
        entries["truncated_texts"] = text.truncated_count
        if text.context is not None:
            entries |= {"context": text.context, "skip_tokens": text.skip_count}
    return entries | {"device": metadata.device}


def serialize_rows(
    rows: Columns, names: Sequence[str], score_name: str, row_index: RowIndex
) -> list[dict[str, Any]]:
    """Return a record per row of the columns `names`, led by its position and by `score_name`."""
    if not rows:
        return []
    columns, records = row_index.annotate_columns({n: rows[n] for n in names}, rows["row"]), []
    for index, row in enumerate(columns["row"].tolist()):
        record = {"row": row}
        if len(row_index.shape) > 1:
            record["index"] = list(map(int, np.unravel_index(row, row_index.shape)))
        for name in (score_name, *columns):
            (value,) = columns[name][index : index + 1].tolist()
            value = np.flatnonzero(value).tolist() if name == "prediction_set" else value
            record[name] = None if name in PREDICTION_COLUMNS and value == NO_PREDICTION else value
        records.append(record)
    return records


def _describe_models(models: Sequence[ModelOutputs]) -> dict[str, Any]:
    arrays = [array for model in models for array in model.arrays]
    return {
        "kind": ",".join(dict.fromkeys(array.kind for array in arrays)),
        "dtype": ",".join(dict.fromkeys(array.dtype for array in arrays)),
        "members": max(model.member_count for model in models),
    }
