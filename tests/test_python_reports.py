"""The Python functions of the commands: their reports, gates, DataFrames and error messages."""

import inspect
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from executors import requires_cuda
from scipy.special import softmax

import uqcli
from uqcli.cli.app import COMMANDS

FUNCTION_NAMES = {
    "bi": "score_ensemble",
    "divergence": "score_divergence",
    "edl-predict": "score_evidence",
    "edl-train": "train_evidential_model",
    "ensemble-train": "train_ensemble",
    "logits": "save_logits",
}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_a_documented_function(command):
    docstring = getattr(uqcli, FUNCTION_NAMES.get(command, command)).__doc__
    for section in ("Parameters", "Returns", "Examples"):
        assert f"\n{section}\n---" in inspect.cleandoc(docstring)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
@pytest.mark.parametrize("command", ["bi", "divergence", "edl-predict"])
def test_function_on_tensors_matches_command_on_files(uq, save_arrays, z, command, device):
    arrays = {"bi": [z], "divergence": z[:2], "edl-predict": [np.exp(z[0])]}[command]
    paths = [save_arrays(f"{index}.npy", array) for index, array in enumerate(arrays)]
    tensors = (torch.tensor(array, device=device, requires_grad=True) for array in arrays)
    report = getattr(uqcli, FUNCTION_NAMES[command])(*tensors)
    expected = uq.get_rows(command, *paths)
    assert list(report.rows) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(report.rows[name], values, rtol=1e-5)


def test_gates_accept_a_report_or_a_file_as_baseline(uq, z):
    baseline = uqcli.score_ensemble(z)
    Path("baseline.json").write_text(baseline.to_json())
    rules = ["bi.mean>1.1*baseline", "bi.max>1e9"]
    for value in (baseline, Path("baseline.json")):
        assert uqcli.score_ensemble(z, fail_if=rules, baseline=value).passed
        report = uqcli.score_ensemble(2 * z, fail_if=rules, baseline=value)
        assert not report.passed
        assert [gate.failed for gate in report.gates] == [True, False]
        assert report.gates[0].bound == pytest.approx(1.1 * baseline.metrics["bi.mean"])


def test_to_pandas_has_a_column_per_class(z):
    report = uqcli.score_evidence(np.exp(z[0]), mask=np.arange(30) > 4)
    frame = report.to_pandas()
    assert frame.index.tolist() == list(range(5, 30))
    np.testing.assert_array_equal(frame["vacuity"], report.rows["vacuity"])
    np.testing.assert_array_equal(frame["beliefs_3"], report.rows["beliefs"][:, 3])


def test_notebook_display_is_the_markdown_report_with_text_escaped(z):
    report = uqcli.score(z[0], ids=["<b>|*x*"] * 29 + ["y"])
    assert report._repr_markdown_() == report.to_markdown()
    assert "`<b>\\|*x*`" in report.to_markdown()
    assert "| confidence" in report.to_markdown()


def test_dataframe_matches_the_same_table_on_disk(uq, labeled_logits):
    z, y = labeled_logits
    frame = pd.DataFrame(softmax(z[0].astype(float), -1), columns=[f"prob_{c}" for c in "abcde"])
    frame["label"] = np.array(list("abcde"))[y]
    frame.to_csv("table.csv", index=False)
    expected = uq.get_report("evaluate table.csv")["metrics"]
    for report in (
        uqcli.evaluate(frame),
        uqcli.evaluate(frame.drop(columns="label"), frame["label"]),
        uqcli.evaluate(frame.drop(columns="label"), frame[["label"]]),
    ):
        assert json.loads(report.to_json())["metrics"] == expected


def test_dataframe_is_a_dataset_for_training_and_scoring(blobs):
    frame = pd.DataFrame(blobs[0], columns=list("abcd")).assign(species=list("xyz") * 50)
    (model,), _, report = uqcli.train_evidential_model(frame, labels="species", epochs=30)
    assert report.metrics["accuracy"] > 0.9
    reordered = frame[["species", *"dcba"]].assign(a=frame["a"] + 0.1)
    assert uqcli.score_evidence(model, dataset=reordered).metrics["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"top": -1}, "`top` must be an integer of at least 0"),
        ({"predictor": 9}, "predictor=9 is not among 4 members"),
        ({"reduce": "mean"}, "axes='row,row,class'"),
        ({"mc_dropout": 3}, "`mc_dropout` applies only with `dataset`"),
        ({"fail_if": "bi.mean>baseline"}, "needs `baseline`"),
    ],
)
def test_errors_name_keyword_arguments(z, options, expected):
    with pytest.raises(uqcli.InputError) as error:
        uqcli.score(z, **options)
    assert expected in str(error.value)
    assert "--" not in str(error.value)


def test_report_without_rows_has_the_same_metrics(z):
    report = uqcli.score(z, retain_rows=False)
    assert (report.rows, report.metrics) == ({}, uqcli.score(z).metrics)
    with pytest.raises(uqcli.InputError, match="retain_rows=True"):
        report.figure()


def test_series_of_labels_is_aligned_by_its_index(labeled_logits):
    z, y = labeled_logits
    frame, labels = pd.DataFrame(z[0]).add_prefix("logit_"), pd.Series(y)
    expected = uqcli.evaluate(z[0], y).metrics["accuracy"]
    assert uqcli.evaluate(frame, labels).metrics["accuracy"] == expected
    with pytest.raises(uqcli.InputError, match="by position or by id"):
        uqcli.evaluate(frame.sample(frac=1, random_state=0), labels)
    frame.index = labels.index = [f"row {index}" for index in range(600)]
    assert uqcli.evaluate(frame[::-1], labels).metrics["accuracy"] == expected
    assert uqcli.evaluate(z[0], labels).metrics["accuracy"] == expected


def test_arguments_of_a_wrong_type_are_input_errors(z):
    report = uqcli.score(z)
    for options, message in (
        ({"baseline": report.metrics}, "not a path"),
        ({"baseline": report.to_json()}, "not a path"),
        ({"calibration": report}, "is a Report"),
        ({"labels": [np.zeros(20), np.zeros(10)]}, "Concatenate batches"),
    ):
        with pytest.raises(uqcli.InputError, match=message):
            uqcli.score(z, **options)


def test_report_can_be_pickled(z):
    report = uqcli.evaluate(z, z[0].argmax(-1))
    assert pickle.loads(pickle.dumps(report)).to_json() == report.to_json()
