"""Evidential deep learning: a head for any encoder, its losses, and trained checkpoints."""

lazy from uqcli.edl.checkpoint import load_checkpoint
lazy from uqcli.edl.classifier import EDLClassifier, Prediction
lazy from uqcli.edl.losses import (
    annealed_weight,
    belief_loss,
    cross_entropy_risk,
    kl_regulariser,
    outlier_loss,
    re_edl_loss,
    squared_risk,
    type2_loss,
)

__all__ = [
    "EDLClassifier",
    "Prediction",
    "annealed_weight",
    "belief_loss",
    "cross_entropy_risk",
    "kl_regulariser",
    "load_checkpoint",
    "outlier_loss",
    "re_edl_loss",
    "squared_risk",
    "type2_loss",
]
