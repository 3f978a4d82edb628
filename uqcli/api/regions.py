"""`uq region` as a function."""

from functools import partial
from typing import Annotated, Any, Unpack

from uqcli.analysis.regions import REGION_SPEC, RegionConfig, plan_regions
from uqcli.analysis.scores import list_possible_metrics
from uqcli.api.running import run_analysis
from uqcli.config.options import (
    Interval,
    Probability,
    ScoringOptions,
    validate_option,
    validate_options,
)
from uqcli.config.types import InputLayout
from uqcli.report.report import Report


def region(
    outputs: Any,
    *,
    labels: Any = None,
    dataset: Any = None,
    alpha: float = 0.05,
    correction: bool = True,
    contains: Any = None,
    row: int | None = None,
    **options: Unpack[ScoringOptions],
) -> Report:
    """Compute, for each row, the region in which the prediction of a retrained member would lie.

    Parameters
    ----------
    outputs, labels, dataset
        As in `score_ensemble`, with three or more members.
    alpha : float, default=0.05
        The probability that a region may miss a retrained member, in (0, 1).
    correction : bool, default=True
        Whether to calibrate the radius by leaving members out. False gives the paper's BI / alpha.
    contains : optional
        Another model's outputs, of shape (rows, classes), to test against the regions.
    row : int, optional
        The row that the report lists and its figure draws.
    **options
        As in `score`.

    Returns
    -------
    Report
        ``rows`` has ``radius`` and ``stable``, of shape (rows,), and the probability intervals
        ``lower`` and ``upper``, of shape (rows, classes).

    Examples
    --------
    >>> region([[[4.0, 0.0]], [[4.1, 0.0]], [[3.9, 0.0]]]).rows["stable"]
    array([ True])
    """
    row = validate_option("row", row, Annotated[int, Interval(0)])
    config = RegionConfig(validate_option("alpha", alpha, Probability), correction, row)
    options, names = validate_options(options, ScoringOptions), list_possible_metrics(REGION_SPEC)
    inputs = {"outputs": outputs} | ({} if contains is None else {"contains": contains})
    layout: InputLayout = "model" if contains is None else "model and candidate"
    plan_analysis = partial(plan_regions, region=config)
    return run_analysis(
        "region", names, plan_analysis, inputs, labels, dataset, options, layout=layout
    )
