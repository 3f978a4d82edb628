"""The input of the Bregman formulas: member logits and the reference they are compared with."""

from functools import cached_property

from uqcli.config.types import Precision
from uqcli.functional.arrays import Array, get_namespace, optimize_layout
from uqcli.functional.softmax import Softmax, average_members, shift_logits, softmax


class Comparison:
    """A block of rows, with the intermediate values that all formulas share."""

    def __init__(self, members: Array, reference: Array | None, precision: Precision) -> None:
        self.members = members
        """Logits of shape (members, rows, classes)."""
        self.reference = reference
        """Logits of shape (rows, classes), or None to use the mean of `members`."""
        self.precision = precision
        self.shifted_members = shift_logits(members, precision)
        self.mean_log_weights = average_members(self.shifted_members.log_weights)
        reference_logits = self.mean_log_weights if reference is None else reference
        self.p = softmax(shift_logits(reference_logits, precision))
        """The softmax of the reference."""

    @cached_property
    def member_softmax(self) -> Softmax:
        return softmax(self.shifted_members)

    @cached_property
    def valid_mask(self) -> Array:
        """Per row, whether the logits of every member and the reference define a distribution."""
        xp = get_namespace(self.members)
        is_valid = xp.isfinite(self.shifted_members.max_logit).all(axis=0)
        return is_valid if self.reference is None else is_valid & xp.isfinite(self.p.max_logit)

    def select_rows(self, row_indices: Array, precision: Precision) -> Comparison:
        """Return the comparison of the sorted `row_indices`, computed in `precision`."""
        if len(row_indices) == self.members.shape[1] and precision == self.precision:
            return self
        if (reference := self.reference) is not None:
            reference = optimize_layout(reference[None, row_indices])[0]
        return Comparison(optimize_layout(self.members[:, row_indices]), reference, precision)
