"""`uq edl-predict` on saved evidence."""

import json
from fractions import Fraction
from pathlib import Path

import duckdb
import numpy as np
import pytest
import torch
from executors import compute_columns, parametrize_executor
from PIL import Image
from safetensors.numpy import load_file


@pytest.fixture
def evidence(rng):
    return np.exp(3 * rng.normal(size=(40, 5))).astype(np.float32)


def compute_exact_dissonance(row):
    beliefs = [Fraction(x) / (sum(map(Fraction, row)) + len(row)) for x in row]
    total = 0
    for k, belief in enumerate(beliefs):
        others = [b for j, b in enumerate(beliefs) if j != k and b]
        if belief and others:
            total += (
                belief * sum(b * (1 - abs(b - belief) / (b + belief)) for b in others) / sum(others)
            )
    return float(total)


@parametrize_executor
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("class_count", [2, 7, 40])
def test_every_column_is_exact(executor, dtype, class_count, rng):
    scales = 10.0 ** rng.uniform(-20, 38, (8, class_count)) * (rng.random((8, class_count)) < 0.7)
    edge_cases = [np.zeros(class_count), np.full(class_count, 3e38), 1e6 * np.eye(class_count)[1]]
    stored = torch.tensor(np.vstack([scales, rng.uniform(0, 9, (4, class_count)), *edge_cases])).to(
        dtype
    )

    evidence = stored.double().numpy()
    strength = evidence.sum(-1, keepdims=True) + class_count
    expected = {
        "prediction": evidence.argmax(-1),
        "confidence": ((evidence + 1) / strength).max(-1),
        "vacuity": class_count / strength[:, 0],
        "dissonance": [compute_exact_dissonance(row) for row in evidence.tolist()],
        "probabilities": (evidence + 1) / strength,
        "beliefs": evidence / strength,
        "evidence": evidence,
    }
    actual = compute_columns(
        executor, [*expected], stored[None], kind="evidence", combine="evidence"
    )
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, rtol=1e-5, atol=1e-30, err_msg=name)


def test_report_ranks_rows_by_vacuity(uq, save_arrays, evidence):
    report = uq.get_report("edl-predict", save_arrays("e.npy", evidence), "--top", 3)
    vacuity = 5 / (evidence.sum(-1) + 5)
    assert list(report["metrics"]) == ["vacuity"]
    assert report["metrics"]["vacuity"]["mean"] == pytest.approx(vacuity.mean())
    assert [entry["row"] for entry in report["top"]] == np.argsort(-vacuity)[:3].tolist()
    for entry in report["top"]:
        assert entry["evidence"] == evidence[entry["row"]].tolist()
        assert sum(entry["beliefs"]) + entry["vacuity"] == pytest.approx(1)
        assert entry["confidence"] == max(entry["probabilities"])


def test_histogram_ends_at_one(uq, save_arrays):
    report = uq.get_report(
        "edl-predict", save_arrays("e.npy", np.array([[0, 0], [1, 1], [9, 0.0]]))
    )
    assert report["histogram"][-1] == {"low": 0.8, "high": 1, "rows": 1}


def test_alpha_is_selected_by_option_or_tensor_name(uq, save_arrays, evidence):
    expected = uq.get_rows("edl-predict", save_arrays("e.npy", evidence))["vacuity"]
    for line in (
        f"{save_arrays('a.npy', evidence + 1)} --kind alpha",
        save_arrays("a.npz", alpha=evidence + 1, other=evidence),
    ):
        np.testing.assert_allclose(
            uq.get_rows(f"edl-predict {line}")["vacuity"], expected, rtol=1e-6
        )


def test_members_are_averaged_and_other_axes_are_rows(uq, save_arrays, evidence):
    members = uq.get_rows("edl-predict", save_arrays("e.npy", np.stack([evidence, 3 * evidence])))
    np.testing.assert_allclose(members["evidence"], 2 * evidence, rtol=1e-6)
    tokens = uq.get_report(
        "edl-predict --axes row,row,class", save_arrays("t.npy", evidence.reshape(8, 5, 5))
    )
    assert tokens["top"][0]["index"] == list(divmod(evidence.sum(-1).argmin(), 5))
    assert (
        uq.get_report("edl-predict --axes class", save_arrays("r.npy", evidence[0]))["top"][0][
            "row"
        ]
        == 0
    )


def test_gate_adds_its_score_to_the_request(uq, save_arrays, evidence):
    report = uq.get_report(
        f"edl-predict {save_arrays('e.npy', evidence)} --fail-if dissonance.max>0.1", status=3
    )
    assert report["gates"][0]["value"] == pytest.approx(
        max(map(compute_exact_dissonance, evidence.tolist()))
    )


def test_labels_are_read_from_tensors_and_files(uq, save_arrays, evidence):
    labels = evidence.argmax(-1)
    labels[:10], labels[10:16] = -100, (labels[10:16] + 1) % 5
    Path("y.csv").write_text("label\n" + "\n".join(map(str, labels)))
    for line in (
        save_arrays("a.npz", evidence=evidence, labels=labels),
        f"{save_arrays('b.npz', evidence=evidence, truth=labels)} --labels truth",
        f"{save_arrays('e.npy', evidence)} --labels {save_arrays('y.npy', labels)}",
        "e.npy --labels y.csv",
    ):
        assert uq.get_report(f"edl-predict {line}")["metrics"]["accuracy"] == 24 / 30


def test_every_row_format_holds_the_arrays(uq, save_arrays, evidence):
    expected = uq.get_rows("edl-predict", save_arrays("e.npy", evidence))
    for name in ("r.csv", "r.jsonl", "r.parquet", "r.safetensors"):
        uq.get_report("edl-predict e.npy -o", name)
    table = np.genfromtxt("r.csv", delimiter=",", names=True)
    lines = [json.loads(line) for line in Path("r.jsonl").read_text().splitlines()]
    for name in ("probabilities", "beliefs", "evidence"):
        for actual in (
            np.column_stack([table[f"{name}_{k}"] for k in range(5)]),
            [line[name] for line in lines],
            [row[0] for row in duckdb.sql(f"SELECT {name} FROM 'r.parquet'").fetchall()],
            load_file("r.safetensors")[name],
        ):
            np.testing.assert_array_equal(np.float32(actual), expected[name])
    assert (
        uq.get_report("edl-predict r.safetensors")["metrics"]
        == uq.get_report("edl-predict e.npy")["metrics"]
    )


@pytest.mark.parametrize("row_count", [1, 40])
def test_plot_is_written_in_every_format(uq, save_arrays, evidence, row_count):
    for name in ("p.png", "p.svg", "p.PDF"):
        uq.get_report("edl-predict", save_arrays("e.npy", evidence[:row_count]), "--plot", name)
    with Image.open("p.png") as image:
        assert (np.asarray(image.convert("RGB")) == (0xD5, 0x5E, 0)).all(-1).any()
    assert f"Vacuity of {row_count} row" in Path("p.svg").read_text()
    assert Path("p.PDF").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (-1e-9, "", "row 33, class 2, but evidence is never negative"),
        (-np.inf, "", "evidence is never negative"),
        (np.nan, "", "NaN at row 33, class 2"),
        (np.inf, "", "+inf at row 33, class 2"),
        (0.5, "--kind alpha", "alpha is evidence + 1"),
        (1, "--kind logits", "do not determine the amount of evidence"),
        (1, "--scores mood", "--scores 'mood' is unknown"),
        (1, "--fail-if accuracy<0.9", "needs labels"),
        (1, "--plot p.gif", ".png, .svg, .pdf"),
        (1, "--limit 3", "only with --dataset"),
        (1, "--labels nothing", "is not a file"),
        (1, "--labels short.npy", "40 rows, but its labels have shape (3,)"),
        (1, "--labels high.npy", "labels include 5"),
        (1, "--dataset digits", "e.npy"),
    ],
)
def test_invalid_evidence_or_option_is_rejected(uq, save_arrays, evidence, value, options, message):
    evidence += 1
    evidence[33, 2] = value
    save_arrays("short.npy", np.arange(3)), save_arrays("high.npy", 1 + np.arange(40) % 5)
    assert message in uq.get_error(
        f"edl-predict {save_arrays('e.npy', evidence)} {options} -o rows.csv"
    )
    assert not Path("rows.csv").exists()


def test_probabilities_are_rejected_as_evidence(uq, save_arrays, evidence):
    assert "holds probs" in uq.get_error(
        "edl-predict", save_arrays("p.npy", evidence / evidence.sum(-1, keepdims=True))
    )
    assert uq.get_report("edl-predict p.npy --kind evidence")["input"]["kind"] == "evidence"


def test_class_count_limits_are_enforced(uq, save_arrays):
    save_arrays("wide.npy", np.ones((1, 10_001)))
    assert "limit of 10,000" in uq.get_error("edl-predict wide.npy --scores dissonance")
    assert ".npz" in uq.get_error("edl-predict wide.npy -o rows.csv")
    assert uq.get_rows("edl-predict wide.npy")["vacuity"] == 0.5
