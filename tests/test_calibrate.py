"""`uq calibrate`, and `--calibration` in the other commands."""

import json
from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import pytest
from executors import compute_columns, parametrize_executor
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

import uqcli
from uqcli.functional.conformal import ConformalRule

ROOT = Path(__file__).parent.parent


def compute_nll(z, y, temperature=1):
    return -log_softmax(z.astype(float) / temperature, -1)[np.arange(len(y)), y].mean()


@pytest.fixture
def calibration_metrics(uq, save_arrays, labeled_logits):
    """Write z.npz, fit cal.json on it, and return the metrics of the fit."""
    save_arrays("z.npz", logits=labeled_logits[0], labels=labeled_logits[1])
    return uq.get_report("calibrate z.npz -o cal.json")["metrics"]


@pytest.mark.parametrize("scale", [0.01, 0.5, 1, 40])
def test_temperature_minimizes_nll(labeled_logits, scale):
    z, y = scale * labeled_logits[0], labeled_logits[1]
    optimum = minimize_scalar(
        lambda t: compute_nll(z.mean(0), y, scale * np.exp(t)), (-1, 1), tol=1e-9
    )
    assert uqcli.calibrate(z, y).temperature == pytest.approx(scale * np.exp(optimum.x), rel=1e-4)


@pytest.mark.parametrize("seed", range(30))
def test_temperature_never_increases_calibration_set_nll(seed):
    rng = np.random.default_rng(seed)
    row_count, class_count = rng.integers(2, 40), rng.integers(2, 6)
    z = (10 ** rng.uniform(-2, 3) * rng.normal(size=(row_count, class_count))).astype(np.float32)
    y = np.where(
        rng.random(row_count) < rng.choice([0, 0.1, 1]),
        rng.integers(class_count, size=row_count),
        z.argmax(-1),
    )
    assert compute_nll(z, y, uqcli.calibrate(z, y, kind="logits").temperature) <= compute_nll(z, y)


def test_temperature_ignores_rows_with_zero_label_probability(labeled_logits):
    z, y = labeled_logits[0][0], labeled_logits[1]
    masked_logits = z.copy()
    masked_logits[np.arange(50), y[:50]] = -np.inf
    assert uqcli.calibrate(masked_logits, y).temperature == pytest.approx(
        uqcli.calibrate(z[50:], y[50:]).temperature
    )


def test_reports_apply_calibrated_thresholds_temperature_and_sets(
    uq, calibration_metrics, labeled_logits
):
    columns = uq.get_rows("score z.npz --calibration cal.json")
    report = uq.get_report("evaluate z.npz --calibration cal.json")
    np.testing.assert_array_equal(columns["bi"], uq.get_rows("bi z.npz")["bi"])
    for score_name, threshold in calibration_metrics["thresholds"].items():
        sign = -1 if score_name in ("confidence", "margin") else 1
        assert threshold == pytest.approx(sign * np.sort(sign * columns[score_name])[539], rel=1e-5)
    np.testing.assert_array_equal(
        columns["rejected"], columns["bi"] > calibration_metrics["thresholds"]["bi"]
    )
    metrics = report["metrics"]
    assert metrics["rejected_rate"] == 0.1
    assert metrics["nll"] == pytest.approx(
        compute_nll(
            labeled_logits[0].mean(0), labeled_logits[1], calibration_metrics["temperature"]
        )
    )
    assert metrics["nll"] == pytest.approx(calibration_metrics["nll"])
    assert (
        metrics["set_size"]
        == columns["prediction_set"].sum(-1).mean()
        == calibration_metrics["set_size"]
    )
    assert (
        metrics["coverage"]
        == columns["prediction_set"][np.arange(600), labeled_logits[1]].mean()
        == 541 / 600
    )


@pytest.mark.parametrize(
    ("kind", "score_name"), [("logits", "confidence"), ("evidence", "vacuity")]
)
def test_drift_gate_requires_no_labels(uq, save_arrays, labeled_logits, kind, score_name):
    values = np.exp(labeled_logits[0][0]) if kind == "evidence" else labeled_logits[0][0]
    save_arrays("usual.npz", **{kind: values})
    save_arrays("drifted.npz", **{kind: values / 3})
    assert (
        uq.get_report("calibrate usual.npz -o cal.json --keep 0.95")["metrics"]["temperature"]
        is None
    )
    for command in ["score", "edl-predict"][: 1 + (kind == "evidence")]:
        gate = f"{command} --calibration cal.json --fail-if rejected_rate>0.1"
        assert uq.get_report(gate, "usual.npz")["metrics"]["rejected_rate"] == 0.05
        assert uq.get_report(gate, "drifted.npz", status=3)["input"]["rejected_by"] == score_name


@pytest.mark.parametrize("method", ["lac", "aps"])
def test_conformal_sets_reach_nominal_coverage_on_small_splits(labeled_logits, rng, method):
    z, y = labeled_logits[0][0], labeled_logits[1]
    coverages = []
    for _ in range(150):
        calibration_indices, test_indices = np.split(rng.permutation(600), [19])
        calibration = uqcli.calibrate(
            z[calibration_indices],
            y[calibration_indices],
            alpha=0.2,
            method=method,
            scores="confidence",
        )
        coverages.append(
            uqcli.score(z[test_indices], y[test_indices], calibration=calibration).metrics[
                "coverage"
            ]
        )
    assert 0.8 - 0.02 < np.mean(coverages) < 0.85


@parametrize_executor
@pytest.mark.parametrize("method", ["lac", "aps"])
def test_conformal_sets_match_definition_regardless_of_temperature(
    executor, labeled_logits, method
):
    z, y = labeled_logits[0].round(), labeled_logits[1]
    p = softmax(z.mean(0, dtype=float), -1)
    mass = p if method == "lac" else 1 - (p[:, None] * (p[:, None] > p[..., None] + 1e-12)).sum(-1)
    mass = np.where(p >= p.max(-1, keepdims=True) - 1e-12, 1, mass)
    actual = compute_columns(
        executor,
        ["prediction_set", "nonconformity"],
        z,
        labels=y,
        conformal_rule=ConformalRule(method, 2.5),
        temperature=3,
    )
    np.testing.assert_array_equal(actual["prediction_set"], -np.log(mass) <= 2.5)
    np.testing.assert_allclose(
        actual["nonconformity"], -np.log(mass[np.arange(600), y]), 1e-4, 1e-7
    )


def test_insufficient_calibration_rows_yield_full_sets(uq, save_arrays, labeled_logits):
    save_arrays("few.npz", logits=labeled_logits[0][0, :8], labels=labeled_logits[1][:8])
    assert "9 rows or more" in uq.get_report("calibrate few.npz -o cal.json")["notes"][1]
    assert uq.get_report("score few.npz --calibration cal.json")["metrics"]["set_size"] == 5


@pytest.mark.parametrize("output_path", ["rows.csv", "rows.jsonl", "rows.parquet"])
def test_conformal_sets_are_written_as_list_columns(uq, calibration_metrics, output_path):
    set_masks = uq.get_rows("bi z.npz --calibration cal.json")["prediction_set"]
    uq.get_report("bi z.npz --calibration cal.json -o", output_path)
    actual = duckdb.sql(f"SELECT prediction_set::INTEGER[] FROM '{output_path}'").fetchall()
    assert [row for (row,) in actual] == [np.flatnonzero(row).tolist() for row in set_masks]


def test_every_scoring_command_accepts_calibration(
    uq, save_arrays, calibration_metrics, labeled_logits
):
    save_arrays("one.npy", labeled_logits[0][0])
    for command_line in (
        "bi z.npz",
        "region z.npz",
        "divergence z.npz one.npy",
        "evaluate z.npz --ood z.npz",
    ):
        assert (
            uq.get_report(command_line, "--calibration", "cal.json")["metrics"]["rejected_rate"]
            == 0.1
        )


def test_input_incompatible_with_calibration_is_rejected(
    uq, save_arrays, calibration_metrics, labeled_logits
):
    z = labeled_logits[0]
    for values, options, expected_message in (
        (z[..., :4], "", "classes 5, but this input has 4"),
        (z[:3], "", "members 4, but this input has 3"),
        (softmax(z, -1), "", "kind logits, but this input has probs"),
        (z, "--floor 1e-3", "floor none"),
        (z, "--combine probs", "combine logits"),
    ):
        assert expected_message in uq.get_error(
            f"score {save_arrays('x.npy', values)} --calibration cal.json {options}"
        )


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"uq.calibration": 2}, "Upgrade uq"),
        ({"uq.calibration": None}, "not a file of uq calibrate"),
        ({"temperature": -1}, "never writes"),
        ({"thresholds": {}}, "no threshold for bi"),
        ({"thresholds": {"bi": "high"}}, "Cannot read the calibration"),
        ({"sets": {"method": "lac"}}, "lacks 'limit'"),
        ({"input": 3}, "Cannot read the calibration"),
    ],
)
def test_corrupt_or_newer_calibration_file_is_rejected(
    uq, calibration_metrics, overrides, expected_message
):
    Path("cal.json").write_text(json.dumps(json.loads(Path("cal.json").read_text()) | overrides))
    assert expected_message in uq.get_error("score z.npz --calibration cal.json")


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("-o cal.csv", "End it in .json"),
        ("-o cal.json --keep 90", "between 0 and 1"),
        ("-o cal.json --alpha nan", "between 0 and 1"),
        ("-o cal.json --alpha 0.1 --labels none", "need a class for each row"),
        ("-o y.json --labels y.json", "is an input"),
    ],
)
def test_invalid_options_are_rejected(
    uq, calibration_metrics, labeled_logits, options, expected_message
):
    Path("y.json").write_text("".join(f'{{"label": {y}}}\n' for y in labeled_logits[1]))
    assert expected_message in uq.get_error(f"calibrate z.npz {options}")


def test_format_1_calibration_loads(uq):
    calibration_path = ROOT / "tests/stored/calibration-1.json"
    sample_path = ROOT / "sample_logits/fashion.safetensors"
    calibration = uqcli.Calibration.load(calibration_path)
    assert (round(calibration.temperature, 3), calibration.conformal_rule.method) == (0.870, "lac")
    calibration.save("again.json")
    assert uqcli.Calibration.load("again.json") == calibration
    assert (
        uq.get_report("bi", sample_path, "--calibration", calibration_path)["metrics"][
            "rejected_rate"
        ]
        > 0.8
    )


def test_thresholds_support_saturated_confidence_and_overrides(labeled_logits):
    z = 60 * labeled_logits[0][0].astype(float)
    calibration = uqcli.calibrate(z, keep=0.25)
    assert calibration.thresholds["confidence"] == 1
    assert uqcli.score(z, calibration=calibration).metrics["rejected_rate"] == 0.75
    rows = uqcli.score(z, calibration=replace(calibration, thresholds={"confidence": 0.9})).rows
    np.testing.assert_array_equal(rows["rejected"], rows["confidence"] < 0.9)


def test_multilabel_thresholds_match_score_quantiles(labeled_logits):
    z = labeled_logits[0][0]
    calibration = uqcli.calibrate(z, z > 0, multilabel=True)
    rows = uqcli.score(z, multilabel=True).rows
    assert calibration.temperature == 1
    for score_name in ("confidence", "margin"):
        assert calibration.thresholds[score_name] == pytest.approx(
            np.sort(rows[score_name])[60], rel=1e-5
        )


def test_region_confidence_is_not_temperature_scaled(uq, calibration_metrics):
    row = uq.get_report("region z.npz --calibration cal.json --row 3")["row"]
    assert row["confidence"] == pytest.approx(uq.get_rows("bi z.npz")["confidence"][3])
    assert row["rejected"] == (row["bi"] > calibration_metrics["thresholds"]["bi"])


def test_mean_ensemble_evidence_can_be_calibrated(uq, save_arrays, labeled_logits):
    save_arrays("e.npz", evidence=np.exp(labeled_logits[0]), labels=labeled_logits[1])
    uq.get_report("calibrate e.npz -o cal.json")
    assert "--combine evidence" in uq.get_error("edl-predict e.npz --calibration cal.json")
    uq.get_report("calibrate e.npz -o cal.json --combine evidence")
    assert (
        uq.get_report("edl-predict e.npz --calibration cal.json")["metrics"]["coverage"]
        == 541 / 600
    )
