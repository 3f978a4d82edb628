"""`uq evaluate`, against scikit-learn, SciPy and the definitions."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from executors import compute_columns, parametrize_executor
from scipy.special import log_softmax, rel_entr, softmax
from scipy.stats import entropy
from sklearn import metrics as sklearn_metrics

import uqcli
from uqcli.metrics.ranking import Ranking


def convert_to_uncertainties(columns):
    """Return `columns` in float64, with signs such that higher values are more uncertain."""
    scores = {name: values.astype(float) for name, values in columns.items()}
    return scores | {name: -scores[name] for name in ("confidence", "margin")}


def test_metrics_match_scikit_learn(uq, save_arrays, labeled_logits, rng):
    z, y = labeled_logits
    save_arrays("z.npz", logits=z, labels=y)
    save_arrays("ood.npy", 2 * rng.normal(size=(4, 250, 5)).astype("f4"))
    metrics = uq.get_report("evaluate z.npz --ood ood.npy")["metrics"]
    p = softmax(z.mean(0, dtype=float), -1)
    assert metrics["accuracy"] == sklearn_metrics.accuracy_score(y, p.argmax(-1))
    assert metrics["nll"] == pytest.approx(sklearn_metrics.log_loss(y, p), abs=1e-6)
    assert metrics["brier"] == pytest.approx(sklearn_metrics.brier_score_loss(y, p), abs=1e-6)
    bin_indices, calibration_gaps = np.ceil(15 * p.max(-1)), p.max(-1) - (p.argmax(-1) == y)
    expected_ece = sum(
        abs(calibration_gaps[bin_indices == bin_index].sum()) for bin_index in range(16)
    ) / len(y)
    assert metrics["ece"] == pytest.approx(expected_ece, abs=1e-6)

    in_distribution_scores, ood_scores = (
        convert_to_uncertainties(uq.get_rows("score", name)) for name in ("z.npz", "ood.npy")
    )
    is_ood = np.arange(850) >= 600
    assert len(metrics["scores"]) == 8
    for score_name, actual in metrics["scores"].items():
        all_scores = np.concatenate([in_distribution_scores[score_name], ood_scores[score_name]])
        fpr, tpr, _ = sklearn_metrics.roc_curve(~is_ood, -all_scores, drop_intermediate=False)
        expected = {
            "error_auroc": sklearn_metrics.roc_auc_score(
                p.argmax(-1) != y, in_distribution_scores[score_name]
            ),
            "ood_auroc": sklearn_metrics.roc_auc_score(is_ood, all_scores),
            "ood_aupr": sklearn_metrics.average_precision_score(is_ood, all_scores),
            "ood_aupr_in": sklearn_metrics.average_precision_score(~is_ood, -all_scores),
            "ood_fpr95": fpr[np.argmax(tpr >= 0.95)],
        }
        assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=2e-5), (
            score_name
        )


@pytest.mark.parametrize("seed", range(20))
def test_tied_scores_are_averaged_over_permutations(seed):
    rng = np.random.default_rng(seed)
    scores, is_error = rng.integers(3, size=6), rng.random(6) < 0.5
    orders = [
        order
        for order in map(list, itertools.permutations(range(6)))
        if (np.diff(scores[order]) >= 0).all()
    ]
    cumulative_errors = np.mean([is_error[order].cumsum() for order in orders], axis=0)
    ranking = Ranking(scores[~is_error], scores[is_error])
    assert ranking.compute_risk_coverage_curve()["risk"] == pytest.approx(
        cumulative_errors / np.arange(1, 7)
    )
    assert ranking.compute_aurc() == pytest.approx((cumulative_errors / np.arange(1, 7)).mean())
    assert ranking.compute_augrc() == pytest.approx(
        np.trapezoid([0, *cumulative_errors / 6], dx=1 / 6)
    )
    if ranking.has_both_classes:
        curve = ranking.compute_roc_curve()
        assert np.trapezoid(curve["tpr"], curve["fpr"]) == pytest.approx(
            sklearn_metrics.roc_auc_score(is_error, scores)
        )


@pytest.mark.parametrize("seed", range(5))
def test_metrics_are_invariant_to_row_order(seed):
    rng = np.random.default_rng(seed)
    # Sampling from at most 12 distinct rows makes nearly every score a tie.
    distinct_logits = rng.integers(-3, 4, size=(3, 12, 4)).astype(np.float32)
    z = distinct_logits[:, rng.integers(12, size=300)]
    ood_logits = distinct_logits[:, rng.integers(6, size=90)]
    y = rng.integers(4, size=300)

    def compute_results(row_indices, ood_indices):
        report = uqcli.evaluate(
            z[:, row_indices], y[row_indices], ood=ood_logits[:, ood_indices], bootstrap=20
        )
        calibration = uqcli.calibrate(z[:, row_indices], y[row_indices])
        curves = (
            report.curves["rejection"]["bi"]["accuracy"],
            report.curves["risk_coverage"]["bi"]["risk"],
        )
        fitted_parameters = [
            calibration.temperature,
            calibration.conformal_rule.threshold,
            *calibration.thresholds.values(),
        ]
        return [*report.metrics.values(), *fitted_parameters, *itertools.chain(*curves)]

    actual = compute_results(rng.permutation(300), rng.permutation(90))
    assert actual == pytest.approx(compute_results(np.arange(300), np.arange(90)), rel=1e-7)


def test_metrics_are_invariant_to_thread_count(rng):
    z, y = rng.standard_normal((2, 120_000, 6), np.float32), rng.integers(6, size=120_000)
    single_threaded, multithreaded = (
        uqcli.evaluate(z, y, threads=thread_count).metrics for thread_count in (1, 16)
    )
    assert single_threaded == pytest.approx(multithreaded, rel=1e-6)


@parametrize_executor
@pytest.mark.parametrize("has_soft_labels", [False, True])
def test_losses_match_definitions(executor, labeled_logits, rng, has_soft_labels):
    z, y = labeled_logits
    q = softmax(rng.normal(size=(600, 5)), -1) if has_soft_labels else np.eye(5)[y]
    actual = compute_columns(
        executor, ["nll", "brier", "correct"], z, labels=q if has_soft_labels else y
    )
    log_p = log_softmax(z.mean(0, dtype=float), -1)
    squared_distances = ((np.exp(log_p)[:, None] - np.eye(5)) ** 2).sum(-1)
    np.testing.assert_allclose(actual["nll"], -(q * log_p).sum(-1), rtol=1e-5)
    np.testing.assert_allclose(
        actual["brier"], (q * squared_distances).sum(-1), rtol=1e-4, atol=1e-6 * has_soft_labels
    )
    np.testing.assert_array_equal(actual["correct"], log_p.argmax(-1) == q.argmax(-1))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("confidences", "expected_ece"),
    [((0.95, 1.0), 0.475), ((0.6, 0.59), 0.095), ((0.6, 0.61), 0.505), ((0.8, 0.75), 0.275)],
)
def test_ece_bins_are_right_closed(dtype, confidences, expected_ece):
    probs = np.array([[confidence, 1 - confidence] for confidence in confidences], dtype)
    assert uqcli.evaluate(probs, [0, 1]).metrics["ece"] == pytest.approx(expected_ece, abs=1e-6)


def test_saturated_confidence_detects_errors():
    z = np.array([[0, 30], [0, 40], [0, 50]], np.float32)
    metrics = uqcli.evaluate(z, [0, 1, 1]).metrics
    assert metrics["scores.confidence.error_auroc"] == metrics["scores.margin.error_auroc"] == 1


@pytest.mark.parametrize("options", ["", "--combine probs", "--predictor 1"])
def test_decomposition_terms_sum_to_member_nll(uq, save_arrays, labeled_logits, options):
    z, y = labeled_logits
    terms = uq.get_report(f"evaluate {save_arrays('z.npz', logits=z, labels=y)} {options}")[
        "metrics"
    ]["decomposition"]
    member_nll = -log_softmax(z.astype(float), -1)[:, np.arange(600), y].mean()
    assert terms["member_nll"] == pytest.approx(member_nll, abs=1e-6)
    assert terms["ensemble_nll"] == pytest.approx(
        sklearn_metrics.log_loss(y, softmax(z.mean(0, dtype=float), -1)), abs=1e-6
    )
    assert terms["ensemble_nll"] + terms["bi"] == pytest.approx(member_nll, abs=1e-6)


def test_soft_label_nll_decomposes_into_noise_bias_and_variance(
    uq, save_arrays, labeled_logits, rng
):
    z, q = labeled_logits[0], rng.multinomial(6, [0.2] * 5, 600) / 6
    terms = uq.get_report("evaluate", save_arrays("z.npz", logits=z, labels=q))["metrics"][
        "decomposition"
    ]
    assert terms["noise"] == pytest.approx(entropy(q, axis=-1).mean(), abs=1e-6)
    assert terms["bias"] == pytest.approx(
        rel_entr(q, softmax(z.mean(0, dtype=float), -1)).sum(-1).mean(), abs=1e-6
    )
    expected_nll = -(q * log_softmax(z.astype(float), -1)).sum(-1).mean()
    assert terms["noise"] + terms["bias"] + terms["variance"] == pytest.approx(
        expected_nll, abs=1e-6
    )


def test_rejection_curves_use_reference_thresholds(uq, save_arrays, labeled_logits):
    z, y = labeled_logits
    save_arrays("shifted.npz", logits=1.3 * z[:, 300:], labels=y[300:])
    save_arrays("clean.npy", z[:, :300])
    report = uq.get_report("evaluate shifted.npz --reference clean.npy --predictor 0")
    test_scores, reference_scores = (
        convert_to_uncertainties(uq.get_rows("score --predictor 0", path))
        for path in ("shifted.npz", "clean.npy")
    )
    log_p = log_softmax(1.3 * z[0, 300:].astype(float), -1)
    for score_name in ("bi", "confidence"):
        curve = report["curves"]["rejection"][score_name]
        for quantile, coverage, accuracy, nll in list(zip(*curve.values(), strict=True))[9::10]:
            is_accepted = (
                test_scores[score_name]
                <= np.sort(reference_scores[score_name])[round(300 * quantile) - 1]
            )
            assert coverage == is_accepted.mean()
            assert accuracy == (log_p.argmax(-1) == y[300:])[is_accepted].mean()
            assert nll == pytest.approx(
                -log_p[np.arange(300), y[300:]][is_accepted].mean(), rel=1e-5
            )
    assert "reference's 0.9 quantile" in uq("evaluate shifted.npz --reference clean.npy").stdout


def test_bootstrap_intervals_match_normal_approximation(uq, save_arrays, labeled_logits):
    save_arrays("z.npz", logits=labeled_logits[0], labels=labeled_logits[1])
    command_line = (
        "evaluate z.npz --scores bi --bootstrap 600 --fail-if intervals.accuracy.low<0.99"
    )
    metrics = uq.get_report(command_line, status=3)["metrics"]
    accuracy, interval = metrics["accuracy"], metrics["intervals"]["accuracy"]
    half_width = 1.96 * np.sqrt(accuracy * (1 - accuracy) / 600)
    assert [interval["low"], interval["high"]] == pytest.approx(
        [accuracy - half_width, accuracy + half_width], abs=0.006
    )
    auroc_interval = metrics["intervals"]["scores"]["bi"]["error_auroc"]
    assert auroc_interval["low"] < metrics["scores"]["bi"]["error_auroc"] < auroc_interval["high"]
    assert "95% interval" in uq(command_line).stdout


def test_undefined_metrics_are_null_with_reason(uq, save_arrays):
    save_arrays("p.npz", probs=np.array([[1, 0], [0.2, 0.8], [1, 0]]), labels=np.array([0, 1, 1]))
    report = uq.get_report("evaluate p.npz --fail-if nll>100", status=3)
    assert (report["metrics"]["nll"], report["metrics"]["zero_probability_rows"]) == (None, 1)
    assert "probability of 0 in 1 row" in report["undefined"]["nll"]
    report = uq.get_report("evaluate p.npz --labels", save_arrays("y.npy", [0, 1, 0]))
    assert report["metrics"]["scores"]["entropy"] == {"error_auroc": None, "aurc": 0, "augrc": 0}
    assert "every prediction is correct" in report["undefined"]["scores.entropy.error_auroc"]
    assert (
        "every prediction is correct"
        in uq("evaluate p.npz --labels y.npy --format markdown").stdout
    )


def test_evaluation_report_is_accepted_as_baseline(uq, save_arrays, labeled_logits):
    save_arrays("z.npz", logits=labeled_logits[0], labels=labeled_logits[1])
    with open("old.json", "w") as file:
        file.write(uqcli.evaluate("z.npz").to_json())
    result = uq("evaluate z.npz --predictor 0 --baseline old.json --fail-if nll>1.1*baseline")
    assert result.exit_code == 3


@pytest.mark.parametrize(
    ("corrupt_labels", "expected_message"),
    [
        (lambda y: y[:-1], "has 600 rows, but its labels have shape (599,)"),
        (lambda y: y + 1, "seem to count from 1"),
        (lambda y: y - 1, "labels include -1"),
        (lambda y: y + 0.5, "not a class"),
        (lambda y: np.eye(5)[y] * 3, "not a distribution"),
        (lambda y: np.eye(6)[y], "6 columns"),
        (lambda y: np.array(list("abcde"))[y], "--classes a,b,c"),
    ],
)
def test_invalid_labels_are_rejected(
    uq, save_arrays, labeled_logits, corrupt_labels, expected_message
):
    z, y = labeled_logits
    assert expected_message in uq.get_error(
        "evaluate", save_arrays("z.npy", z), "--labels", save_arrays("y.npy", corrupt_labels(y))
    )
    assert "--labels none" in uq.get_error(
        "score", save_arrays("z.npz", logits=z, labels=corrupt_labels(y))
    )
    assert uq.get_report("bi z.npz")["metrics"] == uq.get_report("bi z.npy")["metrics"]


def test_missing_labels_and_incompatible_ood_input_are_rejected(uq, save_arrays, z):
    save_arrays("z.npy", z)
    save_arrays("one.npy", z[0])
    save_arrays("probs.npy", softmax(z, -1))
    assert "no labels" in uq.get_error("evaluate z.npy")
    assert "members 4, but --ood one.npy has 1" in uq.get_error("evaluate z.npy --ood one.npy")
    assert "kind logits" in uq.get_error("evaluate z.npy --ood probs.npy")
    assert "needs labels" in uq.get_error("evaluate z.npy --ood z.npy --fail-if ece>0")
    assert "holds nothing of that name" in uq.get_error("evaluate z.npy --labels y")


def test_any_mode_of_soft_label_counts_as_correct():
    assert uqcli.evaluate([[2.0, 0], [0, 2.0]], np.full((2, 2), 0.5)).metrics["accuracy"] == 1


@pytest.mark.parametrize(
    ("options", "metric_name", "requirement"),
    [
        ("--bootstrap 5", "intervals.scores.bi.ood_auroc.low", "out-of-distribution inputs"),
        ("--ood z.npz", "ood_rejected_rate", "a calibration"),
        ("", "decomposition.noise", "label distributions"),
    ],
)
def test_gate_error_names_missing_requirement(
    uq, save_arrays, labeled_logits, options, metric_name, requirement
):
    save_arrays("z.npz", logits=labeled_logits[0], labels=labeled_logits[1])
    assert f"needs {requirement}," in uq.get_error(
        f"evaluate z.npz {options} --fail-if {metric_name}<1"
    )


@pytest.mark.parametrize("bin_count", [10, 15])
def test_top_class_table_matches_the_full_probabilities(uq, rng, bin_count):
    # Stated confidences are round numbers, which lie on the edges of the bins.
    confidences = rng.choice([0.6, 0.7, 0.8, 0.9, 1.0], 300)
    is_correct = rng.random(300) < 0.7
    lines = [
        f"{p},cat,{'cat' if c else 'dog'}" for p, c in zip(confidences, is_correct, strict=True)
    ]
    Path("top.csv").write_text("\n".join(["confidence,predicted_label,true_label", *lines]))
    metrics = uq.get_report(f"evaluate top.csv --bins {bin_count}")["metrics"]
    bins = np.ceil(np.round(confidences * bin_count, 9)).astype(int)
    assert list(metrics) == ["accuracy", "ece", "scores"]
    assert metrics["accuracy"] == pytest.approx(is_correct.mean())
    assert metrics["ece"] == pytest.approx(
        abs(np.bincount(bins, confidences - is_correct)).sum() / 300
    )
    assert metrics["scores"]["confidence"]["error_auroc"] == pytest.approx(
        sklearn_metrics.roc_auc_score(is_correct, confidences)
    )
    assert "the top class only" in uq.get_error("evaluate top.csv --scores entropy")
