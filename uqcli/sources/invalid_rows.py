"""Errors for rows that cannot be scored, with the location of the invalid value."""

import math
from collections.abc import Sequence

import numpy as np

from uqcli.errors import InputError
from uqcli.sources.arrays import ShardedArray
from uqcli.sources.model_outputs import MemberArray, ModelOutputs


def unravel_row_index(row_index: int, row_shape: tuple[int, ...]) -> list[int]:
    """Return the index of a row along each row axis."""
    return [int(index) for index in np.unravel_index(row_index, row_shape)]


def format_row_location(array: MemberArray, member_index: int, row_index: int) -> str:
    """Return 'member 2, row 17' with the stored row index, or 'row 17' for a single member."""
    row_index = array.get_stored_index(row_index)
    text = f"member {member_index}, " * (len(array.values) > 1) + f"row {row_index}"
    if isinstance(array.values, ShardedArray):
        shard_index = array.values.find_shard(row_index)
        local_index = row_index - array.values.row_offsets[shard_index]
        return f"{text} (row {local_index} of {array.origin.paths[shard_index]})"
    shape = array.row_shape
    return f"{text} {unravel_row_index(row_index, shape)}" if len(shape) > 1 else text


def build_invalid_row_error(models: Sequence[ModelOutputs], row_index: int) -> InputError:
    """Return the error for a row whose score is NaN. This replaces a validation pass."""
    for model in models:
        for array in model.arrays:
            row = array.read_rows(row_index, row_index + 1)
            for member_index in range(len(array.values)):
                values = row.select_members(member_index, member_index + 1).to_float()[0, 0]
                location = format_row_location(array, member_index, row_index)
                if error := _diagnose_row(values, model, array, location):
                    return error
    row_index = models[0].arrays[0].get_stored_index(row_index)
    return InputError(
        f"The members' masks leave no class in row {row_index}, so all mean logits are -inf.",
        "Pass --combine probs, or raise zero probabilities with --floor 1e-12.",
    )


def _diagnose_row(
    values: np.ndarray, model: ModelOutputs, array: MemberArray, location: str
) -> InputError | None:
    if (is_invalid := ~(values < math.inf)).any():
        index = int(is_invalid.argmax())
        value = "NaN" if np.isnan(values[index]) else "+inf"
        if columns := array.origin.columns:
            return InputError(
                f"{array.name} has {value.replace('NaN', 'an empty cell or NaN')} in {location}, "
                f"column '{columns[index if len(columns) == len(values) else 0]}'.",
                "Correct the cell or drop the row, which may be truncated. Rows count from 0.",
            )
        hint = " Only -inf masks a class." if array.kind == "logits" else ""
        return InputError(
            f"{array.name} holds {value} at {location}, class {index}.",
            "Float16 overflows at 65,504: compute and save the outputs in float32 or bfloat16."
            if value == "+inf" and array.dtype == "float16"
            else f"Debug the model's output, or exclude the row with --mask.{hint}",
        )
    if array.kind in ("evidence", "alpha"):
        return _diagnose_lower_bound(values, array, location)
    is_masked = values <= 0 if array.kind == "probs" else values == -math.inf
    if not model.is_binary and is_masked.all():
        hint = " If these are logits, pass --kind logits." if array.kind == "probs" else ""
        return InputError(
            f"{array.name} has every class masked at {location}.",
            f"Keep at least one class with a probability above 0, or drop the row.{hint}",
        )
    return None


def _diagnose_lower_bound(
    values: np.ndarray, array: MemberArray, location: str
) -> InputError | None:
    if array.kind == "evidence":
        is_invalid, rule = values < 0, "evidence is never negative"
        fix = "If these are raw outputs, apply the model's activation, such as softplus or exp."
    elif (is_invalid := values <= 0).any():
        rule, fix = "alpha is always positive", "Pass --kind evidence or --kind logits."
    else:
        is_invalid, rule = values < 1, "alpha is evidence + 1, and evidence is never negative"
        fix = "Pass --kind evidence for evidence. With a prior other than 1, divide alpha by it."
    if not is_invalid.any():
        return None
    index = is_invalid.argmax()
    return InputError(
        f"{array.name} holds {values[index]:.7g} at {location}, class {index}, but {rule}.", fix
    )
