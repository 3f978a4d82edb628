"""Released names and stored files keep working. `stored/interface.json` may only gain entries."""

import json
import shutil
from pathlib import Path

import duckdb
import numpy as np
import pytest
from interface import describe_signature, list_options, list_safetensors_keys, list_written_keys
from safetensors.numpy import load_file

STORED = Path(__file__).parent / "stored"
RELEASED = json.loads((STORED / "interface.json").read_text())
RESUME = "edl-train --dataset data.npz --epochs 4 --batch-size 16 --model-arg width=4 --resume"


@pytest.mark.parametrize("command", RELEASED["options"])
def test_released_options_exist(command):
    assert set(RELEASED["options"][command]) <= set(list_options()[command])


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_released_signatures_accept_the_same_calls(name):
    released, current = RELEASED["signatures"][name], describe_signature(name)
    positional = released[: released.index("*")] if "*" in released else released
    positional = [entry for entry in positional if entry != "options"]
    assert current[: len(positional)] == positional
    assert set(released) <= set(current)


def test_released_keys_are_written(uq, images):
    written = list_written_keys(uq, *images)
    missing = {name: set(keys) - set(written[name]) for name, keys in RELEASED["keys"].items()}
    assert {name: keys for name, keys in missing.items() if keys} == {}


def test_format_1_snapshot_resumes_to_the_same_weights(uq):
    shutil.copy(STORED / "snapshot_1_data.npz", "data.npz")
    shutil.copy(STORED / "snapshot_1.safetensors.resume", "model.safetensors.resume")
    assert list_safetensors_keys("model.safetensors.resume") == RELEASED["snapshot"]
    uq.get_report(f"{RESUME} -o model.safetensors")
    actual, expected = map(
        load_file, ("model.safetensors", STORED / "snapshot_1_final.safetensors")
    )
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-3, atol=1e-4)


def test_format_1_parquet_file_opens_and_is_written_identically(uq):
    stored = STORED / "rows_1.parquet"
    uq.get_report("edl-predict", STORED / "outputs_1.safetensors", "-o", "rows.parquet")
    for query in ("DESCRIBE FROM '{}'", "SELECT key, value FROM parquet_kv_metadata('{}')"):
        actual, expected = (
            duckdb.sql(query.format(p)).fetchall() for p in ("rows.parquet", stored)
        )
        assert set(expected) <= set(actual)
    with np.load(STORED / "checkpoint_1_data.npz") as expected:
        actual = uq.get_rows("edl-predict", stored)["evidence"]
        np.testing.assert_allclose(actual, expected["cnn"], rtol=1e-4)
