"""BI or the divergence of logits in memory, from the array formulas."""

from functools import partial

import numpy as np

from uqcli.engine.execution import gather_columns
from uqcli.engine.threads import score_on_threads
from uqcli.functional.arrays import Array, cast_array, get_namespace
from uqcli.io.dtypes import get_dtype_name, to_numpy
from uqcli.scores.columns import score_block
from uqcli.scores.statistics import ScoreSettings
from uqcli.sources.batch import OutputBatch
from uqcli.sources.model_outputs import MemberArray, ModelOutputs, get_result_precision
lazy from uqcli.engine.device import score_on_device


def compute_mean_divergences(members: Array, reference: Array | None) -> Array:
    """Return the BI of (members, *row axes, classes) logits, or D(reference, the only member)."""
    xp, device, row_shape = get_namespace(members), members.device, members.shape[1:-1]
    name, logits = (
        ("bi", [members]) if reference is None else ("divergence", [reference[None], members])
    )
    # On the CPU, NumPy on a tensor's own memory is faster than torch.
    is_on_cpu = xp is np or device.type == "cpu"
    arrays = (MemberArray(to_numpy(z) if is_on_cpu else z, get_dtype_name(z.dtype)) for z in logits)
    batch = OutputBatch([ModelOutputs([array]) for array in arrays])
    precision = get_result_precision(batch.models)
    if 0 in row_shape:
        return cast_array(xp.empty(row_shape, device=device), precision)
    scorer = partial(score_block, column_names=[name], settings=ScoreSettings(precision))
    if is_on_cpu:
        blocks = score_on_threads(batch, scorer, None if xp is np else xp.get_num_threads())
    else:
        blocks = score_on_device(batch, scorer, str(device), to_host=False)
    scores = gather_columns(blocks, batch.row_count)[name]
    return xp.asarray(scores.reshape(row_shape), device=device)
