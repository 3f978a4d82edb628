"""One pass over a source: retained columns, column means and the top rows."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np

from uqcli.config.types import Columns
from uqcli.engine.execution import gather_columns, iterate_blocks
from uqcli.engine.top_k import TopRows
from uqcli.runtime.progress import track_progress
from uqcli.scores.columns import score_block
from uqcli.scores.registry import get_uncertainty
from uqcli.scores.request import REJECTED_COLUMN, ScoreRequest
from uqcli.sources.rows import RowIndex
from uqcli.sources.source import ArraySource, OutputSource
lazy from uqcli.engine.reduction import SequenceReducer


class ScoreTable(NamedTuple):
    """The results of a `ScoreRequest`."""

    columns: Columns
    unreduced_columns: Columns
    column_means: dict[str, float]
    top_rows: Columns
    """With their indices into `columns` in the column `row`."""
    row_index: RowIndex
    """Of `columns`."""


def compute_scores(source: OutputSource, request: ScoreRequest) -> ScoreTable:
    """Score every row. The first invalid row raises `InputError`."""
    # With random access, columns that only the top rows need are computed for those alone.
    defers_top = isinstance(source, ArraySource) and request.reduction is None
    row_names = [*request.column_names, *(() if defers_top else request.top_column_names)]
    row_names = [name for name in row_names if name != REJECTED_COLUMN]
    reducer = SequenceReducer(request.reduction) if request.reduction else None
    retained_names = [*request.unreduced_column_names, *(() if reducer else request.column_names)]
    top_rows = TopRows(next(iter(request.score_names), ""), request.top_count)
    totals = dict.fromkeys(request.mean_column_names, 0.0)

    def rank_block(start: int, block: Columns) -> None:
        if request.rejection is not None:
            score_name, threshold = request.rejection
            block[REJECTED_COLUMN] = get_uncertainty(block, score_name) > np.float64(threshold)
        top_rows.add_block(start, block)

    def accumulate_blocks() -> Iterator[Columns]:
        names = [*row_names, *request.unreduced_column_names, *totals]
        for start, stop, block in _iterate_valid_blocks(source, request, names):
            for name in totals:
                totals[name] += _sum_column(block[name])
            if reducer:
                selected = {name: block[name] for name in row_names}
                reducer.add_block(source.get_sequence_indices(start, stop), selected)
            else:
                rank_block(start, block)
            yield {name: block[name] for name in retained_names}

    columns = unreduced_columns = gather_columns(accumulate_blocks(), source.metadata.row_count)
    row_index, row_count = source.metadata.row_index, source.metadata.row_count or 1
    if reducer:
        columns, row_index = reducer.finalize_columns(row_index, request.settings.precision)
        rank_block(0, columns)
    top_columns = top_rows.select_columns()
    if top_columns and defers_top:
        top_columns = complete_rows(source.materialize_outputs(), request, top_columns)
    means = {name: total / row_count for name, total in totals.items()}
    return ScoreTable(columns, unreduced_columns, means, top_columns, row_index)


def complete_rows(source: ArraySource, request: ScoreRequest, rows: Columns) -> Columns:
    """Add the missing `request.top_column_names` to a few rows, indexed by the column `row`."""
    if not (names := [name for name in request.top_column_names if name not in rows]):
        return rows
    subset = source.replace_batch(source.sample.select_rows(rows["row"]))
    subset_request = ScoreRequest(settings=request.settings, column_names=names)
    return compute_scores(subset, subset_request).columns | rows


def _iterate_valid_blocks(
    source: OutputSource, request: ScoreRequest, names: Sequence[str]
) -> Iterator[tuple[int, int, Columns]]:
    scorer = partial(
        score_block, column_names=[*dict.fromkeys(names), "valid"], settings=request.settings
    )
    stop = 0
    with (
        track_progress("Scoring", source.metadata.row_count) as report_progress,
        closing(iterate_blocks(source, scorer)) as blocks,
    ):
        for block in blocks:
            is_invalid = ~block.pop("valid")
            for name in request.score_names:
                is_invalid |= np.isnan(block[name])
            if is_invalid.any():
                raise source.build_row_error(stop + int(is_invalid.argmax()))
            start, stop = stop, stop + len(is_invalid)
            report_progress(stop)
            yield start, stop, block


def _sum_column(values: np.ndarray) -> float:
    return float(np.count_nonzero(values) if values.dtype == bool else values.sum(dtype=np.float64))
