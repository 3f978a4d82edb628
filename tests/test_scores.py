"""`uq score`, and the exactness of every score."""

import math

import numpy as np
import pytest
import torch
from executors import compute_columns, parametrize_executor
from mpmath import mp
from PIL import Image
from reference import assert_exact, compute_exact_bi, compute_exact_scores
from scipy.special import softmax
from scipy.stats import entropy

import uqcli

SINGLE_MODEL_SCORES = ["confidence", "margin", "entropy"]
ENSEMBLE_SCORES = ["expected_entropy", "mutual_information", "disagreement"]


def generate_ill_conditioned_logits(rng, member_count, class_count):
    """Generate rows over a grid of margins and noise scales, with offsets, near ties and a mask."""
    rows = []
    for margin in (0, 8, 30, 60):
        for noise_scale in (1e-4, 0.01, 0.3, 3, 30):
            signal = (
                rng.normal(size=class_count)
                + margin * np.eye(class_count)[rng.integers(class_count)]
            )
            rows.append(
                rng.choice([0, 50, -1e3])
                + signal
                + noise_scale * rng.normal(size=(member_count, class_count))
            )
    for gap in (1e-5, 1e-3):
        rows.append(5 * rng.normal(size=(member_count, class_count)))
        rows[-1][:, :2] += 20 + np.array([0, gap]) - rows[-1][:, :2].mean(axis=0)
    if class_count > 2:
        rows.append(rng.normal(size=(member_count, class_count)))
        rows[-1][-1, 1] = -np.inf
    return np.stack(rows, axis=1)


@parametrize_executor
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(("member_count", "class_count"), [(1, 5), (2, 2), (3, 40), (20, 4)])
def test_every_score_is_exact(executor, rng, dtype, member_count, class_count):
    z = torch.tensor(generate_ill_conditioned_logits(rng, member_count, class_count)).to(dtype)
    expected = compute_exact_scores(z.double())
    if member_count == 1:
        del expected["expected_entropy"], expected["mutual_information"]
    actual = compute_columns(executor, list(expected), z)
    rtol = 1e-8 if dtype == torch.float64 else 1e-4
    np.testing.assert_allclose(actual.pop("energy"), expected.pop("energy"), rtol, 1e-5)
    for name, expected_column in expected.items():
        assert (actual[name] >= 0).all(), name
        np.testing.assert_allclose(actual[name], expected_column, rtol, 1e-30, err_msg=name)


@pytest.mark.parametrize("class_count", [4, 40])
def test_large_blocks_using_torch_exp_are_exact(rng, class_count):
    z = generate_ill_conditioned_logits(rng, 3, class_count).astype(np.float32)
    thread_count = torch.get_num_threads()
    actual = uqcli.score(np.tile(z, (1, 2000, 1)), threads=1).rows
    expected = compute_exact_scores(z) | {"bi": compute_exact_bi(z)}
    for name in ("bi", "entropy", "expected_entropy", "mutual_information"):
        assert_exact(actual[name], np.tile(expected[name], 2000))
    assert torch.get_num_threads() == thread_count


@parametrize_executor
@pytest.mark.parametrize("member_count", [2, 3, 7])
def test_identical_members_have_zero_mutual_information(executor, rng, member_count):
    z = np.repeat(generate_ill_conditioned_logits(rng, 1, 300), member_count, axis=0).astype(
        np.float32
    )
    assert not compute_columns(executor, ["mutual_information"], z)["mutual_information"].any()


@pytest.mark.parametrize("row", [np.array([0, -np.inf]), np.array([65504, -65504], np.float16)])
def test_one_hot_row_has_zero_entropy(uq, save_arrays, row):
    columns = uq.get_rows("score", save_arrays("z.npy", np.stack([row[None]] * 2)))
    assert [columns[name].item() for name in ("entropy", "expected_entropy", "margin")] == [0, 0, 1]


@parametrize_executor
def test_dirichlet_entropies_are_exact(executor, rng):
    evidence = np.vstack([10.0 ** rng.uniform(-6, 12, (20, 3)), [0, 0, 0], [1e30, 0, 0]])
    names = ["expected_entropy", "mutual_information"]
    actual = compute_columns(executor, names, evidence[None].astype("f4"), kind="evidence")
    for row_index, row in enumerate(evidence.astype("f4").tolist()):
        alpha = [mp.mpf(e) + 1 for e in row]
        strength = sum(alpha)
        expected_entropy = sum(
            a / strength * (mp.digamma(strength + 1) - mp.digamma(a + 1)) for a in alpha
        )
        total_entropy = -sum(a / strength * mp.log(a / strength) for a in alpha)
        assert_exact(
            [actual[name][row_index] for name in names],
            [float(expected_entropy), float(total_entropy - expected_entropy)],
        )


@pytest.mark.parametrize(
    ("convert_logits", "options", "expected_scores"),
    [
        (lambda z: z[0], "", [*SINGLE_MODEL_SCORES, "energy"]),
        (lambda z: softmax(z[0], -1), "", SINGLE_MODEL_SCORES),
        (lambda z: z, "", ["bi", *SINGLE_MODEL_SCORES, *ENSEMBLE_SCORES, "energy"]),
        (lambda z: z, "--scores Entropy,bi", ["entropy", "bi"]),
        (lambda z: z, "--scores bi --fail-if margin.min<0", ["bi", "margin"]),
        (
            lambda z: abs(z[0]),
            "--kind evidence",
            ["vacuity", *SINGLE_MODEL_SCORES, *ENSEMBLE_SCORES[:2], "dissonance"],
        ),
    ],
)
def test_scores_are_selected_by_input_and_options(
    uq, save_arrays, z, convert_logits, options, expected_scores
):
    command_line = f"score {save_arrays('z.npy', convert_logits(z))} {options}"
    metrics = uq.get_report(command_line)["metrics"]
    assert [name for name in metrics if name != "agreement_rate"] == expected_scores
    assert set(uq.get_rows(command_line)) == {"row", "prediction", "confidence", *expected_scores}


def test_bi_command_accepts_additional_scores(uq, save_arrays, z):
    columns = uq.get_rows(f"bi {save_arrays('z.npy', z)} --scores disagreement,entropy")
    assert list(columns) == ["row", "prediction", "confidence", "bi", "disagreement", "entropy"]
    assert_exact(columns["disagreement"], (z.argmax(-1) != z.mean(0).argmax(-1)).mean(0))
    assert_exact(columns["entropy"], entropy(softmax(z.astype(float), -1).mean(0), axis=-1))


def test_predictor_determines_prediction_and_ensemble_determines_bi(uq, save_arrays, z):
    ensemble_columns = uq.get_rows("score", save_arrays("z.npy", z))
    member_columns = uq.get_rows("score", save_arrays("one.npy", z[2]))
    actual = uq.get_rows("score z.npy --predictor 2")
    for name in ("prediction", "confidence", "margin", "energy"):
        np.testing.assert_allclose(actual[name], member_columns[name], rtol=1e-5)
    np.testing.assert_array_equal(actual["bi"], ensemble_columns["bi"])
    assert "not among 4 members" in uq.get_error("score z.npy --predictor 4")


def test_top_rows_are_ordered_by_confidence_despite_saturation(uq, save_arrays):
    report = uq.get_report(
        "score", save_arrays("z.npy", np.array([[0, 40], [0, 25], [30, 0]], np.float32))
    )
    assert [(row["row"], row["confidence"]) for row in report["top"]] == [(1, 1), (2, 1), (0, 1)]


def test_histogram_supports_negative_scores(uq, save_arrays, z):
    report = uq.get_report(f"score {save_arrays('z.npy', z + 20)} --scores energy")
    assert sum(entry["rows"] for entry in report["histogram"]) == 30
    assert report["histogram"][0]["low"] <= report["metrics"]["energy"]["min"] < 0
    assert math.isclose(report["top"][0]["energy"], report["metrics"]["energy"]["max"])


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--scores bi", "needs an ensemble"),
        ("--scores vacuity", "needs evidence"),
        ("--fail-if bi.mean>1", "needs an ensemble"),
        ("--fail-if accuracy<1", "needs labels"),
        ("--fail-if rejected_rate>0", "needs a calibration"),
        ("--fail-if entropy.maen>1", "Use one of: entropy.mean"),
        ("--plot figure.gif", "format for the plot"),
    ],
)
def test_invalid_options_are_rejected(uq, save_arrays, z, options, expected_message):
    assert expected_message in uq.get_error(f"score {save_arrays('z.npy', z[0])} {options}")


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
@pytest.mark.parametrize("class_count", [5, 50])
def test_nonfinite_logit_of_single_model_is_rejected(
    uq, save_arrays, rng, invalid_value, class_count
):
    z = rng.normal(size=(60, class_count))
    z[7, 3] = invalid_value
    assert "row 7, class 3" in uq.get_error(f"score {save_arrays('z.npy', z)} --scores confidence")


@pytest.mark.parametrize(
    "command_line",
    [
        "bi z.npz",
        "bi same.npy",
        "divergence z.npz one.npy",
        "score z.npz",
        "evaluate z.npz --ood same.npy --reference same.npy",
        "evaluate same.npy --ood z.npz",
        "calibrate z.npz -o cal.json",
        "region z.npz",
        "region z.npz --row 3 --contains one.npy --classes $a,b^,c,d,e$",
        "region three.npy --row 3",
    ],
)
def test_every_command_renders_plot(uq, save_arrays, z, command_line):
    save_arrays("z.npz", logits=z, labels=np.arange(30) % 5)
    save_arrays("three.npy", z[..., :3])
    save_arrays("same.npy", z[[0] * 4])
    save_arrays("one.npy", z[0])
    uq.get_report(command_line, "--plot", "figure.png")
    with Image.open("figure.png") as image:
        red, _, blue = np.moveaxis(np.asarray(image.convert("RGB"), int), -1, 0)
    assert (blue > red + 30).mean() > 0.001
