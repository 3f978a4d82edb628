"""`uq evaluate` as a function."""

from typing import Annotated, Any, Unpack

from uqcli.analysis.config import ScoringConfig
from uqcli.analysis.evaluation import EvaluationConfig, list_evaluation_metrics, plan_evaluation
from uqcli.analysis.plan import AnalysisPlan
from uqcli.api.running import run_analysis
from uqcli.config.options import Interval, ScoringOptions, validate_option, validate_options
from uqcli.metrics.calibration import DEFAULT_BIN_COUNT
from uqcli.report.report import Report
from uqcli.sources.source import OutputSource


def evaluate(
    outputs: Any,
    labels: Any = None,
    *,
    dataset: Any = None,
    ood: Any = None,
    reference: Any = None,
    bootstrap: int = 0,
    bins: int = DEFAULT_BIN_COUNT,
    **options: Unpack[ScoringOptions],
) -> Report:
    """Evaluate the predictions, and each score as a detector of errors and of OOD inputs.

    Parameters
    ----------
    outputs, labels, dataset
        As in `score`. `outputs` may also be a table of the top class's confidence only.
    ood : optional
        The same model's outputs on out-of-distribution inputs or, with `dataset`, those inputs.
    reference : optional
        Validation outputs or data, whose quantiles are the thresholds of the rejection curves.
    bootstrap : int, default=0
        The number of resamples for 95% intervals.
    bins : int, default=15
        The number of bins of the expected calibration error.
    **options
        As in `score`.

    Returns
    -------
    Report
        With ``accuracy``, ``nll``, ``brier``, ``ece`` and ``scores.NAME.*``, and with ``curves``.

    Examples
    --------
    >>> report = evaluate([[2.0, 0.0], [0.0, 3.0], [-1.0, -0.5]], [0, 1, 0])
    >>> round(report.metrics["accuracy"], 4), report.metrics["scores.confidence.error_auroc"]
    (0.6667, 1.0)
    """
    resample_count = validate_option("bootstrap", bootstrap, Annotated[int, Interval(0, 100_000)])
    bin_count = validate_option("bins", bins, Annotated[int, Interval(1, 10_000)])

    def plan_analysis(
        source: OutputSource, config: ScoringConfig, **others: OutputSource
    ) -> AnalysisPlan:
        return plan_evaluation(source, config, EvaluationConfig(others, resample_count, bin_count))

    options, names = validate_options(options, ScoringOptions), list_evaluation_metrics()
    secondary = {
        role: data for role, data in (("ood", ood), ("reference", reference)) if data is not None
    }
    inputs = {"outputs": outputs}
    return run_analysis(
        "evaluate", names, plan_analysis, inputs, labels, dataset, options, secondary=secondary
    )
