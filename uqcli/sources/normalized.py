"""Telling log-probabilities from logits. Only the energy score depends on the difference."""

import numpy as np

from uqcli.sources.model_outputs import ModelOutputs

# Log-probabilities in bfloat16, or rounded to two decimals, miss a sum of 1 by up to 1%.
_SUM_TOLERANCE = 0.02
_SAMPLE_VALUE_COUNT, _MIN_SAMPLE_ROW_COUNT = 1 << 10, 8


def are_log_probabilities(logits: np.ndarray) -> bool:
    """Return whether some member of a (members, ..., classes) array is normalized on every row."""
    if not (logits[:, 0].max(axis=-1) <= _SUM_TOLERANCE).any():
        return False
    with np.errstate(all="ignore"):
        is_normalized = abs(np.exp(logits).sum(axis=-1) - 1) <= _SUM_TOLERANCE
    return bool(is_normalized.reshape(len(logits), -1).all(axis=1).any())


def has_log_probabilities(model: ModelOutputs) -> bool:
    """Return whether a member is normalized on its first rows, or `floor` makes it so."""
    if model.floor is not None or model.is_binary:
        return model.floor is not None
    row_count = max(_MIN_SAMPLE_ROW_COUNT, _SAMPLE_VALUE_COUNT // model.column_count)
    samples = (a.read_rows(0, min(row_count, model.row_count)) for a in model.arrays)
    return any(are_log_probabilities(sample.select_members(0, 1).to_float()) for sample in samples)
