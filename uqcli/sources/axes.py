"""The member, row and class axes of a stored tensor."""

import math
from typing import NamedTuple

import numpy as np

from uqcli.config.types import Axes
from uqcli.errors import InputError, format_count
from uqcli.functional.arrays import Array, get_namespace
from uqcli.functional.softmax import log_softmax
from uqcli.io.dtypes import FLOAT_DTYPES, promote_to_float, to_numpy
from uqcli.sources.model_outputs import ModelOutputs
from uqcli.sources.stored_outputs import StoredOutputs

_SINGULAR_NAMES = {"members": "member", "rows": "row", "classes": "class"}
_MAX_VARIANCE_SAMPLE_SHAPE, _MAX_CORRELATION_SAMPLE_SHAPE = (128, 8, 512), (32, 256, 12)
_MIN_MEMBER_CORRELATION, _STANDARD_ERROR_COUNT = 0.3, 2.5
_MIN_SEQUENCE_COUNT, _MIN_SEQUENCE_LENGTH = 16, 8
# A loader of single rows yields more batches than an ensemble of untrained models has members.
_MIN_BATCH_COUNT = 32
_MIN_COMPARISON_COUNT = 6


class _Correlation(NamedTuple):
    """Tests of the correlation between the members' predictions across rows."""

    is_weak: bool = False
    """Whether it is significantly below that of a typical ensemble."""
    is_absent: bool = False
    """Whether it is weak, and the members show no other dependence either."""


def parse_axes(text: str) -> Axes:
    """Parse the value of `--axes`."""
    names = (name.strip().lower() for name in text.split(","))
    axes = tuple(_SINGULAR_NAMES.get(name, name) for name in names)
    if set(axes) - {"member", "row", "class"} or max(map(axes.count, ("class", "member"))) > 1:
        raise InputError(
            f"--axes {text} does not describe a tensor.",
            "Pass one name per axis: 'class' and 'member' at most once, and 'row' for the rest, "
            "as in --axes row,member,class.",
        )
    return axes


def infer_axes(outputs: StoredOutputs, *, has_members: bool) -> Axes:
    """Return the default axes: members first if `has_members`, then rows, then classes."""
    rank = outputs.values.ndim
    if rank == 1 and outputs.dtype in FLOAT_DTYPES:
        return ("row",)
    if rank < 2:
        raise InputError(
            f"{outputs.name} holds {outputs.dtype} of shape {tuple(outputs.values.shape)}, "
            "without both rows and classes.",
            "Class indices have no uncertainty: save a score per class, and pass true labels with "
            "--labels. For the scores of a single row, pass --axes class.",
        )
    if outputs.columns and rank > 2:
        raise InputError(
            f"The lists in {outputs.name} are nested, with shape {tuple(outputs.values.shape)}.",
            "Pass --axes row,member,class for members, or --axes row,row,class for tokens.",
        )
    return ("member" if has_members and rank > 2 else "row", *["row"] * (rank - 2), "class")


def move_axes(outputs: StoredOutputs, axes: Axes) -> Array:
    """Return a (members, *row axes, classes) view of the stored values."""
    values = outputs.values
    if len(axes) != values.ndim:
        raise InputError(
            f"--axes has {format_count(len(axes), 'word')}, but {outputs.name} has shape "
            f"{tuple(values.shape)}.",
            "Pass one name per axis.",
        )
    if "class" not in axes:
        values, axes = values[..., None], (*axes, "class")
    if "member" not in axes:
        values, axes = values[None], ("member", *axes)
    xp = get_namespace(values)
    return xp.moveaxis(values, (axes.index("member"), axes.index("class")), (0, -1))


@np.errstate(all="ignore")
def validate_member_axis(model: ModelOutputs, outputs: StoredOutputs) -> list[str]:
    """Reject a tensor whose first axis was assumed to be members but is not, and return notes."""
    if outputs.declared_axes:
        return []
    shape, labels = tuple(outputs.values.shape), outputs.get_annotation("labels")
    suffix = "row," * (len(shape) - 3) + "class"
    correlation = _measure_correlation(model)
    if (
        len(shape) == 3
        and (correlation.is_weak or shape[0] > shape[1])
        and _are_members_last(outputs)
    ):
        reason, axes = "its values vary far less along the last axis", "row,class,member"
    elif shape[0] > shape[1] > 1 and _are_members_second(model):
        reason, axes = "its predictions vary far less along the second axis", f"row,member,{suffix}"
    elif shape[0] > shape[1] > 1 and labels is not None and labels.shape == shape[:1]:
        reason, axes = "its labels run along the first axis", f"row,member,{suffix}"
    elif outputs.is_stacked_list and (correlation.is_absent or _are_single_rows(model)):
        raise InputError(
            f"The {shape[0]:,} arrays in {outputs.name} read as ensemble members, but their "
            "predictions are unrelated, like those for different rows.",
            f"Concatenate batches into one array. For members, pass --axes member,row,{suffix}.",
        )
    elif (
        correlation.is_absent
        and shape[0] >= _MIN_SEQUENCE_COUNT
        and shape[1] >= _MIN_SEQUENCE_LENGTH
    ):
        reason, axes = "they are unrelated, like one model's sequences", f"row,row,{suffix}"
    else:
        note = (
            f"The first axis is read as {shape[0]:,} members, but they are barely correlated. For "
            f"one model's sequences or batches, pass --axes row,row,{suffix}."
        )
        return [note] if correlation.is_weak else []
    raise InputError(
        f"{outputs.name} has shape {shape}, which reads as {shape[0]:,} members, but {reason}.",
        f"Pass --axes {axes}, or --axes member,row,{suffix} if the first axis is members.",
    )


def _are_members_last(outputs: StoredOutputs) -> bool:
    """Return whether (rows, classes, members) explains the variances of the stored values."""
    indices = _sample_indices(outputs.values.shape, (128, 16, 16))
    if min(map(len, indices)) < 2:
        return False
    sample = promote_to_float(to_numpy(outputs.values[np.ix_(*indices)]), outputs.dtype)
    first, second, last = (sample.var(axis, float, ddof=1).mean() for axis in range(3))
    return _is_far_lower(last, min(first, second), len(indices[0]) * (len(indices[2]) - 1))


def _are_members_second(model: ModelOutputs) -> bool:
    """Return whether the predictions vary far less along the second axis than along the first."""
    values = model.arrays[0].values
    values = values[:, :, *[0] * (values.ndim - 3)]
    indices = _sample_indices(values.shape, _MAX_VARIANCE_SAMPLE_SHAPE)
    roots = _compute_probability_roots(model, values[np.ix_(*indices)])
    first, second = (roots.var(axis, ddof=1).mean() for axis in (0, 1))
    return _is_far_lower(second, first, len(indices[0]) * (len(indices[1]) - 1))


def _are_single_rows(model: ModelOutputs) -> bool:
    """Return whether many members of one or two rows have almost no prediction in common."""
    (array,) = model.arrays
    if array.row_count > 2 or len(array.values) < _MIN_BATCH_COUNT:
        return False
    roots = _compute_probability_roots(model, array.read_rows(0, 1).values)
    roots = roots.reshape(len(roots), -1) - roots.mean()
    return bool((roots.mean(axis=0) ** 2).mean() < _MIN_MEMBER_CORRELATION * (roots**2).mean())


def _is_far_lower(variance: float, other_variance: float, comparison_count: int) -> bool:
    if comparison_count < _MIN_COMPARISON_COUNT:
        return False
    # The variances of a small sample can differ widely by chance.
    return bool(variance < min(2 / 3, math.exp(-7 / math.sqrt(comparison_count))) * other_variance)


def _measure_correlation(model: ModelOutputs) -> _Correlation:
    """Test the mean correlation of all pairs of members, on a strided sample."""
    (array,) = model.arrays
    shape = len(array.values), array.row_count, array.values.shape[-1]
    members, rows, classes = np.ix_(*_sample_indices(shape, _MAX_CORRELATION_SAMPLE_SHAPE))
    if rows.size < 3:
        return _Correlation()
    values = array.values[members, *np.unravel_index(rows, array.row_shape), classes]
    roots = _compute_probability_roots(model, values).reshape(members.size, rows.size, -1)
    roots = roots - roots.mean(axis=1, keepdims=True)
    roots /= np.linalg.norm(roots, axis=(1, 2), keepdims=True)
    pairs, flat = np.triu_indices(members.size, 1), roots.reshape(members.size, -1)
    correlation = (flat @ flat.T)[pairs].mean()
    # This is the variance of a correlation under random permutations of the rows.
    covariances = (roots.mT @ roots).reshape(members.size, -1)
    variance = (covariances @ covariances.T)[pairs].mean() / (rows.size - 1)
    margin = _STANDARD_ERROR_COUNT * np.sqrt(variance / len(pairs[0]))
    if not correlation + margin < _MIN_MEMBER_CORRELATION:
        return _Correlation()
    # Untrained models are uncorrelated on average, but their outputs depend on the same inputs.
    cross_covariances = roots[1:].mT @ roots[:-1]
    dependence = (rows.size - 1) * (cross_covariances**2).sum(axis=(1, 2)).mean()
    max_dependence = 1 + 5 * np.sqrt(2 / (members.size - 1)) * variance * (rows.size - 1)
    return _Correlation(True, bool(correlation < margin and dependence < max_dependence))


def _sample_indices(shape: tuple[int, ...], max_shape: tuple[int, ...]) -> list[np.ndarray]:
    """Return evenly spaced indices along each axis, computed without rounding errors."""
    counts = map(min, shape, max_shape, strict=True)
    return [
        np.array([index * (size - 1) // max(1, count - 1) for index in range(count)], int)
        for size, count in zip(shape, counts, strict=True)
    ]


def _compute_probability_roots(model: ModelOutputs, values: np.ndarray) -> np.ndarray:
    """Return square roots of probabilities, which are finite for masks and invariant to offsets."""
    sample = model._replace(arrays=[model.arrays[0]._replace(values=values)])
    (logits,) = sample.read_block(0, values.shape[1])
    return np.asarray(np.nan_to_num(np.exp(log_softmax(logits) / 2)), float)
