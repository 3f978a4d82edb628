"""Combination of ensemble members into one prediction."""

import math
from collections.abc import Iterable, Iterator
from typing import Protocol

from uqcli.config.types import Combine
from uqcli.functional.arrays import Array, cast_array, get_namespace, log1p
from uqcli.functional.softmax import log_softmax


class MemberGroups(Protocol):
    """The logits of a block of rows, as lazily decoded (members, rows, classes) arrays.

    There is one group, unless a single row of all members would exceed the memory limit.
    """

    @property
    def member_count(self) -> int: ...

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Array]: ...

    def iterate_evidence(self) -> Iterator[Array]:
        """Yield the same groups as evidence."""


def compute_mean_logits(groups: Iterable[Array]) -> Array:
    """Return the mean logits in float64. The result is exact for identical members."""
    baseline: Array = None
    total, member_count = 0, 0
    for group in groups:
        if baseline is None:
            baseline = cast_array(group[0], "float64")
            # A logit near the dtype's minimum is a mask; subtracting it would absorb other values.
            baseline = get_namespace(group).where(baseline > -1e30, baseline, 0)
        total += (group - baseline).sum(axis=0)
        member_count += len(group)
    return baseline + total / member_count


def compute_log_mean_probabilities(groups: Iterable[Array]) -> Array:
    """Return the logarithm of the members' mean probabilities, in float64."""
    total: Array = None
    member_count = 0
    for group in groups:
        xp, log_probabilities = get_namespace(group), log_softmax(group)
        maximum = xp.amax(log_probabilities, axis=0)
        maximum = xp.where(maximum > -math.inf, maximum, 0)
        subtotal = maximum + xp.log(xp.exp(log_probabilities - maximum).sum(axis=0))
        total = subtotal if total is None else xp.logaddexp(total, subtotal)
        member_count += len(group)
    return total - math.log(member_count)


def compute_mean_evidence(groups: MemberGroups) -> Array:
    """Return a single model's evidence unchanged, or an ensemble's mean evidence in float64."""
    evidence = groups.iterate_evidence()
    if groups.member_count == 1:
        return next(evidence)[0]
    totals = (group.sum(axis=0, dtype=get_namespace(group).float64) for group in evidence)
    return sum(totals) / groups.member_count


def combine_members(groups: MemberGroups, combine: Combine) -> Array:
    """Return the (rows, classes) logits of a model's or an ensemble's prediction."""
    if groups.member_count == 1:
        return get_member(groups, 0)
    if combine == "evidence":
        return log1p(compute_mean_evidence(groups))
    return (compute_mean_logits if combine == "logits" else compute_log_mean_probabilities)(groups)


def get_member(groups: Iterable[Array], member_index: int) -> Array:
    """Return the (rows, classes) logits of one member."""
    for group in groups:
        if member_index < len(group):
            return group[member_index]
        member_index -= len(group)
    raise IndexError(member_index)
