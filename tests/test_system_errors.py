"""Signals and exhausted system resources during input and output are reported as such."""

import errno
import gzip
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from uqcli.errors import InputError
from uqcli.io.row_writers import get_row_writer

resource = pytest.importorskip("resource")

# Sends a signal to its own process during a slow query. DuckDB polls for signals between tasks.
SIGNAL_SCRIPT = """
import os, sys, threading
from uqcli.__main__ import main
from uqcli.io import row_writers
from uqcli.io.tables.table import Table

def start_slow_query():
    threading.Timer(0.3, os.kill, (os.getpid(), {signal_number})).start()
    tasks = " UNION ALL ".join(["FROM range(30_000_000)"] * 100)
    return f"(SELECT sum(hash(range))::DOUBLE FROM ({{tasks}}))"

if {is_reading}:
    Table._build_query = lambda *_: f"SELECT {{start_slow_query()}}"
else:
    row_writers._encode_column = lambda name, cells, _: (
        {{name: cells}}, start_slow_query() if name == "row" else "1"
    )
main()
"""

OPEN_FILES_SCRIPT = """
import os, resource, sys
from uqcli.errors import InputError
from uqcli.io.tables import open_table
from uqcli.io.tensors import open_tensor_file

open_file = open_table if sys.argv[1].endswith(("csv", "jsonl")) else open_tensor_file
opened = open_file(sys.argv[1])
resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
try:
    opened.read_columns(["p"]) if open_file is open_table else open_file(sys.argv[1])
except InputError as error:
    print(error)
"""


def run_python(*arguments, **options):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=30, **options)


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))


@pytest.mark.parametrize("signal_number", [2, 15], ids=["SIGINT", "SIGTERM"])
@pytest.mark.parametrize("is_reading", [True, False], ids=["read", "write"])
def test_signal_inside_duckdb_sets_exit_status(uq, signal_number, is_reading):
    Path("t.csv").write_text("logit_0,logit_1\n0.5,1.5\n")
    script = SIGNAL_SCRIPT.format(signal_number=signal_number, is_reading=is_reading)
    result = run_python("-c", script, "score", "t.csv", "-o", "rows.parquet")
    assert (result.returncode, result.stderr.strip()) == (128 + signal_number, "")
    assert os.listdir() == ["t.csv"]


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "z.safetensors", "z.npz"])
def test_error_reports_open_file_limit(save_arrays, z, name):
    Path("t.csv").write_text("p\n0.5\n")
    Path("t.jsonl").write_text('{"p": 0.5}\n')
    if name.startswith("z"):
        save_arrays(name, logits=z)
    message = run_python("-c", OPEN_FILES_SCRIPT, name).stdout
    assert message.startswith(f"Cannot read {name}: Too many open files.")
    assert "ulimit -n" in message


@pytest.mark.parametrize(
    ("arguments", "action"),
    [
        ("z.npy -o rows.parquet", "write rows.parquet"),
        ("z.npy -o rows.safetensors", "write rows.safetensors"),
        ("z.npy --format csv", "write a temporary file"),
        ("z.npy.gz", "copy z.npy.gz to a temporary file"),
    ],
)
def test_failed_write_names_file_and_system_error(save_arrays, rng, arguments, action):
    content = Path(save_arrays("z.npy", rng.normal(size=(2000, 3)))).read_bytes()
    Path("z.npy.gz").write_bytes(gzip.compress(content))
    result = run_python("-Bm", "uqcli", "score", *arguments.split(), preexec_fn=limit_file_size)
    assert result.returncode == 2
    assert result.stderr.startswith(f"Error: Cannot {action}: File too large.\n")


def test_error_reports_full_disk(uq, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(InputError, match=r"No space left on device\. Free disk space"):
        get_row_writer("rows.npz")({"row": np.arange(3)})
    assert os.listdir() == []
