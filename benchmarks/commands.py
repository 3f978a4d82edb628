"""End-to-end process times of the commands on saved outputs, against equivalent scripts."""

import os
import tempfile
from contextlib import chdir
from typing import NamedTuple

from inputs import (
    AXIS_ORDERS,
    LARGE_SHAPES,
    LONG_SHAPE,
    SMALL_SHAPE,
    TOKEN_SHAPE,
    WIDE_SHAPE,
    InputSpec,
)
from timing import (
    build_script_call,
    build_uq_call,
    measure_medians,
    measure_peak_megabytes,
    print_row,
)

UQ_BI = "`uq bi`"
MILLION_ROW_SHAPE = (1_000_000, 10)
LABELED_SHAPES = [(10_000, 10), MILLION_ROW_SHAPE, (50_000, 1_000)]


class Case(NamedTuple):
    """A command with its options, its input, and the alternatives to compare it with."""

    command: str
    input_spec: InputSpec
    alternatives: tuple[str, ...] = ("NumPy", "torch")


CASES = [
    Case("bi", InputSpec(SMALL_SHAPE)),
    *(Case(name, InputSpec(shape)) for shape in LARGE_SHAPES for name in ("bi", "divergence")),
    *(
        Case("bi", InputSpec(WIDE_SHAPE, variant), ("torch",))
        for variant in ("bfloat16", "float16", "near-identical")
    ),
    *(
        Case("bi", InputSpec(WIDE_SHAPE, variant))
        for variant in ("float64", "int8", "probabilities", "masked", ".npy", ".npz")
    ),
    Case("bi", InputSpec(WIDE_SHAPE, ".pt"), ("torch",)),
    *(Case(f"bi --axes {axes}", InputSpec(WIDE_SHAPE, axes)) for axes in AXIS_ORDERS),
    *(
        Case("bi", InputSpec(shape))
        for shape in [(5, 10_000_000, 2), (2, 400, 250_000), (1_000, 2_000, 100), (100, 40, 50_257)]
    ),
    Case("score", InputSpec(SMALL_SHAPE), ("NumPy",)),
    *(Case("score", InputSpec(shape), ("NumPy", UQ_BI)) for shape in LARGE_SHAPES),
    Case("score", InputSpec(WIDE_SHAPE, "near-identical"), ("NumPy", UQ_BI)),
    Case("score -o rows.npz", InputSpec(LONG_SHAPE), ("NumPy",)),
    *(
        Case(f"score -o rows{suffix}", InputSpec(MILLION_ROW_SHAPE, suffix), ("pandas",))
        for suffix in (".csv", ".jsonl", ".parquet")
    ),
    *(Case("evaluate", InputSpec(shape, "labeled"), ("torchmetrics",)) for shape in LABELED_SHAPES),
    *(
        Case("calibrate -o cal.json", InputSpec(shape, "labeled"), ("NumPy",))
        for shape in LABELED_SHAPES
    ),
    *(Case("region", InputSpec(shape), ("NumPy",)) for shape in (LONG_SHAPE, TOKEN_SHAPE)),
    *(
        Case("edl-predict", InputSpec(shape, "evidence"))
        for shape in [(20_000_000, 10), (4_000, 50_257)]
    ),
    Case("edl-predict -o rows.npz", InputSpec((50_000, 1_000), "evidence"), ("NumPy",)),
]


def benchmark_case(case, run_count):
    command_name, *options = case.command.split()
    seeds = (1, 2) if command_name == "divergence" else (1,)
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        paths = [case.input_spec.write_file(directory, seed) for seed in seeds]
        os.sync()
        arguments = [command_name, *paths, *options]
        calls = {"uq": build_uq_call(*arguments)}
        for name in case.alternatives:
            if name == UQ_BI:
                calls[name] = build_uq_call("bi", *paths)
            else:
                calls[name] = build_script_call(f"{name.lower()}_script", *arguments)
        megabytes = measure_peak_megabytes(*arguments)
        durations = measure_medians(calls, run_count)
    print_row(f"`{case.command}`", case.input_spec, durations, megabytes)


def run_benchmarks(is_selected, run_count):
    for case in CASES:
        if is_selected(f"{case.command} {case.input_spec}"):
            benchmark_case(case, run_count)
