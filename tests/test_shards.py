"""Inputs whose rows are split over the files of a directory or a glob pattern."""

import os
from pathlib import Path

import numpy as np
import pytest
from reference import assert_exact, compute_scipy_bi

SPLIT_INDICES = [1, 2, 40, 41, 90, 200, 210, 330, 400, 555]


def save_shards(save_arrays, directory, extension, z, y):
    os.mkdir(directory)
    for index, rows in enumerate(np.split(np.arange(600), SPLIT_INDICES)):
        save_arrays(
            f"{directory}/part-{index}{extension}",
            z[..., rows, :],
            logits=z[..., rows, :],
            labels=y[rows],
        )
    Path(directory, "_SUCCESS").touch()
    return directory


@pytest.mark.parametrize("extension", [".npz", ".safetensors"])
def test_shards_give_the_same_metrics_as_one_file(uq, save_arrays, labeled_logits, extension):
    z, y = labeled_logits
    y[::7] = -100
    expected = uq.get_report("evaluate", save_arrays("z.npz", logits=z, labels=y))["metrics"]
    members = [save_shards(save_arrays, f"m{m}", extension, z[m], y) for m in range(4)]
    for files in (
        [save_shards(save_arrays, "all", extension, z, y)],
        members,
        [f"{m}/part-*" for m in members],
    ):
        report = uq.get_report("evaluate", *files)
        assert (report["metrics"], report["input"]["shards"]) == (expected, 11)


def test_labels_and_tables_may_be_sharded(uq, save_arrays, labeled_logits):
    z, y = labeled_logits
    os.mkdir("z"), os.mkdir("y")
    for index, rows in enumerate(np.split(np.arange(600), [250])):
        np.savetxt(f"z/{index}.csv", z[0, rows], delimiter=",")
        save_arrays(f"y/{index}.npy", y[rows])
    assert (
        uq.get_report("score z --labels y")["metrics"]["accuracy"] == (z[0].argmax(-1) == y).mean()
    )


def test_shards_may_have_different_sequence_lengths(uq, save_arrays, rng):
    batches = [rng.normal(size=(2, 3, length, 4)) for length in (5, 2)]
    for index, z in enumerate(batches):
        save_arrays(f"{index}.npz", logits=z, attention_mask=z[0, ..., 0] < 1)
    expected = np.concatenate([compute_scipy_bi(z)[z[0, ..., 0] < 1] for z in batches])
    assert_exact(uq.get_rows("bi '[01].npz'")["bi"], expected)
    for index, z in enumerate(batches):
        save_arrays(f"{index}.npz", logits=z[0], attention_mask=z[0, ..., 0] < 0)
    assert "--axes row,row,class" in uq.get_error("score '[01].npz'")


def test_invalid_shards_are_rejected(uq, save_arrays, labeled_logits):
    z, y = labeled_logits
    save_shards(save_arrays, "z", ".npy", z, y)
    assert "is an input" in uq.get_error(
        "bi", save_shards(save_arrays, "w", ".npz", z, y), "-o", "w/part-3.npz"
    )
    z[2, 45, 1] = np.nan
    save_arrays("z/part-4.npy", z[:, 41:90])
    assert "member 2, row 45 (row 4 of z/part-4.npy), class 1" in uq.get_error("bi z")
    save_arrays("z/part-4.npy", z[:, 41:90, :4])
    assert "The shards of z differ" in uq.get_error("bi z")
    Path("z/notes.txt").touch()
    assert "several extensions" in uq.get_error("bi z")


def test_directory_of_members_is_rejected_as_shards(uq, save_arrays, labeled_logits):
    os.mkdir("runs")
    for index, member in enumerate(labeled_logits[0]):
        save_arrays(f"runs/{index}.npy", member)
    assert "two models on the same rows" in uq.get_error("score runs")
    assert uq.get_report("score runs --axes row,class")["input"]["rows"] == 2400
