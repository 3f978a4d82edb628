"""Calibrating the radius of confidence regions, by leaving each member out on a sample of rows.

Markov's bound holds for the true BI. The divergences of confident members are heavy-tailed, so the
BI of a few of them mostly lies far below it.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np

from uqcli.calibration.fitting import fit_conformal_threshold
from uqcli.engine.execution import gather_columns
from uqcli.engine.threads import score_on_threads
from uqcli.functional.regions import compute_radius_factor
from uqcli.scores.columns import score_block
from uqcli.scores.statistics import ScoreSettings
from uqcli.sources.batch import OutputBatch
from uqcli.sources.model_outputs import MemberArray, ModelOutputs

_MIN_ROW_COUNT, _MAX_ROW_COUNT, _MAX_BLOCK_VALUE_COUNT = 50, 2_000, 1 << 21
# Fewer members have heavier tails, so a subset of a large ensemble errs on the wide side.
_MAX_MEMBER_COUNT, _MAX_LEFT_OUT_COUNT = 12, 5


def compute_left_out_ratios(model: ModelOutputs, *, corrected: bool) -> np.ndarray:
    """Return each left-out member's divergence from the others, in units of their BI.

    If `corrected`, the unit is their BI times (M + 1) / (M - 1), for M others.
    """
    member_count = min(model.member_count, _MAX_MEMBER_COUNT)
    step = max(1, _MAX_BLOCK_VALUE_COUNT // (member_count * model.logit_count))
    row_count = min(model.row_count, _MAX_ROW_COUNT, max(step, _MIN_ROW_COUNT))
    sample = model.select_rows(np.linspace(0, model.row_count - 1, row_count, dtype=int))
    ratios: list[np.ndarray] = []
    with np.errstate(all="ignore"):
        for start in range(0, row_count, step):
            groups = sample.read_block(start, min(start + step, row_count), 1)
            logits = np.concatenate([*islice(groups, member_count)])
            ratios += _iterate_ratios(logits)
    unit = compute_radius_factor(1.0, member_count - 1, corrected=corrected)
    return np.asarray(np.concatenate(ratios) / unit)


def fit_effective_alpha(ratios: np.ndarray, alpha: float) -> float:
    """Return the largest value up to `alpha` whose regions hold 1 - `alpha` of `ratios`."""
    # No radius holds a member that differs from others that are identical.
    largest = float(ratios.max(where=ratios < math.inf, initial=0))
    return 1 / max(1 / alpha, min(fit_conformal_threshold(ratios, alpha), largest))


def _iterate_ratios(logits: np.ndarray) -> Iterator[np.ndarray]:
    scorer = partial(score_block, column_names=["bi", "divergence"], settings=ScoreSettings())
    for index in range(min(len(logits), _MAX_LEFT_OUT_COUNT)):
        sides = np.delete(logits, index, axis=0), logits[index, None]
        batch = OutputBatch(
            [ModelOutputs([MemberArray(side, logits.dtype.name)]) for side in sides]
        )
        columns = gather_columns(score_on_threads(batch, scorer), batch.row_count)
        yield np.nan_to_num(columns["divergence"] / columns["bi"], posinf=math.inf)
