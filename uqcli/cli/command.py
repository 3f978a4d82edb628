"""From a function that returns a report to a subcommand that prints it and sets the exit status."""

import inspect
import signal
import sys
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

import typer

from uqcli.cli.options import OptionGroup
from uqcli.cli.streams import print_message, write_results
from uqcli.errors import InputError
lazy from uqcli.io.row_writers import iterate_text_chunks
lazy from uqcli.report.formatting import format_gate_values
lazy from uqcli.report.report import Report
lazy from uqcli.report.terminal import render_table

BAD_INPUT, GATE_FAILED = 2, 3

type _Function = Callable[..., Report]


def define_command(*groups: OptionGroup) -> Callable[[_Function], Callable[..., None]]:
    """Declare a command's parameters. Its function receives those that the user gave."""
    annotations = {name: annotation for group in groups for name, annotation in group.items()}

    def decorate_function(function: _Function) -> Callable[..., None]:
        @wraps(function, assigned=["__name__", "__doc__"])
        def run_function(**arguments: Any) -> None:
            # A canceled job unwinds like Ctrl-C, and so removes its temporary files.
            previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            try:
                _run_and_print(function, {n: v for n, v in arguments.items() if v is not None})
            except InputError as error:
                print_message("Error", error.cause, error.fix)
                raise typer.Exit(BAD_INPUT) from None
            except MemoryError:
                cause = "The data or the results do not fit in memory."
                print_message("Error", cause, "Split the rows over several runs.")
                raise typer.Exit(BAD_INPUT) from None
            finally:
                signal.signal(signal.SIGTERM, previous)

        parameters = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=kind, default=option)
            for name, (kind, option) in annotations.items()
        ]
        vars(run_function)["__signature__"] = inspect.Signature(parameters)
        run_function.__annotations__ = {item.name: item.annotation for item in parameters}
        return run_function

    return decorate_function


def _run_and_print(function: _Function, options: dict[str, Any]) -> None:
    is_json = options.pop("json", False)
    report_format = options["format"] = options.get("format", "json" if is_json else "table")
    if is_json and report_format != "json":
        raise InputError(
            f"--json and --format {report_format} contradict each other.",
            "Keep one. With -o FILE, per-row results are saved beside any report.",
        )
    report = function(**options)
    write_results(_render_report(report, report_format))
    if report_format != "table" or not sys.stdout.isatty():
        for gate in (gate for gate in report.gates if gate.failed):
            print_message("Gate failed", f"{gate.rule} (found {format_gate_values(gate)})")
    if not report.passed:
        raise typer.Exit(GATE_FAILED)


def _render_report(report: Report, report_format: Any) -> Iterable[bytes]:
    if report_format == "table":
        return [render_table(report.data).encode(sys.stdout.encoding, "backslashreplace")]
    if report_format in ("csv", "jsonl"):
        return iterate_text_chunks(report.rows, report_format)
    return [(report.to_json() if report_format == "json" else report.to_markdown()).encode()]
