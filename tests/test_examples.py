"""The example scripts that reproduce the paper's experiments, with reduced problem sizes."""

import csv
import importlib
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run_example(uq, monkeypatch, capsys):
    """Return a function that runs an example script and returns its result tables by name."""
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)

    def run_example(command_line):
        module_name, *arguments = command_line.split()
        monkeypatch.setattr(sys, "argv", [module_name, *arguments])
        importlib.import_module(module_name).main()
        tables = {}
        for path in Path("results").glob("*.csv"):
            assert path.with_suffix(".png").stat().st_size > 10_000
            tables[path.stem] = list(csv.DictReader(path.read_text().splitlines()))
        return tables

    return run_example


def test_iris_example_reproduces_published_results(run_example):
    actual = [float(row["value"]) for row in run_example("iris --fresh 5")["iris"]]
    assert actual[:2] == pytest.approx([0.94, 0.98], abs=0.021)
    assert 0.001 < actual[2] < actual[3] < 0.03
    assert actual[4] >= actual[5] >= actual[6] >= 0.8


def test_toy_example_reproduces_accuracies_and_rank_correlations(run_example):
    tables = run_example("toy --models 4 --side 12 --jobs 1")
    accuracies = [float(row["accuracy"]) for row in tables["toy-classifiers"][:8]]
    assert accuracies == pytest.approx([0.87, 0.91, 0.92, 0.86, 0.85, 0.85, 0.83, 0.89], abs=0.03)
    correlations = [float(row["rank correlation"]) for row in tables["toy-estimates"]]
    assert correlations[::4] == pytest.approx([1] * 3)
    assert np.mean(correlations) > 0.5


@pytest.mark.parametrize("layout", ["generated", "arrays", "directories"])
def test_corruption_example_supports_every_dataset_layout(
    uq, run_example, save_arrays, images, rng, monkeypatch, layout
):
    def run_in_process(command, **_):
        return SimpleNamespace(returncode=uq("", *command[3:]).exit_code)

    if layout != "generated":
        monkeypatch.setattr("subprocess.run", run_in_process)
    row_indices = np.argsort(images[1], kind="stable")
    x, y = np.repeat(images[0][row_indices, ..., None], 3, axis=-1), images[1][row_indices]
    save_arrays("clean.npz", x=x, y=y)
    uq.get_report("ensemble-train --dataset clean.npz --members 2 --epochs 30 -o e")
    noise = rng.integers(256, size=x.shape, dtype=np.uint8)
    Path("C").mkdir()
    if layout == "arrays":
        save_arrays("C/noise.npy", np.concatenate([x] * 4 + [noise]))
        save_arrays("C/labels.npy", np.tile(y, 5))
    for index in range(60 * (layout == "directories")):
        Path(f"C/noise/5/{y[index]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise[index]).save(f"C/noise/5/{y[index]}/{index:02}.png")

    command_line = "corruption e/member-00.safetensors e/member-01.safetensors --dataset clean.npz"
    official_option = "" if layout == "generated" else "--official C"
    rows = run_example(
        f"{command_line} --views 2 --severities 5 --validation 0.5 {official_option}"
    )["corruption"]
    assert [row["severity"] for row in rows] == ["0"] * 3 + ["5"] * 3
    assert all(float(row["accuracy"]) > 0.95 and float(row["kept"]) > 0.6 for row in rows[:3])
    assert (float(rows[3]["accuracy"]) > 0.7) == (layout == "generated")
