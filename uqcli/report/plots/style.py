"""The style and the file formats of figures."""

import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

lazy from matplotlib import rc_context
lazy from matplotlib.figure import Figure

from uqcli.errors import InputError
from uqcli.io.atomic import write_atomically
from uqcli.report.formatting import escape_control_characters

# Okabe and Ito's palette, which color-blind readers can tell apart, and three more colors.
BLUE, VERMILION, GRAY = "#0072b2", "#d55e00", "#666666"
COLORS = (
    f"{BLUE} {VERMILION} #009e73 #cc79a7 #e69f00 #56b4e9 #000000 #882255 {GRAY} #999933".split()
)
_EXTENSIONS = (".png", ".svg", ".pdf")
_MAX_LABEL_LENGTH = 16
_STYLE: dict[Any, Any] = {
    # Class names are user text, in which a dollar sign starts no formula.
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    # TrueType, since journals reject the default Type 3 fonts.
    "pdf.fonttype": 42,
}


def validate_plot_format(path: str) -> None:
    """Reject a path whose extension is not a figure format."""
    if Path(path).suffix.lower() not in _EXTENSIONS:
        raise InputError(
            f"Cannot tell a format for the plot from the name {path}.",
            f"End it in one of {', '.join(_EXTENSIONS)}.",
        )


def use_style() -> AbstractContextManager[None]:
    """Apply the style in which every figure is drawn and saved."""
    return rc_context(_STYLE)


def save_figure(figure: Figure, path: str) -> None:
    """Write `figure` atomically."""
    with write_atomically(path) as temporary_path, use_style(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(temporary_path, format=Path(path).suffix[1:].lower(), dpi=150)


def shorten_label(name: str) -> str:
    """Return a class name that fits beside an axis."""
    text = escape_control_characters(name)
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: _MAX_LABEL_LENGTH - 1]}…"
