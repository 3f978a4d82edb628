"""Process-level behavior: pipes, terminals, signals, imports and memory usage."""

import os
import pty
import re
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from uqcli._version import __version__
from uqcli.cli.app import COMMANDS

UQ_COMMAND = [sys.executable, "-m", "uqcli"]
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and /dev/full")


def run_uq(command_line, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([*UQ_COMMAND, *command_line.split()], text=True, timeout=120, **options)


def measure_peak_private_bytes(process):
    """Poll `process` until it exits, and return its peak anonymous resident memory in bytes."""
    peak_kib = 0
    while process.poll() is None:
        with suppress(OSError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak_kib = max([peak_kib, *map(int, re.findall(r"RssAnon:\s+(\d+)", status))])
        time.sleep(0.002)
    return 1024 * peak_kib


@pytest.fixture
def large_input_path(save_arrays, rng):
    return save_arrays("long.npy", rng.standard_normal((2, 600_000, 2), np.float32))


def test_version_and_help_are_printed():
    assert run_uq("--version").stdout == f"uq {__version__}\n"
    for command in ("", *COMMANDS):
        help_text = run_uq(f"{command} --help").stdout
        assert "Examples:" in help_text
        assert not re.search(r"<(bool|str|int|list)|[{}]", help_text)
    assert "Usage: uq bi [OPTIONS] FILE... " in run_uq("bi --help").stdout


def test_user_code_is_finalized_at_exit_without_leak_reports(save_arrays, blobs):
    Path("net.py").write_text(
        "import importlib.util, torch\n"
        "if importlib.util.find_spec('triton'): import triton\n"
        "def build():\n"
        "    model = torch.nn.Linear(4, 3)\n"
        "    model.cycle, model.log = [model], Log()\n"
        "    return model\n"
        "class Log:\n"
        "    def __del__(self, mkdir=__import__('os').mkdir): mkdir('finalized')\n"
    )
    save_arrays("w.pt", weight=np.eye(3, 4, dtype="f4"), bias=np.zeros(3, "f4"))
    result = run_uq(f"score w.pt --model net.py:build --dataset {save_arrays('x.npy', blobs[0])}")
    assert (result.returncode, result.stderr) == (0, "")
    assert Path("finalized").exists()


def test_shell_completes_commands_options_and_values():
    def get_completions(command_line):
        completion_variables = {
            "COMP_WORDS": command_line,
            "COMP_CWORD": str(command_line.count(" ")),
        }
        return run_uq(
            "", env=os.environ | completion_variables | {"_UQ_COMPLETE": "complete_bash"}
        ).stdout.split()

    assert get_completions("uq div") == ["divergence"]
    assert get_completions("uq bi --fa") == ["--fail-if"]
    assert get_completions("uq bi --kind pr") == ["probs"]


@pytest.mark.parametrize("input_path", ["z.safetensors", "z.npy", "z.npz"])
@pytest.mark.parametrize("command", ["bi", "score", "region", "edl-predict"])
def test_scoring_imports_no_large_dependency_except_numpy(save_arrays, z, input_path, command):
    save_arrays(input_path, abs(z), outputs=abs(z))
    result = run_uq(f"{command} {input_path}", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported_modules = set(re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE))
    assert result.returncode == 0
    assert imported_modules & {"numpy", "torch", "duckdb", "scipy", "matplotlib", "dask"} == {
        "numpy"
    }


@pytest.mark.parametrize("output_format", ["table", "json", "csv"])
@pytest.mark.parametrize(("rule", "expected_status"), [("bi.max>0", 3), ("bi.max<0", 0)])
def test_closed_pipe_preserves_gate_exit_status(
    large_input_path, output_format, rule, expected_status
):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    result = run_uq(
        f"bi {large_input_path} --format {output_format} --fail-if {rule}",
        stdout=write_descriptor,
        stderr=write_descriptor,
    )
    os.close(write_descriptor)
    assert result.returncode == expected_status


def test_ascii_terminal_receives_ascii_report(save_arrays, z):
    result = run_uq(f"bi {save_arrays('é.npy', z)}", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert "4 members x 30 rows" in result.stdout
    assert "####" in result.stdout


@requires_linux
def test_enospc_on_standard_output_is_reported(save_arrays, z):
    with open("/dev/full", "w") as full_device:
        result = run_uq(f"bi {save_arrays('z.npy', z)} --json", stdout=full_device)
    assert result.returncode == 2
    assert result.stderr.startswith("Error: Cannot write the results: No space left")


@pytest.mark.parametrize("extension", [".csv", ".parquet", ".npz", ".safetensors"])
def test_failed_write_preserves_existing_output(large_input_path, extension):
    output_path = Path(f"rows{extension}")
    output_path.write_text("older")
    result = run_uq(
        f"bi {large_input_path} -o {output_path}",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000)),
    )
    assert result.returncode == 2, result.stderr
    assert re.search("Cannot write .*: File too large", result.stderr)
    assert output_path.read_text() == "older"
    assert sorted(os.listdir()) == [large_input_path, output_path.name]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_write_removes_temporary_files(large_input_path, signal_number):
    with subprocess.Popen(
        [*UQ_COMMAND, "bi", large_input_path, "-o", "rows.jsonl"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not any(path.stat().st_size for path in Path().glob(".uq-*/partial")):
            assert process.poll() is None
            time.sleep(0.002)
        process.send_signal(signal_number)
        assert process.stderr.read() == b""
    assert process.returncode == 128 + signal_number
    assert os.listdir() == [large_input_path]


def test_member_count_may_exceed_open_file_limit(save_arrays, z):
    input_paths = " ".join(save_arrays(f"{index}.npy", z[index % 4]) for index in range(300))
    limits = (128, 128)
    result = run_uq(
        f"bi {input_paths}", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    )
    assert "300 members" in result.stdout


def test_progress_bar_is_shown_only_on_terminal(large_input_path):
    disable_delay_code = (
        "import uqcli.runtime.progress as p, uqcli.__main__ as m; p._DISPLAY_DELAY_SECONDS = 0"
    )
    command = [sys.executable, "-c", f"{disable_delay_code}; m.main()", "bi", large_input_path]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    read_descriptor, terminal_descriptor = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    subprocess.run(
        command, stdout=subprocess.DEVNULL, stderr=terminal_descriptor, env=environment, check=True
    )
    assert b"Scoring" in os.read(read_descriptor, 1 << 16)
    os.close(read_descriptor)
    os.close(terminal_descriptor)


@requires_linux
@pytest.mark.parametrize(
    "shape", [(10, 12_000, 1000), (600, 2, 100_000), (4, 1, 30, 1000, 1000)], ids=str
)
def test_private_memory_is_bounded_for_large_input(uq, rng, shape):
    z = np.lib.format.open_memmap("z.npy", "w+", np.float32, shape)
    for member in z:
        member[:] = 4 * rng.random(member.shape, np.float32)
    axes = "member,row,class" + ",row" * (len(shape) - 3)
    with subprocess.Popen(
        [*UQ_COMMAND, "bi", "z.npy", "--axes", axes, "--threads", "32"]
    ) as process:
        peak_bytes = measure_peak_private_bytes(process)
    os.remove("z.npy")
    assert process.returncode == 0
    assert 10e6 < peak_bytes < 300e6 < z.nbytes


def test_plot_ignores_the_matplotlib_backend_of_a_notebook(save_arrays, z, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    result = run_uq(f"bi {save_arrays('z.npy', z)} --plot bi.png")
    assert result.returncode == 0, result.stderr
    assert Path("bi.png").read_bytes().startswith(b"\x89PNG")
