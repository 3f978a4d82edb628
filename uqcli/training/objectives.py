"""The training objective of an evidential recipe."""

import math
from collections.abc import Callable
from functools import partial

from torch import Tensor

from uqcli.config.types import Loss
from uqcli.edl import losses
from uqcli.edl.classifier import ACTIVATIONS
from uqcli.training.evidential_recipes import Recipe
from uqcli.training.trainer import Objective

# The prior is 1 here, because evidence is divided by it.
_LOSSES: dict[Loss, Callable[[Tensor, Tensor], Tensor]] = {
    "belief": losses.belief_loss,
    "type2": losses.type2_loss,
    "cross-entropy": losses.cross_entropy_risk,
    "squared": losses.squared_risk,
    "re-edl": partial(losses.re_edl_loss, prior=1.0),
}


def build_objective(recipe: Recipe) -> Objective:
    """Combine the loss, the KL term and the outlier loss. The epoch count must be resolved."""
    epoch_count = recipe.schedule.epoch_count or 0
    anneal_epochs = epoch_count if recipe.anneal_epochs is None else recipe.anneal_epochs

    def compute_evidence(outputs: Tensor) -> Tensor:
        return ACTIVATIONS[recipe.evidence](outputs) / recipe.prior

    def compute_loss(outputs: Tensor, labels: Tensor, epoch: int) -> tuple[Tensor, Tensor]:
        evidence, outlier_evidence = compute_evidence(outputs).tensor_split([len(labels)])
        row_losses = _LOSSES[recipe.loss](evidence, labels)
        total = row_losses.sum()
        if kl_weight := losses.annealed_weight(epoch, anneal_epochs, recipe.kl_weight):
            total = total + kl_weight * losses.kl_regulariser(evidence, labels).sum()
        if len(outlier_evidence):
            total = total + losses.outlier_loss(outlier_evidence).sum()
        return total / len(labels), row_losses

    outlier_count = math.ceil(recipe.outlier_ratio * recipe.schedule.batch_size)
    return Objective(compute_loss, lambda outputs: compute_evidence(outputs).log1p(), outlier_count)
