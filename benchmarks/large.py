"""Multi-gigabyte files, and a Dask cluster on the local machine."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, chdir

import numpy as np
from inputs import WIDE_SHAPE, InputSpec
from timing import (
    build_script_call,
    build_uq_call,
    measure_duration,
    measure_medians,
    measure_peak_megabytes,
    print_row,
)
lazy from distributed import Client

DASK_OPTIONS = [
    *("--scheduler-file", "scheduler.json"),
    *("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"),
]


def write_repeated_logits(path, repeat_count):
    """Write a .npy file of 800 MB times `repeat_count`, by repeating the rows of each member."""
    logits = InputSpec(WIDE_SHAPE).generate_logits().numpy()
    shape = (len(logits), repeat_count * logits.shape[1], logits.shape[2])
    with open(path, "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for member in logits:
            file.writelines([member.data] * repeat_count)
    os.sync()


def benchmark_large_file(run_count):
    write_repeated_logits("small.npy", 1)
    write_repeated_logits("large.npy", 10)
    calls = {
        "uq": build_uq_call("bi", "large.npy"),
        "NumPy in chunks": build_script_call("numpy_script", "bi_in_chunks", "large.npy"),
        "torch in chunks": build_script_call("torch_script", "bi_in_chunks", "large.npy"),
        "compiled, cached": build_script_call("torch_script", "bi_compiled", "large.npy"),
        "small file": build_uq_call("bi", "small.npy"),
    }
    calls["compiled, cached"]()
    durations = measure_medians(calls, run_count)
    small_duration = durations.pop("small file")
    print_row("`bi`", "8 GB", durations, measure_peak_megabytes("bi", "large.npy"))
    print_row("`bi`", "8 GB", {"uq": durations["uq"], "11 runs on 800 MB": 11 * small_duration})
    os.remove("large.npy")


def benchmark_cluster():
    """Compare one and two single-threaded workers, on a job of about one worker-minute."""
    write_repeated_logits("large.npy", 10)
    with ExitStack() as stack:

        def start_dask_process(*arguments):
            command = [sys.executable, "-m", "dask", *arguments, *DASK_OPTIONS]
            process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            stack.callback(process.kill)

        start_dask_process("scheduler", "--port", "0")
        client = stack.enter_context(Client(scheduler_file="scheduler.json"))
        options = ["--floor=1e-9", "--combine=probs", "--scheduler", client.scheduler.address]
        durations = {}
        for worker_count, name in enumerate(("one worker", "uq"), start=1):
            start_dask_process("worker", "--nthreads", "1", "--no-nanny", "--memory-limit", "0")
            client.wait_for_workers(worker_count)
            durations[name] = measure_duration(build_uq_call("score", "large.npy", *options))
    print_row("`score` in float64, two workers", "8 GB", durations)


def run_benchmarks(is_selected, run_count):
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        if is_selected("bi 8 GB"):
            benchmark_large_file(run_count)
        if is_selected("score cluster"):
            benchmark_cluster()
