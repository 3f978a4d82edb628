"""Inference of whether stored values are logits, probabilities or evidence."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from uqcli.config.types import Kind
from uqcli.errors import InputError
from uqcli.functional.kinds import KINDS, SUM_TOLERANCE
from uqcli.io.dtypes import FLOAT_DTYPES, INTEGER_DTYPES, promote_to_float, to_numpy
from uqcli.sources import roles
from uqcli.sources.invalid_rows import format_row_location
from uqcli.sources.model_outputs import MemberArray
from uqcli.sources.stored_outputs import StoredOutputs

_MIN_PROBABILITY = -1e-6
_MAX_ROUNDING_ERROR = 0.25
_SCAN_VALUE_COUNT = 1 << 18
_MIN_ROW_COUNT, _MIN_INTEGER_COUNT = 10, 20


class InferredKind(NamedTuple):
    """A kind, and the affine map from stored values to probabilities."""

    kind: Kind
    scale: float = 1
    zero_point: int = 0
    note: str | None = None


class _ProbabilityScan(NamedTuple):
    """Descriptions of the first violations of the constraints on probabilities."""

    range_violation: str | None = None
    sum_violation: str | None = None
    has_negative_value: bool = False


def parse_kind(text: str) -> Kind:
    """Parse the value of `--kind`."""
    for kind in KINDS:
        if kind == text.strip().lower():
            return kind
    raise InputError(f"--kind {text} is unknown.", f"Use one of: {', '.join(KINDS)}.")


def infer_kinds(
    arrays: Sequence[MemberArray],
    files: Sequence[StoredOutputs],
    requested_kinds: Sequence[Kind | None],
    *,
    multilabel: bool,
) -> list[InferredKind]:
    """Return the kind of each array. Mixed kinds require `--kind`."""
    inputs = zip(arrays, files, requested_kinds, strict=True)
    results = [_infer_kind(*arguments, multilabel) for arguments in inputs]
    has_logits = any(isinstance(r, InferredKind) and r.kind == "logits" for r in results)
    kinds: list[InferredKind] = []
    for result in results:
        if isinstance(result, InputError) and not has_logits:
            raise result
        kinds.append(InferredKind("logits") if isinstance(result, InputError) else result)

    first_kind = kinds[0].kind
    for array, (kind, *_) in zip(arrays, kinds, strict=True):
        if kind != first_kind and not any(requested_kinds):
            raise InputError(
                f"{arrays[0].name} looks like {first_kind}, but {array.name} looks like {kind}.",
                f"If so, pass --kind once per file, as in --kind {first_kind} --kind {kind}.",
            )
    return kinds


def apply_kind(array: MemberArray, inferred: InferredKind, *, is_binary: bool) -> MemberArray:
    """Return `array` with its kind. A softmax cancels the scale, so it is rarely applied."""
    if inferred.zero_point or (is_binary and inferred.scale != 1):
        values = (array.load_values() - inferred.zero_point) / inferred.scale
        array = array.replace_values(values.reshape(array.values.shape))
    return array._replace(kind=inferred.kind)


def infer_independent_scale(values: np.ndarray, dtype: str) -> float:
    """Return 100 for percentages, 255 for 8-bit values, or else 1, for values with no fixed sum."""
    values = values[np.isfinite(values)]
    # A few values above 1 are errors, rather than percentages.
    if values.max(initial=0) <= 50 or values.min() < 0 or (values > 1).mean() < 0.1:
        return 1
    return 100 if values.max() <= 100 else 255 if dtype == "uint8" else 1


def _infer_kind(
    array: MemberArray, file: StoredOutputs, requested_kind: Kind | None, multilabel: bool
) -> InferredKind | InputError:
    """Return the kind or, if it is ambiguous, the error to raise unless another array is logits."""
    explicit_kind = requested_kind or file.declared_kind
    expected_kind = explicit_kind or file.named_kind
    if expected_kind in ("evidence", "alpha"):
        _validate_multiple_columns(array, expected_kind)
        if multilabel:
            raise InputError(f"{array.name} holds {expected_kind}.", "Remove --multilabel.")
        return InferredKind(expected_kind)
    if explicit_kind == "logits":
        return InferredKind("logits")

    is_binary = multilabel or array.values.shape[-1] == 1
    scan = _scan_probabilities(array)
    is_named = expected_kind == "probs"
    # Negative values are logits, unless the name says otherwise.
    is_signed = scan.has_negative_value and array.dtype != "int8"
    if scan.range_violation and expected_kind != "logits" and (is_named or not is_signed):
        sample = next(_iterate_blocks(array))[1].reshape(-1, array.values.shape[-1])
        sample = sample[(sample < math.inf).all(axis=1)]
        if scaled := _infer_scale(array, sample, is_named=is_named, is_binary=is_binary):
            return scaled
        if is_named:
            return _infer_mislabeled_kind(array, sample, scan.range_violation, explicit_kind)
        is_discrete = array.dtype in INTEGER_DTYPES or file.columns or sample.shape[1] == 1
        if is_discrete and _are_counts(sample) and sample.size >= _MIN_INTEGER_COUNT:
            return InputError(
                f"{array.name} holds only non-negative integers, like class indices or counts.",
                "Save a score per class instead of class indices, and divide counts by their row's "
                "sum. Only if these are unscaled logits, pass --kind logits.",
            )
    if scan.range_violation:
        return InferredKind("logits")

    if array.values.shape[-1] == 1:
        is_confidence = roles.is_match(roles.get_base_name(file.key), roles.CONFIDENCE)
        if expected_kind and (explicit_kind or not is_confidence):
            return InferredKind(expected_kind)
        return InputError(
            f"{array.name} has one column, with all values in [0, 1].",
            "Pass --kind probs if they are a binary model's probabilities of class 1. If they are "
            "confidences of the predicted class, save that class too, and use uq evaluate.",
        )
    if multilabel or scan.sum_violation is None:
        note = f"The values of '{file.key.partition(',')[0]}' are probabilities, despite the name."
        return InferredKind("probs", note=note if expected_kind == "logits" else None)
    if expected_kind == "logits":
        return InferredKind("logits")
    fix = "Pass --multilabel for sigmoid outputs, or else include all classes (--columns, --axes)."
    hint = "" if expected_kind else " For logits, pass --kind logits."
    error = InputError(
        f"All values of {array.name} lie in [0, 1], but {scan.sum_violation}, not to 1.",
        _suggest_class_axis(file) or fix + hint,
    )
    if expected_kind == "probs":
        raise error
    return error


@np.errstate(all="ignore")
def _infer_scale(
    array: MemberArray, sample: np.ndarray, *, is_named: bool, is_binary: bool
) -> InferredKind | None:
    """Return the encoding of percentages, quantized probabilities or counts, or None.

    `sample` is (rows, classes). Unless `is_named`, the values must rule out logits with an offset.
    """
    zero_point = -128 if array.dtype == "int8" and sample.min(initial=0) < 0 else 0
    if not sample.size or (sample := sample - zero_point).min() < 0:
        return None
    scales: list[float] = []
    if is_binary:
        if is_named and not zero_point:
            scales = [infer_independent_scale(array.load_values(), array.dtype)]
    elif zero_point:
        # Two logits of opposite signs have the same sum as two quantized probabilities.
        scales = [255] if is_named or sample.shape[1] > 2 else []
    elif is_named or sample.min() < sample.mean() / 2:
        sums = sample.sum(axis=1, dtype=np.float64)
        is_sum_constant = np.ptp(sums) <= 2e-3 * sums[0]
        is_reliable = is_named or (len(sample) >= _MIN_ROW_COUNT and len(np.unique(sample)) > 2)
        if is_reliable or is_sum_constant:
            scales = [100, 255] if array.dtype == "uint8" else [100]
        if is_reliable and is_sum_constant:
            scales.append(float(np.median(sums)))
    for scale in (scale for scale in scales if scale > 1 + SUM_TOLERANCE):
        scan = _scan_probabilities(array, scale, zero_point)
        if scan.range_violation is None and (is_binary or scan.sum_violation is None):
            noun = {100: "percentages", 255: "quantized probabilities"}.get(int(scale), "counts")
            note = f"The values are read as {noun}, out of {scale:g}."
            return InferredKind("probs", scale, zero_point, note)
    return None


@np.errstate(all="ignore")
def _infer_mislabeled_kind(
    array: MemberArray, sample: np.ndarray, violation: str, explicit_kind: Kind | None
) -> InferredKind:
    """Return logits for log-probabilities that are named like probabilities, or else raise."""
    is_normalized = (abs(np.exp(sample).sum(axis=1) - 1) <= SUM_TOLERANCE).all()
    if is_normalized and sample.size and sample.shape[1] > 1 and not explicit_kind:
        return InferredKind("logits", note="The values are log-probabilities, despite the name.")
    is_signed = array.dtype in FLOAT_DTYPES and (sample < 0).mean() > 0.01
    raise InputError(
        f"{array.name} holds {violation}, which is not a probability.",
        "Pass --kind logits for logits or log-probabilities."
        if is_signed
        else "Correct the value, or rescale to [0, 1]: divide percentages by 100, and counts by "
        "their row's sum.",
    )


def _are_counts(values: np.ndarray) -> bool:
    return bool(((values >= 0) & (values == values.round())).all()) and len(np.unique(values)) > 2


def _suggest_class_axis(file: StoredOutputs) -> str | None:
    """Return the `--axes` option for an axis other than the last whose values sum to 1."""
    rank = file.values.ndim
    for axis in range(rank - 1):
        values = file.values[*(slice(None if index == axis else 3) for index in range(rank))]
        if (
            abs(promote_to_float(to_numpy(values), file.dtype).sum(axis) - 1) <= SUM_TOLERANCE
        ).all():
            axes = ["class" if index == axis else "row" for index in range(rank)]
            return (
                f"They sum to 1 along axis {axis}: pass --axes {','.join(axes)}, with 'member' in "
                "place of 'row' for an axis of members."
            )
    return None


@np.errstate(all="ignore")
def _scan_probabilities(
    array: MemberArray, scale: float = 1, zero_point: int = 0
) -> _ProbabilityScan:
    """Scan until a value is outside [0, 1], which for logits is in the first block.

    NaN, +inf and rows of zeros are skipped, because scoring reports them.
    """
    sum_violation, has_mass = None, False
    for offset, stored in _iterate_blocks(array):
        block = stored if scale == 1 else (stored - zero_point) / scale
        if not (block.min() >= _MIN_PROBABILITY and block.max() <= 1 + SUM_TOLERANCE):
            is_too_large = (block > 1 + SUM_TOLERANCE) & (block < math.inf)
            if (is_outside := (block < _MIN_PROBABILITY) | is_too_large).any():
                index = np.unravel_index(is_outside.argmax(), block.shape)
                location = format_row_location(array, *np.add(offset, index[:2]))
                violation = f"{block[index]:.4g} at {location}, class {index[2]}"
                return _ProbabilityScan(violation, has_negative_value=bool(block.min() < 0))
        if sum_violation is None:
            sums = block.sum(axis=-1)
            has_mass = has_mass or bool(sums.any())
            is_invalid = (abs(sums - 1) > SUM_TOLERANCE) & (sums > 0) & (sums < math.inf)
            if is_invalid.any() and (
                step := _find_step(stored, range(5) if scale > 1 else range(2, 5))
            ):
                max_error = min(block.shape[-1] * step / scale / 2, _MAX_ROUNDING_ERROR)
                # Quantization may truncate, or scale by 256.
                is_invalid &= abs(sums - 1) > max_error * (2 if scale == 255 else 1)
            if is_invalid.any():
                index = np.unravel_index(is_invalid.argmax(), sums.shape)
                location = format_row_location(array, *np.add(offset, index))
                sum_violation = f"{location} sums to {sums[index]:.4g}"
    return _ProbabilityScan(sum_violation=sum_violation if has_mass else "every row sums to 0")


def find_rounding_step(probabilities: np.ndarray) -> float | None:
    """Return the resolution of probabilities that were rounded to two, three or four decimals."""
    is_scaled = (probabilities > 1 + SUM_TOLERANCE).any()
    return None if is_scaled else _find_step(probabilities, range(2, 5))


def _find_step(values: np.ndarray, digit_counts: range) -> float | None:
    for digit_count in digit_counts:
        if not (abs(values - values.round(digit_count)) > 1e-7 * np.maximum(values, 1)).any():
            return float(10.0**-digit_count)
    return None


def infer_evidence_kind(
    array: MemberArray, file: StoredOutputs, requested_kind: Kind | None
) -> Kind:
    """Return evidence or alpha, for a command that reads no other kind."""
    kind = requested_kind or file.declared_kind or file.named_kind
    if kind is None and array.row_count >= _MIN_ROW_COUNT and not any(_scan_probabilities(array)):
        kind = "probs"
    if kind in ("logits", "probs"):
        raise InputError(
            f"{array.name} holds {kind}, which do not determine the amount of evidence.",
            "Save the model's evidence, after its activation. If these values are the evidence, "
            "pass --kind evidence.",
        )
    _validate_multiple_columns(array, kind or "evidence")
    return kind or "evidence"


def _validate_multiple_columns(array: MemberArray, kind: Kind) -> None:
    if array.values.shape[-1] == 1:
        raise InputError(f"{array.name} has one column.", f"Save {kind} with one column per class.")


def _iterate_blocks(array: MemberArray) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
    """Yield all values in small blocks, each with its member and row offsets."""
    member_count, class_count = len(array.values), array.values.shape[-1]
    row_step = max(1, _SCAN_VALUE_COUNT // (member_count * class_count))
    member_step = max(1, _SCAN_VALUE_COUNT // class_count)
    for row_index in range(0, array.row_count, row_step):
        rows = array.read_rows(row_index, min(row_index + row_step, array.row_count))
        for index in range(0, member_count, member_step):
            yield (index, row_index), rows.select_members(index, index + member_step).to_float()
