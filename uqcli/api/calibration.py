"""`uq calibrate` as a function."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any, Unpack, cast

from uqcli.analysis.calibration import (
    CALIBRATION_METRICS,
    CalibrationConfig,
    CalibrationReport,
    plan_calibration,
)
from uqcli.api.running import run_analysis
from uqcli.calibration.calibration import Calibration
from uqcli.config.options import Probability, ScoringOptions, validate_option, validate_options
from uqcli.config.types import ConformalMethod
from uqcli.errors import InputError
from uqcli.io.atomic import validate_output_path


def calibrate(
    outputs: Any,
    labels: Any = None,
    *,
    dataset: Any = None,
    keep: float = 0.9,
    alpha: float | None = None,
    method: ConformalMethod | None = None,
    **options: Unpack[ScoringOptions],
) -> Calibration:
    """Fit rejection thresholds and, given labels, temperature scaling and conformal prediction.

    Parameters
    ----------
    outputs, labels, dataset
        As in `score`, on validation data that the model was not trained on.
    keep : float, default=0.9
        The fraction of these rows that each threshold accepts, in (0, 1].
    alpha : float, default=0.1
        The fraction of labels that prediction sets may miss, in (0, 1).
    method : {"lac", "aps"}, default="lac"
        LAC gives the smallest sets, and APS sets that follow a row's difficulty.
    **options
        As in `score`. `output` is the JSON file to save the calibration to.

    Returns
    -------
    Calibration
        To pass to the other functions as `calibration`. Its ``report`` has the metrics and gates.

    Examples
    --------
    >>> from uqcli import score
    >>> calibration = calibrate([[2.0, 0.0], [0.0, 1.0]], keep=0.5)
    >>> score([[3.0, 0.0], [-0.5, 0.0]], calibration=calibration).rows["rejected"]
    array([False,  True])
    """
    options = validate_options(options, ScoringOptions)
    if "calibration" in options:
        raise InputError("A calibration is fitted to uncalibrated outputs.", "Omit --calibration.")
    if (path := options.pop("output", None)) and not os.fspath(path).lower().endswith(".json"):
        raise InputError(f"-o {path} is not the name of a calibration.", "End it in .json.")
    targets = CalibrationConfig(
        keep if keep == 1 else validate_option("keep", keep, Probability),
        validate_option("alpha", alpha, Probability),
        validate_option("method", method, ConformalMethod),
    )

    def validate_paths(input_paths: Sequence[str]) -> None:
        if path is not None:
            validate_output_path(os.fspath(path), input_paths)

    plan_analysis, inputs = partial(plan_calibration, targets=targets), {"outputs": outputs}
    report = run_analysis(
        "calibrate",
        CALIBRATION_METRICS,
        plan_analysis,
        inputs,
        labels,
        dataset,
        options,
        validate_paths=validate_paths,
    )
    calibration = cast(CalibrationReport, report).calibration
    if path is not None:
        calibration.save(path)
    return calibration
