"""Figures: their style and their files. Matplotlib is imported only when one is drawn."""

import os
import warnings
from contextlib import AbstractContextManager
from typing import Any

lazy from matplotlib import rc_context
lazy from matplotlib.figure import Figure

from uqcli.errors import InputError
from uqcli.io.atomic import write_atomically
from uqcli.report.formatting import printable

FORMATS = ("png", "svg", "pdf")
# Okabe and Ito's colours, which stay apart for colour-blind readers, and three more.
BLUE, VERMILION, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#666666"
COLOURS = (
    BLUE,
    VERMILION,
    GREEN,
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#000000",
    "#882255",
    GREY,
    "#999933",
)
_LONGEST_NAME = 16
_STYLE: dict[Any, Any] = {
    # Class names are users' text, in which a dollar sign starts no formula.
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    # TrueType, since journals refuse the default Type 3 fonts.
    "pdf.fonttype": 42,
}


def require_known_format(path: str) -> None:
    """Refuse a name now, rather than after the work."""
    if _format(path) not in FORMATS:
        raise InputError(
            f"Cannot tell a format for the plot from the name {path}.",
            f"End it in one of {', '.join(f'.{name}' for name in FORMATS)}.",
        )


def styled() -> AbstractContextManager[None]:
    """The style in which every figure is drawn and saved."""

    return rc_context(_STYLE)


def save(figure: Figure, path: str) -> None:
    """Write the figure whole or not at all."""
    with write_atomically(path) as temporary, styled(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(temporary, format=_format(path), dpi=150)


def short_name(name: str) -> str:
    """A class name that fits beside an axis."""
    text = printable(name)
    return text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 1]}…"


def _format(path: str) -> str:
    return os.path.splitext(path)[1].lower().removeprefix(".")
