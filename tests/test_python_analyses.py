"""The Python API of the analyses and the scikit-learn helpers."""

import json

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import uqcli


@pytest.mark.parametrize("command", ["score", "evaluate", "region"])
def test_function_matches_cli_command(uq, save_arrays, labeled_logits, command):
    z, y = labeled_logits
    save_arrays("z.npz", logits=z, labels=y)
    member_paths = [
        save_arrays(f"{member_index}.npz", logits=z[member_index], labels=y)
        for member_index in range(4)
    ]
    expected, function = uq.get_report(command, "z.npz")["metrics"], getattr(uqcli, command)
    labels = [] if command == "region" else [torch.tensor(y)]
    tensors = list(torch.tensor(z, requires_grad=True))
    for report in (
        function(z, *labels),
        function(tensors, *labels, mask=None),
        function(member_paths),
    ):
        assert json.loads(report.to_json())["metrics"] == expected
    assert list(report.rows) == list(uq.get_rows(command, "z.npz"))
    assert "4 members × 600 rows" in str(report)
    report.plot("figure.svg")
    assert report.figure().axes


def test_options_accept_numpy_scalars_and_strings(z):
    report = uqcli.score(z, list("abcde") * 6, predictor=np.int64(1), classes="a,b,c,d,e")
    assert json.loads(report.to_json())["input"]["predictor"] == 1
    assert report.metrics["accuracy"] == (z[1].argmax(-1) == np.arange(30) % 5).mean()


def test_invalid_arguments_are_rejected(z):
    with pytest.raises(TypeError, match="axis"):
        uqcli.score(z, axis=1)
    for call_function, expected_message in (
        (lambda: uqcli.score([[1.0, 2], [3]]), "as an array"),
        (lambda: uqcli.score(z, reduce="median"), "unknown"),
        (lambda: uqcli.score(z, combine="evidence"), "no evidence"),
        (lambda: uqcli.evaluate(z, np.arange(30)), "labels include"),
        (lambda: uqcli.region(z, predictor=0), "mean logits"),
    ):
        with pytest.raises(uqcli.InputError, match=expected_message):
            call_function()


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    "estimator", [make_pipeline(StandardScaler(), LogisticRegression()), GaussianNB()], ids=type
)
def test_softmax_of_estimator_logits_matches_predict_proba(blobs, estimator, class_count):
    x, y = blobs[0], np.array(["c", "a", "b"])[blobs[1] % class_count]
    (logits,) = uqcli.estimator_logits([estimator.fit(x, y)], x)
    np.testing.assert_allclose(softmax(logits, -1), estimator.predict_proba(x), atol=1e-6)


def test_members_fitted_on_different_classes_are_aligned(blobs):
    x, y = blobs
    trees = [
        DecisionTreeClassifier().fit(x[y != excluded_class], y[y != excluded_class])
        for excluded_class in (0, 2)
    ]
    logits = uqcli.estimator_logits(trees, x[y == 1], limit=5)
    np.testing.assert_array_equal(logits, np.broadcast_to([-5, 0, -5], (2, 50, 3)))


def test_bootstrap_members_are_diverse_reproducible_and_include_rare_class(blobs):
    x, y = blobs[0], np.where(np.arange(150) == 7, 3, blobs[1])
    members, refitted_members = (
        uqcli.bootstrap_ensemble(RandomForestClassifier(3), x, y, 6) for _ in range(2)
    )
    assert all(len(member.classes_) == 4 for member in members)
    logits = uqcli.estimator_logits(members, x)
    np.testing.assert_array_equal(logits, uqcli.estimator_logits(refitted_members, x))
    assert uqcli.bregman_information(logits).max() > 0.1


def test_unsupported_estimators_are_rejected(blobs):
    with pytest.raises(ValueError, match="ovr"):
        uqcli.estimator_logits([SVC(decision_function_shape="ovo").fit(*blobs)], blobs[0])
    with pytest.raises(ValueError, match="not fitted"):
        uqcli.estimator_logits([SVC()], blobs[0])
    with pytest.raises(ValueError, match="precomputed"):
        uqcli.bootstrap_ensemble(SVC(kernel="precomputed"), *blobs)
