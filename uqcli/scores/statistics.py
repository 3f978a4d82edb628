"""Intermediate values that the columns of a batch share. Each is computed at most once."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from uqcli.config.types import Combine, Precision
from uqcli.functional import dirichlet, ensemble, entropy
from uqcli.functional.arrays import (
    Array,
    cast_array,
    find_second_maximum,
    find_top_class,
    get_namespace,
    is_tensor,
    log1p,
    optimize_layout,
)
from uqcli.functional.bregman import compute_mean_divergence
from uqcli.functional.comparison import Comparison
from uqcli.functional.conformal import ConformalRule, compute_prediction_sets
from uqcli.functional.ensemble import MemberGroups
from uqcli.functional.losses import compute_nll_derivatives
from uqcli.functional.regions import compute_probability_intervals
from uqcli.functional.softmax import Softmax, average_members, shift_logits, softmax
lazy from uqcli.kernels import launch
lazy from uqcli.kernels.availability import are_kernels_available

# The error of a float32 mean of log-weights is up to about 1e-6 of their magnitude.
_NEAR_TIE_TOLERANCE = 0.02
# Loading the kernels takes longer than scoring a few small blocks.
MIN_KERNEL_VALUE_COUNT = 1 << 22
# The kernels keep absolute log-sum-exps, which a larger top logit would absorb.
_MAX_KERNEL_LOGIT = 1e12


class ScoreSettings(NamedTuple):
    """The parameters that determine a row's columns, besides its outputs and its label."""

    precision: Precision = "float32"
    combine: Combine = "logits"
    predictor_index: int | None = None
    """The member whose prediction is used instead of the ensemble's."""
    temperature: float = 1.0
    conformal_rule: ConformalRule = ConformalRule("lac", math.inf)
    radius_factor: float = 1.0
    multilabel_count: int = 0
    """The output count of a multi-label model. Each output is scored as a row of two classes."""
    is_top_class: bool = False
    """Whether class 1 of a binary model stands for a correct prediction of some other model."""


class _ChunkedStatistics(NamedTuple):
    bi: Array
    center: Softmax
    member_predictions: Array
    valid_mask: Array


class BatchStatistics:
    """Lazily computed statistics of a model or an ensemble, and optionally of a second model."""

    def __init__(
        self,
        groups: MemberGroups,
        other: MemberGroups | None,
        labels: Array,
        settings: ScoreSettings,
    ) -> None:
        self.groups, self._other, self.labels, self.settings = groups, other, labels, settings
        self._precision, self.is_ensemble = settings.precision, groups.member_count > 1
        self._is_chunked = len(groups) > 1

    @cached_property
    def _logits(self) -> Iterable[Array]:
        """The groups of members. A single group is decoded only once."""
        return self.groups if self._is_chunked else list(self.groups)

    @cached_property
    def _comparison(self) -> Comparison:
        (members,) = self._logits
        return Comparison(members, None, self._precision)

    @cached_property
    def _chunked(self) -> _ChunkedStatistics:
        """BI = mean D(mean logits, member), in two passes over members that exceed the memory."""
        mean = ensemble.compute_mean_logits(self.groups)
        xp = get_namespace(mean)
        total, is_valid, predictions = 0, True, []
        for members in self.groups:
            comparison = Comparison(members, mean, self._precision)
            total += len(members) * cast_array(compute_mean_divergence(comparison), "float64")
            is_valid &= xp.isfinite(comparison.shifted_members.max_logit).all(axis=0)
            predictions.append(cast_array(comparison.shifted_members.top_class, "int32"))
        is_fully_masked = is_valid & (comparison.p.max_logit == -math.inf)
        bi = xp.where(is_fully_masked, math.inf, total / self.groups.member_count)
        return _ChunkedStatistics(bi, comparison.p, xp.concatenate(predictions), is_valid)

    @cached_property
    def bi(self) -> Array:
        return self._chunked.bi if self._is_chunked else _score_comparison(self._comparison)

    @cached_property
    def center(self) -> Softmax:
        """The softmax of the mean logits."""
        if not self.is_ensemble:
            return softmax(shift_logits(ensemble.get_member(self._logits, 0), self._precision))
        return self._chunked.center if self._is_chunked else self._comparison.p

    @property
    def member_predictions(self) -> Array:
        """The predicted class of each member, of shape (members, rows)."""
        if self._is_chunked:
            return self._chunked.member_predictions
        return self._comparison.shifted_members.top_class

    @cached_property
    def valid_mask(self) -> Array:
        """Per row, whether the logits of every member define a distribution."""
        if self._other is not None:
            return self._other_comparison.valid_mask
        if not self.is_ensemble:
            return get_namespace(self.center.max_logit).isfinite(self.center.max_logit)
        return (self._chunked if self._is_chunked else self._comparison).valid_mask

    @cached_property
    def _predictor_logits(self) -> Array:
        if self.settings.predictor_index is not None:
            return ensemble.get_member(self._logits, self.settings.predictor_index)
        return ensemble.combine_members(self.groups, self.settings.combine)

    @property
    def _is_center_predictor(self) -> bool:
        uses_mean = self.settings.combine == "logits" and self.settings.predictor_index is None
        return uses_mean or not self.is_ensemble

    @cached_property
    def unscaled_p(self) -> Softmax:
        """The predictive distribution before temperature scaling."""
        if self._other is not None:
            return self._other_comparison.p
        if self._is_center_predictor:
            return self.center
        return softmax(shift_logits(self._predictor_logits, self._precision))

    @cached_property
    def p(self) -> Softmax:
        """The predictive distribution."""
        return self.unscaled_p.apply_temperature(self.settings.temperature)

    @cached_property
    def second_log_weight(self) -> Array:
        """The second-highest logit minus the highest, before temperature scaling."""
        result = find_second_maximum(self.unscaled_p.log_weights, self.unscaled_p.top_class)
        if self._is_chunked or not (self.is_ensemble and self._is_center_predictor):
            return result
        is_near_tie = result > _NEAR_TIE_TOLERANCE * (self.center.max_logit - 1)
        if len(row_indices := get_namespace(result).where(is_near_tie)[0]):
            groups = (optimize_layout(group[:, row_indices]) for group in self._logits)
            exact = shift_logits(ensemble.compute_mean_logits(groups), self._precision)
            result[row_indices] = find_second_maximum(exact.log_weights, exact.top_class)
        return result

    @property
    def log_sum_exp(self) -> Array:
        """The LSE of the predictor member's logits, or otherwise of the mean logits."""
        if self.settings.predictor_index is not None:
            return self.unscaled_p.max_logit + log1p(self.unscaled_p.tail_sum)
        max_logit = self.center.max_logit
        if self.is_ensemble and not self._is_chunked:
            max_logit = average_members(self._comparison.shifted_members.max_logit) + max_logit
        return max_logit + log1p(self.center.tail_sum)

    @cached_property
    def entropies(self) -> entropy.Entropies:
        if not self._is_chunked:
            return entropy.compute_entropies([self._comparison.member_softmax])
        shifted = (shift_logits(group, self._precision) for group in self.groups)
        return entropy.compute_entropies(map(softmax, shifted))

    @cached_property
    def mutual_information(self) -> Array:
        """Between the class and the member or, for one evidential model, the Dirichlet sample."""
        if self.is_ensemble:
            return entropy.compute_mutual_information(self._logits, self.entropies, self._precision)
        return dirichlet.compute_mutual_information(self.evidence)

    @cached_property
    def evidence(self) -> Array:
        return cast_array(ensemble.compute_mean_evidence(self.groups), self._precision)

    @cached_property
    def opinion(self) -> dirichlet.Opinion:
        return dirichlet.Opinion(self.evidence)

    @cached_property
    def top_evidence(self) -> tuple[Array, Array]:
        """The class with the highest evidence, and that evidence."""
        return find_top_class(self.evidence)

    @cached_property
    def nll_derivatives(self) -> tuple[Array, Array]:
        return compute_nll_derivatives(self.unscaled_p.log_weights, self.p, self.labels)

    @cached_property
    def prediction_sets(self) -> Array:
        return compute_prediction_sets(self.unscaled_p, self.settings.conformal_rule)

    @cached_property
    def radius(self) -> Array:
        return self.bi * self.settings.radius_factor

    @cached_property
    def intervals(self) -> tuple[Array, Array]:
        return compute_probability_intervals(self.center, self.radius)

    @cached_property
    def _other_comparison(self) -> Comparison:
        """The second model as the only member, with this model's prediction as the reference."""
        assert self._other is not None
        other_logits = ensemble.combine_members(self._other, self.settings.combine)
        return Comparison(other_logits[None], self._predictor_logits, self._precision)

    @property
    def other_p(self) -> Softmax:
        """The predictive distribution of the second model."""
        return Softmax(*(values[0] for values in self._other_comparison.member_softmax))

    @property
    def other_prediction(self) -> Array:
        return self._other_comparison.shifted_members.top_class[0]

    @cached_property
    def divergence(self) -> Array:
        return _score_comparison(self._other_comparison)


def _score_comparison(comparison: Comparison) -> Array:
    members, reference = comparison.members, comparison.reference
    max_logits = comparison.shifted_members.max_logit, comparison.p.max_logit
    if (
        is_tensor(members)
        and members.numel() >= MIN_KERNEL_VALUE_COUNT
        and are_kernels_available(members, reference, with_lses=False)
        and not any((v.isfinite() & (abs(v) > _MAX_KERNEL_LOGIT)).any() for v in max_logits)
    ):
        return launch.compute_scores(members, reference, with_lses=False)[0]
    return compute_mean_divergence(comparison)
