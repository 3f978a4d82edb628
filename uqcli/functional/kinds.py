"""The kinds of model output, and their conversion to logits or evidence."""

import math
from collections.abc import Callable

from uqcli.config.types import Kind
from uqcli.functional.arrays import Array, cast_array, get_namespace, log1p, optimize_layout
from uqcli.functional.softmax import log_softmax

# Large enough for probabilities that were rounded to bfloat16, regardless of their current dtype.
SUM_TOLERANCE = 0.01
_MIN_ALPHA = math.ulp(0.0)


def _compute_log(values: Array) -> Array:
    # A float32 logarithm would lose the difference between near-identical members.
    return get_namespace(values).log(cast_array(values.clip(min=0), "float64"))


def _invalidate_below(minimum: float, values: Array) -> Array:
    """Replace values below `minimum` by NaN, which propagates to the score and marks the row."""
    if values.min() >= minimum:
        return values
    return get_namespace(values).where(values >= minimum, values, math.nan)


_LOGIT_CONVERTERS: dict[Kind, Callable[[Array], Array]] = {
    "logits": lambda x: x,
    "probs": _compute_log,
    "evidence": lambda x: log1p(_invalidate_below(0, cast_array(x, "float64"))),
    "alpha": lambda x: _compute_log(_invalidate_below(_MIN_ALPHA, cast_array(x, "float64"))),
}
KINDS = tuple(_LOGIT_CONVERTERS)


def convert_to_logits(block: Array, kind: Kind, floor: float | None = None) -> Array:
    """Convert a (members, rows, classes) block to logits, clipping probabilities at `floor`."""
    logits = _LOGIT_CONVERTERS[kind](block)
    return logits if floor is None else log_softmax(logits).clip(min=math.log(floor))


def convert_to_evidence(block: Array, kind: Kind) -> Array:
    """Convert a block of evidence or alpha to evidence, with NaN where it is negative."""
    return _invalidate_below(0, block - 1 if kind == "alpha" else block)


def expand_binary_outputs(block: Array, kind: Kind) -> Array:
    """Expand each value to a row of two classes: logits (0, z), or probabilities (1 - p, p)."""
    xp, block = get_namespace(block), block.reshape(len(block), -1, 1)
    if kind == "probs":
        block = cast_array(block, "float64")
    negative_class = 1 - block if kind == "probs" else xp.zeros_like(block)
    return optimize_layout(xp.concatenate([negative_class, block], axis=-1))
