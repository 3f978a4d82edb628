"""The application and its subcommands."""

from importlib import import_module
from typing import Annotated

import typer

from uqcli._version import __version__
from uqcli.cli.help import Command, Group

COMMANDS = (
    *("bi", "divergence", "score", "evaluate", "calibrate", "region"),
    *("logits", "ensemble-train", "edl-train", "edl-predict"),
)
"""Each is the function `run_command` in the module of that name."""

_HELP = """\
How uncertain is your classifier? Score its outputs or checkpoints, and gate releases on it.

\b
Examples:
  uq bi logits.safetensors
  uq bi runs/*.npy --fail-if 'bi.p95>0.5'
  uq divergence model.npy quantized.npy --json
  uq evaluate test.csv --labels label --plot evaluation.png
  uq edl-train --dataset digits

Exit status: 0 done, 1 a bug in uq, 2 wrong usage or bad input, 3 a gate failed.
"""


def create_application(first_argument: str = "") -> typer.Typer:
    """Register every command or, since each adds to the start-up time, only the one to run."""
    app = typer.Typer(
        callback=_accept_global_options,
        cls=Group,
        help=_HELP,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in [first_argument] if first_argument in COMMANDS else COMMANDS:
        module = import_module(f"uqcli.cli.{name.replace('-', '_')}")
        app.command(name, cls=Command, no_args_is_help=True)(module.run_command)
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"uq {__version__}")
        raise typer.Exit


def _accept_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Typer reads the options from the signature, and their callbacks act on them."""
