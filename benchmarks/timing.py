"""Timing of processes and functions, and the Markdown rows that report the results."""

import re
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

UQ = [str(Path(sys.executable).with_name("uq"))]
ALTERNATIVES_DIRECTORY = Path(__file__).resolve().parent / "alternatives"
HEADER = "| Job | Input | `uq` | Fastest alternative | Others | Memory |\n|:--|:--|--:|--:|:--|--:|"


def run_process(*arguments):
    subprocess.run(list(map(str, arguments)), check=True, capture_output=True)


def build_uq_call(*arguments):
    """Return a function that runs `uq` with `arguments`."""
    return partial(run_process, *UQ, *arguments)


def build_script_call(name, *arguments):
    """Return a function that runs the alternative script `name` with `arguments`."""
    return partial(run_process, sys.executable, ALTERNATIVES_DIRECTORY / f"{name}.py", *arguments)


def measure_duration(function):
    """Return the wall-clock duration of `function()` in seconds."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_medians(functions, run_count):
    """Return the median durations by name. Runs are interleaved, so that load affects all alike."""
    durations = {name: [] for name in functions}
    for _ in range(run_count):
        for name, function in functions.items():
            durations[name].append(measure_duration(function))
    return {name: statistics.median(values) for name, values in durations.items()}


def measure_process(*arguments, poll_seconds=0.02):
    """Return a command's duration, and its peak anonymous memory, which excludes mapped files."""
    peak_kibibytes, start, null = 0, time.perf_counter(), subprocess.DEVNULL
    with subprocess.Popen(list(map(str, arguments)), stdout=null, stderr=null) as process:
        while process.poll() is None:
            with suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                if match := re.search(r"RssAnon:\s+(\d+)", status):
                    peak_kibibytes = max(peak_kibibytes, int(match[1]))
            time.sleep(poll_seconds)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return time.perf_counter() - start, peak_kibibytes * 1024 / 1e6


def measure_peak_megabytes(*arguments):
    """Return the peak anonymous memory of `uq` with `arguments`."""
    return measure_process(*UQ, *arguments, poll_seconds=0.002)[1]


def format_speedup(name, ratio):
    return f"{name} {ratio:.1f}×" if ratio >= 0.95 else f"{name} {ratio:.2f}×"


def print_row(job, input_description, durations, megabytes=None):
    """Print the duration of `uq` and its speedup over each other entry of `durations`."""
    seconds = durations["uq"]
    alternatives = sorted((name for name in durations if name != "uq"), key=durations.get)
    fastest, *others = (format_speedup(name, durations[name] / seconds) for name in alternatives)
    duration = f"{seconds:.2f} s" if seconds >= 0.1 else f"{1000 * seconds:.1f} ms"
    memory = "" if megabytes is None else f"{megabytes:.0f} MB"
    cells = (job, str(input_description), duration, f"**{fastest}**", ", ".join(others), memory)
    print(f"| {' | '.join(cells)} |", flush=True)
