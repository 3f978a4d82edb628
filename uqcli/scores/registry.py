"""The registry of uncertainty scores, with the input requirement and direction of each."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

from uqcli.config.types import Columns
from uqcli.functional.arrays import Array


class Score(NamedTuple):
    """A column by which rows can be ranked."""

    requirement: Literal["anything", "logits", "an ensemble", "evidence", "an ensemble or evidence"]
    upper_bound: float = math.inf
    complement: str | None = None
    """For a score that decreases with uncertainty: the column of 1 - score, which separates the
    rows whose score rounds to 1."""

    def is_applicable(self, member_count: int, kinds: Iterable[str]) -> bool:
        """Return whether the score is defined for `member_count` members of these `kinds`."""
        is_evidential = set(kinds) <= {"evidence", "alpha"}
        return {
            "anything": True,
            "logits": set(kinds) == {"logits"},
            "an ensemble": member_count > 1,
            "evidence": is_evidential,
            "an ensemble or evidence": member_count > 1 or is_evidential,
        }[self.requirement]


SCORES = {
    "bi": Score("an ensemble"),
    "vacuity": Score("evidence", 1),
    "confidence": Score("anything", 1, "confidence_complement"),
    "margin": Score("anything", 1, "margin_complement"),
    "entropy": Score("anything"),
    "expected_entropy": Score("an ensemble or evidence"),
    "mutual_information": Score("an ensemble or evidence"),
    "disagreement": Score("an ensemble", 1),
    "energy": Score("logits"),
    "dissonance": Score("evidence", 1),
}
"""In order of priority: selective prediction rejects rows by the first applicable score."""

COMPLEMENTS = {name: score.complement for name, score in SCORES.items() if score.complement}


def get_uncertainty(columns: Columns, score: str) -> Array:
    """Return values that rank the rows by `score`, in increasing order of uncertainty."""
    if score not in COMPLEMENTS:
        return columns[score]
    return columns[COMPLEMENTS[score]] if COMPLEMENTS[score] in columns else -columns[score]
