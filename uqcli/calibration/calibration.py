"""A fitted calibration, and its JSON file."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from uqcli.config.options import StrPath
from uqcli.config.types import ConformalMethod
from uqcli.errors import InputError, format_list
from uqcli.functional.conformal import ConformalRule
from uqcli.io.atomic import validate_output_path, write_atomically
from uqcli.io.json_files import format_json, open_json_document
from uqcli.scores.registry import COMPLEMENTS, SCORES

FORMAT_KEY, FORMAT_VERSION = "uq.calibration", 1
_SCALE_KEYS = (
    "classes",
    "members",
    "kind",
    "multilabel",
    "combine",
    "predictor",
    "floor",
    "reduce",
)
# Saved outputs do not say how they were computed, so these count only if both sides have them.
_INFERENCE_KEYS = ("sampling", "weights_checksum")
INPUT_KEYS = (*_SCALE_KEYS, *_INFERENCE_KEYS, "rows", "class_names")
"""The keys of a report's `input` that the file stores. It may be shared, so it names no paths."""


@dataclass(frozen=True)
class Calibration:
    """Rejection thresholds and, if there were labels, a temperature and a conformal rule.

    Attributes
    ----------
    thresholds : Mapping[str, float]
        By score name. A row beyond the threshold is rejected.
    temperature : float or None
        The divisor of the logits.
    report : Report or None
        The metrics, gates and figure of the fit. None after `load`.

    Examples
    --------
    >>> import uqcli
    >>> round(uqcli.calibrate([[2.0, 0.0], [0.0, 1.0]], keep=1).thresholds["confidence"], 4)
    0.7311
    """

    input: Mapping[str, Any]
    keep: float
    thresholds: Mapping[str, float]
    complements: Mapping[str, float] = frozendict()
    """1 - threshold for confidence and margin, with the digits that a threshold near 1 loses."""
    temperature: float | None = None
    alpha: float | None = None
    conformal_rule: ConformalRule | None = None
    report: Any = field(default=None, compare=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        # The report holds per-row scores, and closures that cannot be pickled.
        return vars(self) | {"report": None}

    def get_rejection_threshold(self, score_name: str) -> float:
        """Return the highest accepted uncertainty. An edited threshold overrides its complement."""
        if (threshold := self.thresholds.get(score_name)) is None:
            raise InputError(f"The calibration has no threshold for {score_name}.", "Fit it again.")
        if score_name not in COMPLEMENTS:
            return threshold
        complement = self.complements.get(score_name, math.nan)
        return complement if 1 - complement == threshold else 1 - threshold

    def save(self, path: StrPath) -> None:
        """Write the calibration atomically.

        Parameters
        ----------
        path : str or PathLike
            The JSON file, for `load` or ``--calibration``.
        """
        rule = self.conformal_rule
        document = {
            FORMAT_KEY: FORMAT_VERSION,
            "input": self.input,
            "keep": self.keep,
            "thresholds": self.thresholds,
            "complements": self.complements,
            "temperature": self.temperature,
            "alpha": self.alpha,
            "sets": rule and {"method": rule.method, "limit": rule.threshold},
        }
        validate_output_path(os.fspath(path), [])
        with write_atomically(os.fspath(path)) as temporary_path:
            Path(temporary_path).write_text(format_json(document))

    @classmethod
    def load(cls, path: StrPath) -> Calibration:
        """Read a calibration of this release or of any earlier one.

        Parameters
        ----------
        path : str or PathLike
            A file of `save` or ``uq calibrate``.
        """
        fix = "Fit one with uq calibrate."
        with open_json_document(os.fspath(path), "calibration", fix) as document:
            version = document.get(FORMAT_KEY)
            if isinstance(version, int) and version > FORMAT_VERSION:
                raise InputError(
                    f"{path} has calibration format {version}, and this release reads "
                    f"{FORMAT_VERSION}.",
                    "Upgrade uq.",
                )
            if version != FORMAT_VERSION:
                raise ValueError("it is not a file of uq calibrate")
            thresholds, complements = (
                {name: _parse_threshold(value) for name, value in dict(document[key]).items()}
                for key in ("thresholds", "complements")
            )
            temperature, rule = document["temperature"], document["sets"]
            if rule is not None:
                rule = ConformalRule(rule["method"], _parse_threshold(rule["limit"]))
            if (
                not thresholds.keys() <= SCORES.keys()
                or not (temperature is None or 0 < temperature < math.inf)
                or (rule and not (rule.method in get_args(ConformalMethod) and rule.threshold >= 0))
            ):
                raise ValueError("it holds values that uq calibrate never writes")
            fitted, keep = dict(document["input"]), float(document["keep"])
            if "class_names" in fitted:
                fitted["class_names"] = list(map(str, fitted["class_names"]))
            return cls(fitted, keep, thresholds, complements, temperature, document["alpha"], rule)

    def validate_input(self, actual: Mapping[str, Any]) -> None:
        """Reject an input, given as in a report, whose scores differ in scale from the fitted."""
        shared_keys = [key for key in _INFERENCE_KEYS if key in self.input and key in actual]
        for key in (*_SCALE_KEYS, *shared_keys):
            if self.input.get(key) != actual.get(key):
                raise InputError(
                    "The calibration was fitted on a model with other weights."
                    if key == "weights_checksum"
                    else f"The calibration was fitted with {key} {self.input.get(key, 'none')}, "
                    f"but this input has {actual.get(key, 'none')}.",
                    "Give uq calibrate and this command the same model and options."
                    + " For uq edl-predict, fit with --combine evidence."
                    * (actual.get(key) == "evidence"),
                )
        fitted_names, names = self.input.get("class_names", ()), actual.get("class_names", ())
        if (
            fitted_names
            and names
            and {*map(str.casefold, fitted_names)} != {*map(str.casefold, names)}
        ):
            raise InputError(
                f"The calibration is for the classes {format_list(fitted_names)}, but this input "
                f"has {format_list(names)}.",
                "Run uq calibrate on this model's validation data.",
            )


def _parse_threshold(value: Any) -> float:
    """Null stands for infinity."""
    if math.isnan(threshold := math.inf if value is None else float(value)):
        raise ValueError("a threshold is not a number")
    return threshold
