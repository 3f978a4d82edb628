"""Scoring the data that a checkpoint was trained on."""

from pathlib import Path

import numpy as np
import pytest

import uqcli
from uqcli.inference import loading


@pytest.fixture(scope="module")
def memorized(tmp_path_factory):
    """The arguments for a model that has memorized random labels, and its held-out accuracy."""
    directory, rng = tmp_path_factory.mktemp("memorized"), np.random.default_rng(0)
    np.savez(directory / "data.npz", x=rng.normal(size=(200, 40)), y=rng.integers(4, size=200))
    result = uqcli.train_ensemble(directory / "data.npz", directory, member_count=1, epochs=100)
    return f"{result.checkpoint_paths[0]} --dataset {directory}/data.npz", result.report.metrics[
        "accuracy"
    ]


@pytest.mark.parametrize("split_option", ["", "--split test"])
def test_metrics_use_only_held_out_rows(uq, memorized, split_option):
    arguments, held_out_accuracy = memorized
    report = uq.get_report(f"evaluate {arguments} {split_option}")
    assert report["metrics"]["accuracy"] == pytest.approx(held_out_accuracy)
    assert held_out_accuracy < 0.5
    assert report["input"]["rows"] == 40


def test_split_selects_rows_and_the_default_output_marks_them(uq, memorized):
    arguments, _ = memorized
    rows = uq.get_rows(f"evaluate {arguments}")
    assert rows["row"].tolist() == list(range(200))
    for split, is_held_out in (("test", True), ("train", False)):
        selected = uq.get_rows(f"evaluate {arguments} --split {split}")
        expected = rows["row"][rows["held_out"] == is_held_out]
        np.testing.assert_array_equal(selected["row"], expected)
        np.testing.assert_allclose(selected["nll"], rows["nll"][expected], rtol=1e-5)
    assert selected["correct"].mean() > 0.9


def test_calibration_and_saved_logits_use_only_held_out_rows(uq, memorized):
    arguments, _ = memorized
    expected = uq.get_report(f"calibrate {arguments} -o calibration.json")
    uq.get_report(f"logits {arguments} -o z.npz")
    actual = uq.get_report("calibrate z.npz -o calibration.json")
    assert actual["input"]["rows"] == expected["input"]["rows"] == 40
    assert actual["metrics"]["set_size"] == expected["metrics"]["set_size"] > 2.5
    held_out_rows = uq.get_rows(f"score {arguments} --split test")["row"]
    np.testing.assert_array_equal(uq.get_rows("score z.npz")["id"], held_out_rows)


def test_split_of_other_unsplit_data_is_rejected(uq, memorized, save_arrays, rng):
    save_arrays("other.npy", rng.normal(size=(9, 40)))
    arguments = f"{memorized[0].split()[0]} --dataset other.npy"
    assert "no splits" in uq.get_error(f"score {arguments} --split test")
    assert "held_out" not in uq.get_rows(f"score {arguments}")


def test_data_without_held_out_rows_needs_split_train(uq, save_arrays, blobs):
    save_arrays("train.npz", x=blobs[0][:90], y=blobs[1][:90])
    save_arrays("test.npz", x=blobs[0][90:], y=blobs[1][90:])
    uq.get_report(
        "edl-train --dataset train.npz --test-dataset test.npz --epochs 1 -o m.safetensors"
    )
    assert "trained on all 90 rows" in uq.get_error("evaluate m.safetensors --dataset train.npz")
    report = uq.get_report("evaluate m.safetensors --dataset train.npz --split train")
    assert "optimistic" in report["notes"][0]


def test_checkpoint_is_loaded_once_for_all_datasets(uq, memorized, monkeypatch):
    arguments, paths, open_checkpoint = memorized[0], [], loading.open_checkpoint

    def record_call(path, encoder):
        paths.append(path)
        return open_checkpoint(path, encoder)

    monkeypatch.setattr(loading, "open_checkpoint", record_call)
    data_path = arguments.split()[-1]
    uq.get_report(f"evaluate {arguments} --ood {data_path} --reference {data_path}")
    assert len(paths) == 1


def test_table_ids_name_the_predictions(uq, blobs):
    lines = [f"c{i},{a},{b},{i % 3}" for i, (a, b, *_) in enumerate(blobs[0])]
    Path("t.csv").write_text("\n".join(["customer_id,a,b,label", *lines]))
    uq.get_report("edl-train --dataset t.csv --labels label --epochs 1 -o m.safetensors")
    for option in ("", "--ids customer_id"):
        rows = uq.get_rows(f"edl-predict m.safetensors --dataset t.csv {option}")
        assert rows["id"].tolist() == [f"c{index}" for index in range(150)]


@pytest.mark.parametrize("path", ["rows.npz", "rows.parquet", "rows.csv"])
def test_held_out_column_masks_the_saved_rows(uq, save_arrays, blobs, path):
    save_arrays("d.npz", x=blobs[0], y=blobs[1])
    uq.get_report("edl-train --dataset d.npz --epochs 1 -o m.safetensors")
    expected = uq.get_report(f"edl-predict m.safetensors --dataset d.npz -o {path}")
    selection = "--columns evidence_*" if path.endswith("csv") else "--key evidence"
    actual = uq.get_report(f"score {path} {selection} --labels", save_arrays("y.npy", blobs[1]))
    assert actual["input"]["rows"] == expected["input"]["rows"] == 30
    assert actual["metrics"]["accuracy"] == expected["metrics"]["accuracy"]
