"""`uq score`, `uq bi`, `uq divergence` and `uq edl-predict` as functions."""

from typing import Any, Unpack

from uqcli.analysis import scores
from uqcli.analysis.divergence import list_divergence_metrics, plan_divergence
from uqcli.api.arguments import is_module, is_path
from uqcli.api.running import run_analysis
from uqcli.config.options import ScoringOptions, to_list, validate_options
from uqcli.report.data import CANDIDATE_PREFIX
from uqcli.report.report import Report


def score(
    outputs: Any, labels: Any = None, *, dataset: Any = None, **options: Unpack[ScoringOptions]
) -> Report:
    """Compute every uncertainty score that applies, for each row, as ``uq score`` does.

    Parameters
    ----------
    outputs : array, tensor, DataFrame, path, torch.nn.Module, or a list of them
        Logits, probabilities or evidence of shape (rows, classes) or (members, rows, classes), on
        any device. A list has one entry per member. With `dataset`: checkpoints or modules.
    labels : array, tensor, DataFrame or str, optional
        A class per row, of shape (rows,), or a distribution, of shape (rows, classes). A string
        names a file, a tensor or a column. By default, stored labels are used.
    dataset : str, path, array, (x, y), DataFrame or DataLoader, optional
        The data to run the models on. Batches are ``x``, ``(x, y)`` or a mapping.
    **options
        The options of the command, with underscores for hyphens, such as `scores`, `kind`,
        `calibration`, `fail_if`, `baseline`, `output`, `plot` and `device`. With
        ``retain_rows=False``, the report holds neither per-row results nor a figure.

    Returns
    -------
    Report
        ``rows`` has ``prediction``, ``confidence`` and each score, of shape (rows,).

    Raises
    ------
    InputError
        If the input or an option is invalid.

    Examples
    --------
    >>> score([[2.0, 0.0], [-1.0, -1.0]]).rows["entropy"].round(4)
    array([0.3653, 0.6931])
    """
    options = validate_options(options, ScoringOptions)
    names = scores.list_possible_metrics(scores.SCORE_SPEC)
    return run_analysis(
        "score", names, scores.plan_scores, {"outputs": outputs}, labels, dataset, options
    )


def score_ensemble(
    outputs: Any, *, labels: Any = None, dataset: Any = None, **options: Unpack[ScoringOptions]
) -> Report:
    """Compute the Bregman Information of an ensemble, for each row, as ``uq bi`` does.

    Parameters
    ----------
    outputs : array, tensor, path, or a list with one entry per member
        Of shape (members, rows, classes). With `dataset`: checkpoints or modules, or a single one
        with `mc_dropout` or `tta`.
    labels, dataset, **options
        As in `score`. Labels only leave out the rows that are labeled -100.

    Returns
    -------
    Report
        With the metrics ``bi.mean``, ``bi.p95`` and so on, and ``agreement_rate``.

    Examples
    --------
    >>> round(score_ensemble([[[2.0, 0.0]], [[0.0, 2.0]]]).metrics["bi.mean"], 4)
    0.4338
    """
    options = validate_options(options, ScoringOptions)
    names = scores.list_possible_metrics(scores.BI_SPEC)
    return run_analysis(
        "bi", names, scores.plan_ensemble, {"outputs": outputs}, labels, dataset, options
    )


def score_divergence(
    outputs_a: Any,
    outputs_b: Any,
    *other_candidates: Any,
    labels: Any = None,
    dataset: Any = None,
    **options: Unpack[ScoringOptions],
) -> Report:
    """Compute KL(softmax A || softmax B), for each row, as ``uq divergence`` does.

    Parameters
    ----------
    outputs_a, outputs_b : array, tensor, DataFrame, path or torch.nn.Module
        The reference model and the candidate, each of shape (rows, classes). A side with one more
        axis is an ensemble, and is averaged.
    *other_candidates
        Further candidates. `outputs_b` may also be a list of paths or modules.
    labels, dataset, **options
        As in `score`.

    Returns
    -------
    Report
        With the metrics ``divergence.mean``, ``divergence.p99`` and so on, and ``flip_rate``.
        Language models add ``perplexity.*``, ``delta_probability.*`` and ``by_confidence.*``. With
        several candidates, each name starts with ``candidates.0.``, ``candidates.1.`` and so on.

    Examples
    --------
    >>> report = score_divergence([[2.0, 0.0]], [[-1.0, 0.0]], fail_if="flip_rate>0.01")
    >>> report.metrics["flip_rate"], report.passed
    (1.0, False)
    """
    options = validate_options(options, ScoringOptions)
    items = to_list(outputs_b)
    is_candidate_list = items and all(is_path(item) or is_module(item) for item in items)
    first, *others = *(items if is_candidate_list else [outputs_b]), *other_candidates
    names = list_divergence_metrics(1 + len(others))
    if not others:
        # A script may not know how many files its pattern matches.
        rules = to_list(options.get("fail_if"))
        options["fail_if"] = [rule.strip().removeprefix(f"{CANDIDATE_PREFIX}*.") for rule in rules]
    sides = {"outputs_a": outputs_a, "outputs_b": first}
    sides |= {f"candidate {index}": item for index, item in enumerate(others, 1)}
    return run_analysis(
        "divergence", names, plan_divergence, sides, labels, dataset, options, layout="sides"
    )


def score_evidence(
    outputs: Any, labels: Any = None, *, dataset: Any = None, **options: Unpack[ScoringOptions]
) -> Report:
    """Compute vacuity, beliefs and probabilities, for each row, as ``uq edl-predict`` does.

    Parameters
    ----------
    outputs : array, tensor, DataFrame, path or torch.nn.Module
        Non-negative evidence of shape (rows, classes). With `dataset`: an evidential checkpoint,
        or a module such as `uqcli.edl.EDLClassifier`.
    labels, dataset, **options
        As in `score`.

    Returns
    -------
    Report
        ``rows`` has ``vacuity``, of shape (rows,), and ``probabilities``, ``beliefs`` and
        ``evidence``, of shape (rows, classes).

    Examples
    --------
    >>> score_evidence([[8.0, 0.0], [0.0, 0.0]]).rows["vacuity"]
    array([0.2, 1. ])
    """
    options = validate_options(options, ScoringOptions)
    names = scores.list_possible_metrics(scores.EVIDENCE_SPEC)
    inputs = {"outputs": outputs}
    return run_analysis(
        "edl-predict",
        names,
        scores.plan_evidence,
        inputs,
        labels,
        dataset,
        options,
        layout="evidence",
    )
