"""The metrics of an evaluation, computed from per-row columns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from uqcli.config.types import Columns
from uqcli.metrics.bootstrap import compute_bootstrap_intervals
from uqcli.metrics.calibration import DEFAULT_BIN_COUNT, compute_ece
from uqcli.metrics.ranking import Ranking, compute_error_metrics, compute_ood_metrics
from uqcli.runtime.threads import map_columns

ZERO_PROBABILITY_ROWS = "zero_probability_rows"

type Metrics = dict[str, float]


class Rankings(NamedTuple):
    """One score's rankings of misclassified and out-of-distribution rows, and their metrics."""

    errors: Ranking | None
    ood: Ranking | None
    metrics: Metrics


def list_required_columns(*, is_ensemble: bool = False, has_soft_labels: bool = False) -> list[str]:
    """List the input columns of `compute_prediction_metrics`."""
    losses = ["correct", "confidence", "nll", "brier"]
    losses += ["ensemble_nll"] * (is_ensemble or has_soft_labels)
    return [*losses, *["bi"] * is_ensemble, *["noise"] * has_soft_labels]


def list_metric_names(*, is_ensemble: bool, has_soft_labels: bool) -> list[str]:
    """List the keys that `compute_prediction_metrics` returns."""
    column_names = list_required_columns(is_ensemble=is_ensemble, has_soft_labels=has_soft_labels)
    return list(compute_prediction_metrics(dict.fromkeys(column_names, np.ones(1))))


def compute_prediction_metrics(losses: Columns, bin_count: int = DEFAULT_BIN_COUNT) -> Metrics:
    """Return accuracy, NLL, Brier score, ECE, and the NLL decomposition that `losses` supports.

    Only the columns `correct` and `confidence` are required; they give `accuracy` and `ece`.
    """
    if not losses:
        return {}
    means = {name: float(values.mean(dtype=np.float64)) for name, values in losses.items()}
    metrics = {"accuracy": means["correct"]}
    metrics |= {name: means[name] for name in ("nll", "brier") if name in means}
    metrics["ece"] = compute_ece(losses["confidence"], losses["correct"], bin_count)
    if "nll" in losses:
        metrics[ZERO_PROBABILITY_ROWS] = int(np.isinf(losses["nll"]).sum())
    terms, bi = {}, means.get("bi", 0.0)
    if "ensemble_nll" in means:
        # For any label, the members' mean NLL equals the NLL of the mean logits plus BI.
        nll = means["ensemble_nll"]
        terms = {"member_nll": nll + bi, "ensemble_nll": nll, "bi": bi}
    if "noise" in means:
        terms |= {"noise": means["noise"], "bias": max(0.0, nll - means["noise"]), "variance": bi}
    return metrics | {f"decomposition.{name}": value for name, value in terms.items()}


def compute_rankings(
    in_distribution: Columns, ood: Columns, thread_count: int = 1
) -> dict[str, Rankings]:
    """Rank the rows by each uncertainty column. With labels, `in_distribution` has `correct`."""
    correct = in_distribution.get("correct")

    def rank_rows(score: str) -> Rankings:
        values, error_ranking, ood_ranking = in_distribution[score], None, None
        metrics: Metrics = {}
        if correct is not None:
            error_ranking = Ranking(values[correct], values[~correct])
            metrics |= compute_error_metrics(error_ranking)
        if ood:
            ood_ranking = Ranking(values, ood[score])
            metrics |= compute_ood_metrics(ood_ranking, Ranking(-ood[score], -values))
        return Rankings(error_ranking, ood_ranking, metrics)

    scores = [name for name in in_distribution if name != "correct"]
    return map_columns(scores, rank_rows, len(in_distribution[scores[0]]), thread_count)


def collect_score_metrics(rankings: Mapping[str, Rankings]) -> Metrics:
    """Flatten the metrics of `rankings` to the keys `scores.NAME.METRIC`."""
    return {
        f"scores.{score}.{name}": value
        for score, ranking in rankings.items()
        for name, value in ranking.metrics.items()
    }


def compute_curves(rankings: Mapping[str, Rankings]) -> dict[str, Any]:
    """Return the risk-coverage and ROC curves, by curve name and then by score."""
    curves: dict[str, Any] = {"risk_coverage": {}, "error_roc": {}, "ood_roc": {}}
    for score, (errors, ood, _) in rankings.items():
        if errors:
            curves["risk_coverage"][score] = errors.compute_risk_coverage_curve()
        if errors and errors.has_both_classes:
            curves["error_roc"][score] = errors.compute_roc_curve()
        if ood:
            curves["ood_roc"][score] = ood.compute_roc_curve()
    return {name: by_score for name, by_score in curves.items() if by_score}


def compute_intervals(
    losses: Columns,
    in_distribution: Columns,
    ood: Columns,
    resample_count: int,
    thread_count: int,
    bin_count: int = DEFAULT_BIN_COUNT,
) -> Metrics:
    """Return bootstrap intervals of the prediction metrics and of the score metrics."""

    def compute_metrics(losses: Columns, in_distribution: Columns, ood: Columns) -> Metrics:
        score_metrics = collect_score_metrics(compute_rankings(in_distribution, ood))
        return compute_prediction_metrics(losses, bin_count) | score_metrics

    samples = [losses, in_distribution, ood]
    return compute_bootstrap_intervals(compute_metrics, samples, resample_count, thread_count)


@np.errstate(over="ignore")
def compute_perplexity(mean_nll: float) -> float:
    """Return exp(`mean_nll`), which is infinite where `math.exp` would raise."""
    return float(np.exp(mean_nll))
