"""Metrics of published models, whose outputs are read from the UQ_TEST_DATA directory."""

import numpy as np
import pytest
import torch
from reference import assert_exact, compute_exact_bi, compute_scipy_divergence
from safetensors.numpy import load_file

import uqcli


def assert_metrics_match_published(report, expected):
    """Assert that the metrics of `report` round to the decimal strings in `expected`."""
    actual = {
        name: f"{report['metrics'][name]:.{len(text) - 2}f}" for name, text in expected.items()
    }
    assert actual == expected


def test_cifar10_resnet_scores_match_reference_values(uq, save_arrays, published_directory):
    path = published_directory / "cifar10_four_resnets.safetensors"
    report, tensors = uq.get_report("bi", path), load_file(path)
    expected = {"mean": 0.121710, "p50": 1.71942e-5, "p95": 0.921393, "max": 3.62128}
    for name, value in (expected | {"min": 1.3704e-12}).items():
        assert report["metrics"]["bi"][name] == pytest.approx(value, rel=4e-5, abs=0)
    assert report["top"][0]["row"] == 1804

    columns = uq.get_rows("bi", path)
    assert (columns["prediction"] == tensors["labels"]).mean() == 0.9453
    assert_exact(columns["bi"], compute_exact_bi(tensors["logits"]))

    input_paths = (
        save_arrays("a.npy", tensors["logits"][0]),
        save_arrays("b.npy", tensors["logits"][3]),
    )
    metrics = uq.get_report("divergence", *input_paths)["metrics"]
    assert metrics["divergence"]["mean"] == pytest.approx(0.424194, abs=1e-6)
    assert metrics["flip_rate"] == 0.0772


def test_divergence_of_npz_probabilities_matches_scipy(uq, published_directory):
    paths = sorted((published_directory / "netcal").glob("*.npz"))
    log_probabilities = []
    for path in paths:
        with np.load(path) as archive:
            log_probabilities.append(np.log(archive["predictions"].astype(float)))
    assert_exact(
        uq.get_rows("divergence", *paths)["divergence"],
        compute_scipy_divergence(*log_probabilities),
    )


def test_divergence_from_bfloat16_copy_matches_scipy(uq, save_arrays, published_directory):
    path = published_directory / "eurosat_logits.pt"
    logits = torch.load(path, map_location="cpu", weights_only=True)
    actual = uq.get_rows("divergence", path, save_arrays("copy.pt", logits.bfloat16()))[
        "divergence"
    ]
    expected = compute_scipy_divergence(logits, logits.bfloat16().float())
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-15)


@pytest.mark.parametrize("dataset_name", ["20news", "imdb"])
def test_probabilities_with_zeros_or_values_above_one_are_accepted(
    uq, save_arrays, published_directory, dataset_name
):
    path = published_directory / f"cleanlab/{dataset_name}_test_set_pyx.npy"
    report = uq.get_report("divergence", path, save_arrays("copy.npy", np.load(path)))
    assert report["input"]["kind"] == "probs"
    assert report["metrics"]["divergence"]["max"] == 0


def test_sigmoid_outputs_are_rejected_as_class_probabilities(uq, published_directory):
    assert "not to 1" in uq.get_error("bi", *(published_directory / "ecg_10seeds").glob("*.npy"))


def test_cifar10_resnet_evaluation_matches_reference_values(uq, published_directory):
    metrics = uq.get_report("evaluate", published_directory / "cifar10_four_resnets.safetensors")[
        "metrics"
    ]
    expected = {"member_nll": 0.356460, "ensemble_nll": 0.234749, "bi": 0.121710}
    assert metrics["decomposition"] == pytest.approx(expected, abs=1e-6)
    assert metrics["accuracy"] == 0.9453


@pytest.mark.parametrize(
    ("model_name", "expected"),
    [
        ("cifar10_resnet-20", {"ece": "0.03896", "accuracy": "0.9260", "nll": "0.2815"}),
        ("cifar100_resnet-20", {"ece": "0.10339", "accuracy": "0.6883", "nll": "1.2253"}),
        ("agnews_gpt2", {"ece": "0.184"}),
        ("sst2_gpt2", {"ece": "0.200"}),
        ("pneumoniamnist_resnet50", {"ece": "0.077"}),
    ],
)
def test_calibration_errors_match_published_values(uq, published_directory, model_name, expected):
    model_directory = published_directory / "expected_cost" / model_name
    assert_metrics_match_published(
        uq.get_report(
            "evaluate", model_directory / "scores.npy", "--labels", model_directory / "targets.npy"
        ),
        expected,
    )


@pytest.mark.parametrize(
    ("model_name", "expected"),
    [
        ("cifar10_resnet-20", {"temperature": "1.670", "nll": "0.2324"}),
        ("cifar100_resnet-20", {"temperature": "1.440", "nll": "1.1220"}),
    ],
)
def test_fitted_temperatures_match_reference_values(uq, published_directory, model_name, expected):
    model_directory = published_directory / "expected_cost" / model_name
    command_line = "calibrate -o cal.json --labels"
    assert_metrics_match_published(
        uq.get_report(
            command_line, model_directory / "targets.npy", model_directory / "scores.npy"
        ),
        expected,
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            "netcal/lenet-5-cifar-10.npz --labels ground_truth",
            {"accuracy": "0.5308", "ece": "0.10789"},
        ),
        (
            "netcal/wideresnet-16-4-cifar-10.npz --labels ground_truth",
            {"accuracy": "0.9109", "ece": "0.05372"},
        ),
        (
            "cleanlab/20news_test_set_pyx.npy --labels cleanlab/20news_*_labels.npy",
            {"accuracy": "0.9234"},
        ),
        (
            "cleanlab/imdb_test_set_pyx.npy --labels cleanlab/imdb_*_labels.npy",
            {"accuracy": "0.8958"},
        ),
        ("nannyml/*.pq --columns predicted_probability --labels employed", {"accuracy": "0.8272"}),
    ],
)
def test_accuracies_match_published_values(
    uq, published_directory, monkeypatch, arguments, expected
):
    monkeypatch.chdir(published_directory)
    report = uq.get_report(f"evaluate {arguments}")
    assert_metrics_match_published(report, expected)
    assert (report["metrics"]["nll"] is None) == ("20news" in arguments)


def test_multilabel_ensemble_bi_matches_reference_value(uq, published_directory):
    member_paths = sorted(published_directory.glob("ecg_10seeds/*.npy"))
    label_path = published_directory / "ecg_10seeds/gold_standard.csv"
    terms = uq.get_report("evaluate --multilabel --labels", label_path, *member_paths)["metrics"][
        "decomposition"
    ]
    assert terms["bi"] == pytest.approx(0.00283807, rel=1e-5)


@pytest.mark.parametrize("method", ["lac", "aps"])
def test_conformal_sets_reach_nominal_coverage_on_cifar100(published_directory, rng, method):
    model_directory = published_directory / "expected_cost/cifar100_resnet-20"
    z = np.load(model_directory / "scores.npy")
    y = np.load(model_directory / "targets.npy")
    coverages = []
    for _ in range(40):
        calibration_indices, test_indices, _ = np.split(rng.permutation(len(y)), [999, 4000])
        calibration = uqcli.calibrate(
            z[calibration_indices], y[calibration_indices], method=method, scores="confidence"
        )
        coverages.append(
            uqcli.score(z[test_indices], y[test_indices], calibration=calibration).metrics[
                "coverage"
            ]
        )
    assert np.mean(coverages) == pytest.approx(0.9, abs=0.005)


@pytest.mark.parametrize("alpha", [0.05, 0.1, 0.2])
def test_regions_cover_a_left_out_cifar10_resnet_at_their_level(published_directory, alpha):
    z = load_file(published_directory / "cifar10_four_resnets.safetensors")["logits"]
    reports = (
        uqcli.region(np.delete(z, member_index, 0), contains=z[member_index], alpha=alpha)
        for member_index in range(4)
    )
    assert 1 - alpha <= np.mean([report.metrics["contained_rate"] for report in reports]) <= 0.99
