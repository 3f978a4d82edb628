"""What one pass over a source computes and retains."""

from collections.abc import Sequence
from dataclasses import dataclass

from uqcli.config.types import Reduce
from uqcli.scores.statistics import ScoreSettings

REJECTED_COLUMN = "rejected"


@dataclass(frozen=True, kw_only=True)
class ScoreRequest:
    """Column names are those of `scores.columns`, and `REJECTED_COLUMN`."""

    settings: ScoreSettings
    column_names: Sequence[str] = ()
    """Retained per row or, with `reduction`, per sequence."""
    unreduced_column_names: Sequence[str] = ()
    """Retained per row, also with `reduction`."""
    mean_column_names: Sequence[str] = ()
    """Averaged over the rows, without being retained."""
    score_names: Sequence[str] = ()
    """The retained columns in which NaN marks an invalid row. The first ranks the top rows."""
    top_count: int = 0
    top_column_names: Sequence[str] = ()
    reduction: Reduce | None = None
    rejection: tuple[str, float] | None = None
    """A retained score, and the highest uncertainty that is accepted."""
