"""Per-row results in every output format."""

import csv
import json
import os
import shutil
import stat
import subprocess
import sys
import tracemalloc
from pathlib import Path

import duckdb
import numpy as np
import pytest
from reference import assert_exact, compute_scipy_bi
from safetensors.numpy import load_file

from uqcli.errors import InputError
from uqcli.io import row_writers
from uqcli.io.atomic import validate_output_path
from uqcli.io.output_writer import OutputFileSpec, write_outputs
from uqcli.io.tensors import open_tensor_file

EXTENSIONS = [".csv", ".jsonl", ".parquet", ".npz", ".safetensors"]
STORED = Path(__file__).parent / "stored"


def read_columns(path):
    if path.suffix == ".npz":
        with np.load(path) as columns:
            return dict(columns)
    if path.suffix == ".safetensors":
        return load_file(path)
    if path.suffix == ".parquet":
        return duckdb.read_parquet(str(path.rename("plain.parquet"))).fetchnumpy()
    lines = path.read_text().splitlines()
    records = list(csv.DictReader(lines) if path.suffix == ".csv" else map(json.loads, lines))
    return {name: np.array([float(record[name]) for record in records]) for name in records[0]}


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_every_output_format_round_trips(uq, save_arrays, z, extension, monkeypatch):
    monkeypatch.setattr(row_writers, "_CHUNK_CELL_COUNT", 28)
    path = Path("it's [a] *directory") / f"scores{extension}"
    path.parent.mkdir()
    uq.get_report("bi", save_arrays("z.npy", z), "-o", path)
    assert os.listdir(path.parent) == [path.name]
    assert path.stat().st_mode == Path("z.npy").stat().st_mode
    columns = read_columns(path)
    assert set(columns) == {"row", "prediction", "confidence", "bi"}
    np.testing.assert_array_equal(columns["row"], np.arange(30))
    np.testing.assert_array_equal(columns["prediction"], z.mean(0).argmax(-1))
    assert_exact(columns["bi"], compute_scipy_bi(z))
    np.testing.assert_array_equal(columns["bi"].astype("f4"), uq.get_rows("bi z.npy")["bi"])


def test_non_finite_cells_are_encoded_per_format(uq, save_arrays):
    save_arrays("z.npy", np.array([[[1.0, 0], [0, 1]], [[0, 1], [0, 1]]]))
    assert (
        uq("bi z.npy --format csv").stdout == "row,prediction,confidence,bi\n0,,,inf\n1,1,1.0,0.0\n"
    )
    first = json.loads(uq("bi z.npy --format jsonl").stdout.splitlines()[0])
    assert first == {"row": 0, "prediction": None, "confidence": None, "bi": None}


def test_input_is_never_overwritten(uq, save_arrays, z):
    before = Path(save_arrays("z.npz", logits=z)).read_bytes()
    os.symlink("z.npz", "link.csv")
    for name in ("z.npz", "./z.npz", "link.csv"):
        assert "is an input" in uq.get_error("bi z.npz -o", name)
    assert Path("z.npz").read_bytes() == before


def test_invalid_output_path_is_rejected_before_reading_input(uq):
    os.mkdir("directory.csv")
    assert "--json > FILE" in uq.get_error("bi absent.npy -o report.json")
    assert "directory of no/rows.csv does not exist" in uq.get_error("bi absent.npy -o no/rows.csv")
    assert "not a regular file" in uq.get_error("bi absent.npy -o directory.csv")


def test_replaced_output_keeps_mode_and_symlink(uq, save_arrays, z):
    Path("private.csv").touch(mode=0o600)
    os.symlink("private.csv", "link.csv")
    uq.get_report("bi -o link.csv", save_arrays("z.npy", z))
    assert Path("private.csv").read_text().startswith("row,")
    assert stat.S_IMODE(os.stat("private.csv").st_mode) == 0o600


def assert_protected(path):
    with pytest.raises(InputError, match=r"is a checkpoint.*overwrite=True"):
        validate_output_path(path, [])
    validate_output_path(path, [], overwrite=True)
    with pytest.raises(InputError, match="is an input"):
        validate_output_path(path, [path], overwrite=True)


@pytest.mark.parametrize("name", ["checkpoint_1_mlp.safetensors", "snapshot_1.safetensors.resume"])
def test_checkpoint_and_snapshot_require_overwrite(uq, name):
    assert_protected(shutil.copyfile(STORED / name, "renamed"))


@pytest.mark.parametrize("name", ["m.safetensors", "m.npz", "m.pt", "m.tar"])
@pytest.mark.parametrize(
    "key", ["fc.weight", "bias", "params/Dense_0/scale", "dense/kernel:0", "W1", "blocks.0.gain"]
)
def test_external_checkpoint_requires_overwrite(save_arrays, z, name, key):
    assert_protected(save_arrays(name, **{key: z}))


def test_scoring_preserves_checkpoint_without_importing_torch(save_arrays, z):
    before = Path(save_arrays("m.safetensors", weight=z)).read_bytes()
    arguments = ["-m", "uqcli", "score", save_arrays("z.npy", z), "-o", "m.safetensors"]
    result = subprocess.run([sys.executable, "-Ximporttime", *arguments], capture_output=True)
    assert result.returncode == 2
    assert b"is a checkpoint" in result.stderr
    assert b" torch\n" not in result.stderr
    assert Path("m.safetensors").read_bytes() == before


@pytest.mark.parametrize("name", ["out.safetensors", "out.npz"])
def test_results_and_logits_are_replaced_without_overwrite(uq, save_arrays, z, name):
    spec = OutputFileSpec("logits", z.shape, {"labels": np.arange(30)}, {"uq.format": "1"})
    save_arrays(name, logits=z, labels=np.arange(30))
    validate_output_path(name, [])
    write_outputs(name, spec, [z])
    for _ in range(2):
        uq.get_report("score", save_arrays("z.npy", z), "-o", name)
        assert "confidence" in read_columns(Path(name))


def test_long_id_does_not_pad_npz_column(uq):
    ids = np.array(["é" * 5000, *map(str, range(19_999))], object)
    tracemalloc.start()
    row_writers.get_row_writer("rows.npz")({"row": np.arange(20_000), "id": ids})
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10 << 20
    assert Path("rows.npz").stat().st_size < 1 << 20
    assert json.loads(read_columns(Path("rows.npz"))["id.json"].item()) == ids.tolist()
    assert open_tensor_file("rows.npz").tensors["id"].load_array().tolist() == ids.tolist()


@pytest.mark.parametrize("ids", [["a", "b" * 256], ["a" * 999, "b" * 999]], ids=["short", "equal"])
def test_ordinary_ids_are_a_string_array_in_npz(uq, ids):
    row_writers.get_row_writer("rows.npz")({"row": np.arange(2), "id": np.array(ids, object)})
    assert read_columns(Path("rows.npz"))["id"].tolist() == ids
