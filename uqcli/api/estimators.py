"""Ensembles of scikit-learn classifiers, and their logits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.utils import get_tags, resample
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import check_is_fitted


def estimator_logits(estimators: Sequence[Any], x: Any, *, limit: float = 16.0) -> np.ndarray:
    """Compute the logits of fitted scikit-learn classifiers.

    They are the decision function where there is one, and otherwise the log-probabilities.

    Parameters
    ----------
    estimators : sequence of classifiers
        The members.
    x : array-like of shape (rows, features)
        The inputs.
    limit : float, default=16.0
        How far a log-probability may lie below its row's highest, since trees and neighbors give
        exact zeros. A class that a member never saw lies this far below too.

    Returns
    -------
    ndarray of shape (members, rows, classes)
        The classes are those of all members, sorted.

    Examples
    --------
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> tree = DecisionTreeClassifier().fit([[0], [1]], ["no", "yes"])
    >>> estimator_logits([tree], [[0]])
    array([[[  0., -16.]]])
    """
    estimators = [estimators] if hasattr(estimators, "fit") else list(estimators)
    if not estimators or not limit > 0:
        raise ValueError("there must be an estimator, and a limit above 0")
    for estimator in estimators:
        check_is_fitted(estimator)
        if getattr(getattr(estimator, "classes_", None), "ndim", None) != 1:
            raise ValueError(f"{estimator!r} is not a classifier with one output")
    classes = np.unique(np.concatenate([estimator.classes_ for estimator in estimators]))
    members = []
    for estimator in estimators:
        logits = aligned = _compute_logits(estimator, x, limit)
        if not np.array_equal(classes, estimator.classes_):
            aligned = np.repeat(logits.max(axis=1, keepdims=True) - limit, len(classes), axis=1)
            aligned[:, classes.searchsorted(estimator.classes_)] = logits
        members.append(aligned)
    return np.stack(members)


def bootstrap_ensemble(
    estimator: Any, x: Any, y: Any, members: int = 10, *, seed: int = 0, jobs: int | None = None
) -> list[Any]:
    """Fit copies of a classifier, each to its own resample of the rows and with its own seed.

    Parameters
    ----------
    estimator : scikit-learn classifier or pipeline
        It is cloned, and stays unchanged.
    x : array-like of shape (rows, features)
        The training inputs.
    y : array-like of shape (rows,)
        Their labels. Rows are resampled within each class, so every member sees every class.
    members : int, default=10
        The number of copies.
    seed : int, default=0
        Determines the resamples and every ``random_state``.
    jobs : int, optional
        The number of processes, as scikit-learn's ``n_jobs``.

    Returns
    -------
    list of fitted classifiers

    Examples
    --------
    >>> from sklearn.naive_bayes import GaussianNB
    >>> x, y = [[0.0], [0.1], [0.2], [1.0], [1.1], [1.2]], [0, 0, 0, 1, 1, 1]
    >>> estimator_logits(bootstrap_ensemble(GaussianNB(), x, y, members=3), x).shape
    (3, 6, 2)
    """
    if members < 1:
        raise ValueError(f"members must be at least 1, not {members}")
    if get_tags(estimator).input_tags.pairwise:
        raise ValueError("a precomputed kernel or distance matrix cannot be resampled by its rows")
    seeds = np.random.SeedSequence(seed).generate_state(members).tolist()
    return list(Parallel(jobs)(delayed(_fit_member)(estimator, x, y, state) for state in seeds))


def _compute_logits(estimator: Any, x: Any, limit: float) -> np.ndarray:
    """Return logits of shape (rows, the estimator's classes)."""
    if not hasattr(estimator, "decision_function"):
        with np.errstate(divide="ignore"):
            logits = np.log(np.asfortranarray(estimator.predict_proba(x), np.float64))
        return np.asarray(np.maximum(logits, logits.max(axis=1, keepdims=True) - limit))
    scores = np.asarray(estimator.decision_function(x), np.float64)
    if scores.ndim == 1:
        return np.column_stack([np.zeros_like(scores), scores])
    parameters = estimator.get_params() if hasattr(estimator, "get_params") else {}
    shapes = [v for name, v in parameters.items() if name.endswith("decision_function_shape")]
    if "ovo" in shapes or scores.shape[1] != len(estimator.classes_):
        raise ValueError(f"{estimator!r} has no score per class: use decision_function_shape='ovr'")
    return scores


def _fit_member(estimator: Any, x: Any, y: Any, seed: int) -> Any:
    member = clone(estimator)
    member.set_params(
        **{name: seed for name in member.get_params() if name.endswith("random_state")}
    )
    return member.fit(*resample(x, y, stratify=y, random_state=seed))
