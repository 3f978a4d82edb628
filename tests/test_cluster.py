"""`--scheduler`, with a real scheduler and real workers on loopback."""

import json
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from uqcli.engine import cluster
from uqcli.runtime import cache
from uqcli.sources import partitions

LOOPBACK_OPTIONS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@contextmanager
def start_dask_process(working_directory, *arguments):
    command = [sys.executable, "-m", "dask", *map(str, arguments), *LOOPBACK_OPTIONS]
    with subprocess.Popen(command, cwd=working_directory, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def start_cluster(working_directory, worker_count, status="running"):
    """Start a cluster in `working_directory`; yield its scheduler address and worker processes."""
    from distributed import Client

    scheduler_file = working_directory / "scheduler.json"
    file_option = ["--scheduler-file", scheduler_file]
    start_process = partial(start_dask_process, working_directory)
    with ExitStack() as stack:
        stack.enter_context(start_process("scheduler", "--port", 0, *file_option))
        worker_options = ["--nthreads", 1, "--no-nanny", "--local-directory", working_directory]
        processes = [
            stack.enter_context(start_process("worker", *file_option, *worker_options))
            for _ in range(worker_count)
        ]
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
        scheduler_address = json.loads(scheduler_file.read_text())["address"]
        with Client(scheduler_address, set_as_default=False) as client:

            def list_statuses():
                workers = client.sync(client.scheduler.identity, n_workers=-1)["workers"]
                return [worker["status"] for worker in workers.values()]

            wait_until(lambda: list_statuses() == [status] * worker_count)
        yield scheduler_address, processes


@pytest.fixture(scope="module")
def scheduler_address(tmp_path_factory):
    with start_cluster(tmp_path_factory.mktemp("cluster"), worker_count=2) as (address, _):
        yield address


def assert_cluster_matches_local(uq, command_line, scheduler_address):
    expected = uq.get_rows(command_line)
    actual = uq.get_rows(command_line, "--scheduler", scheduler_address)
    assert list(actual) == list(expected)
    for column_name, expected_column in expected.items():
        if expected_column.dtype.kind == "f":
            np.testing.assert_allclose(
                actual[column_name], expected_column, rtol=1e-4, atol=1e-9, err_msg=column_name
            )
        else:
            np.testing.assert_array_equal(actual[column_name], expected_column, err_msg=column_name)


@pytest.mark.parametrize(
    "command_line",
    [
        "bi z.npz",
        "evaluate z.npz --ood z.npz",
        "divergence z.npz one.csv",
        "region 'part*.safetensors' --contains one.csv",
        "edl-predict evidence.npy",
    ],
)
def test_cluster_matches_local_results_on_saved_outputs(
    uq, save_arrays, labeled_logits, scheduler_address, command_line
):
    z, y = labeled_logits
    save_arrays("z.npz", logits=z, labels=np.where(y == 2, -100, y))
    save_arrays("evidence.npy", np.exp(z[0]))
    save_arrays("part1.safetensors", logits=z[:, :250])
    save_arrays("part2.safetensors", logits=z[:, 250:])
    np.savetxt("one.csv", z[0], delimiter=",")
    assert_cluster_matches_local(uq, command_line, scheduler_address)


def test_cluster_matches_local_results_on_checkpoints(uq, save_arrays, blobs, scheduler_address):
    save_arrays("d.npz", x=blobs[0], y=blobs[1])
    uq.get_report(
        "ensemble-train --dataset d.npz --members 2 --epochs 2 --model-arg dropout=0.2 -o e"
    )
    model_arguments = (
        "e/member-00.safetensors e/member-01.safetensors --dataset d.npz --mc-dropout 3"
    )
    assert_cluster_matches_local(uq, f"evaluate {model_arguments}", scheduler_address)
    for output_path, scheduler_option in (
        ("here.npy", ""),
        ("there.npy", f"--scheduler {scheduler_address}"),
    ):
        uq.get_report(f"logits {model_arguments} -o {output_path} {scheduler_option}")
    np.testing.assert_allclose(np.load("there.npy"), np.load("here.npy"), atol=1e-5)


def test_invalid_values_and_cluster_mismatches_are_rejected(
    uq, save_arrays, z, scheduler_address, monkeypatch
):
    z[1, 20, 3] = np.nan
    assert "member 1, row 20, class 3" in uq.get_error(
        "bi --scheduler", scheduler_address, save_arrays("z.npy", z)
    )
    save_arrays("mine.npy", z[:, :9])
    compute_fingerprint = partitions.compute_fingerprint
    for overrides, expected_message in (
        ({"path": "/absent.npy"}, "every worker sees it"),
        ({"size": 1}, "differs from the file"),
    ):
        monkeypatch.setattr(
            partitions,
            "compute_fingerprint",
            lambda path, overrides=overrides: compute_fingerprint(path)._replace(**overrides),
        )
        assert expected_message in uq.get_error("bi mine.npy --scheduler", scheduler_address)
    assert "Cannot reach" in uq.get_error(
        "bi mine.npy --scheduler", scheduler_address.replace("tcp", "tls")
    )
    monkeypatch.setattr(cluster, "__version__", "0.0.1")
    assert "not 0.0.1" in uq.get_error("bi mine.npy --scheduler", scheduler_address)


def test_workers_reload_modified_user_code(uq, save_arrays, blobs, scheduler_address, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    save_arrays("x.npy", blobs[0])
    for checkpoint_path in ("a.pt", "b.pt"):
        torch.save(torch.nn.Linear(4, 3).state_dict(), checkpoint_path)
    for scale in ("1", "10.0"):
        Path("scaled.py").write_text(
            "import torch\nclass Net(torch.nn.Linear):\n"
            f"    def forward(self, x): return {scale} * super().forward(x) - 2\n"
            "def build(): return Net(4, 3)\n"
        )
        sys.modules.pop("scaled", None)
        assert_cluster_matches_local(
            uq, "bi a.pt b.pt --model scaled:build --dataset x.npy", scheduler_address
        )


def test_worker_evicts_idle_cached_resource(monkeypatch):
    monkeypatch.setattr(cache, "IDLE_TIMEOUT_SECONDS", 0.2)
    resource = cache.get_cached_resource("run", list)
    assert cache.get_cached_resource("run", list) is resource
    wait_until(lambda: "run" not in cache._resources)


def test_killed_worker_does_not_change_results(uq, save_arrays, rng, tmp_path, monkeypatch):
    save_arrays("z.npy", rng.standard_normal((3, 200_000, 10), np.float32))
    monkeypatch.setattr(partitions, "_PARTITION_VALUE_COUNT", 1 << 16)
    get_result, results = cluster._Cluster.wait_for_result, []
    with start_cluster(tmp_path, worker_count=2) as (scheduler_address, (worker_process, _)):

        def get_result_and_kill_worker(*arguments):
            results.append(get_result(*arguments))
            if len(results) == 20:
                assert "z.npy" in Path(f"/proc/{worker_process.pid}/maps").read_text()
                worker_process.kill()
            return results[-1]

        monkeypatch.setattr(cluster._Cluster, "wait_for_result", get_result_and_kill_worker)
        assert_cluster_matches_local(uq, "score z.npy", scheduler_address)
        assert worker_process.poll() == -9
    assert len(results) > 80


def test_frozen_worker_is_replaced_and_a_frozen_cluster_is_reported(
    uq, save_arrays, z, tmp_path, monkeypatch
):
    save_arrays("z.npy", z)
    monkeypatch.setattr(cluster, "HEARTBEAT_TIMEOUT_SECONDS", 3)
    monkeypatch.setattr(cluster, "WORKER_TIMEOUT_SECONDS", 0.2)
    with start_cluster(tmp_path, worker_count=2) as (scheduler_address, worker_processes):
        worker_processes[0].send_signal(signal.SIGSTOP)
        assert_cluster_matches_local(uq, "bi z.npy", scheduler_address)
        worker_processes[1].send_signal(signal.SIGSTOP)
        message = uq.get_error("bi z.npy --scheduler", scheduler_address)
    assert "2 workers paused or not responding" in message


def test_paused_worker_is_reported(uq, save_arrays, z, tmp_path, monkeypatch):
    # Any process exceeds this fraction of its memory limit.
    monkeypatch.setenv("DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE", "0.000001")
    monkeypatch.setattr(cluster, "WORKER_TIMEOUT_SECONDS", 0.2)
    with start_cluster(tmp_path, worker_count=1, status="paused") as (scheduler_address, _):
        message = uq.get_error("bi --scheduler", scheduler_address, save_arrays("z.npy", z))
    assert "1 worker paused or not responding" in message


def test_unavailable_cluster_and_distributed_training_are_rejected(
    uq, save_arrays, z, tmp_path, monkeypatch
):
    monkeypatch.setattr(cluster, "WORKER_TIMEOUT_SECONDS", 0.2)
    with start_cluster(tmp_path, worker_count=0) as (scheduler_address, _):
        assert "has no workers" in uq.get_error(
            "bi --scheduler", scheduler_address, save_arrays("z.npy", z)
        )
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 0.5)
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        unreachable_address = f"tcp://127.0.0.1:{non_listening_socket.getsockname()[1]}"
        assert "Cannot reach a scheduler" in uq.get_error(
            "bi z.npy --scheduler", unreachable_address
        )
    assert "one machine" in uq.get_error(
        "edl-train --dataset digits --scheduler", scheduler_address
    )
