"""Model uncertainty: Bregman Information and divergence, calibration, and evidential models."""

from importlib import import_module
from typing import TYPE_CHECKING

from uqcli._version import __version__ as __version__
lazy from uqcli import edl
lazy from uqcli.api.calibration import calibrate
lazy from uqcli.api.datasets import load_dataset
lazy from uqcli.api.estimators import bootstrap_ensemble, estimator_logits
lazy from uqcli.api.evaluation import evaluate
lazy from uqcli.api.logits import save_logits
lazy from uqcli.api.regions import region
lazy from uqcli.api.scoring import score, score_divergence, score_ensemble, score_evidence
lazy from uqcli.api.training import train_ensemble, train_evidential_model
lazy from uqcli.calibration.calibration import Calibration
lazy from uqcli.errors import InputError
lazy from uqcli.report.report import Report
lazy from uqcli.training.session import TrainingResult

if TYPE_CHECKING:
    from uqcli.api.bregman import bregman_divergence, bregman_information
else:
    # `torch.compile` cannot trace the first use of a lazy import.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'uqcli' has no attribute '{name}'")
        return globals().setdefault(name, getattr(import_module("uqcli.api.bregman"), name))

    def __dir__():
        return [*__all__, "__version__"]


__all__ = [
    "Calibration",
    "InputError",
    "Report",
    "TrainingResult",
    "bootstrap_ensemble",
    "bregman_divergence",
    "bregman_information",
    "calibrate",
    "edl",
    "estimator_logits",
    "evaluate",
    "load_dataset",
    "region",
    "save_logits",
    "score",
    "score_divergence",
    "score_ensemble",
    "score_evidence",
    "train_ensemble",
    "train_evidential_model",
]
