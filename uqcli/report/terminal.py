"""The report as tables on a terminal."""

from rich import box
from rich.columns import Columns
from rich.console import Console
from rich.table import Table
from rich.text import Text

from uqcli.report.data import ReportData
from uqcli.report.layout import FAILED, PASSED, TextTable, build_layout

# In a narrower console, Rich would truncate digits.
_MIN_WIDTH = 72
_CELL_STYLES = {FAILED: "bold red", PASSED: "green"}
_HEADER_RULE_BOX = box.Box("    \n    \n ── \n    \n    \n    \n    \n    \n")
_TO_ASCII = str.maketrans(
    {"×": "x", "±": "~", "…": "~", "─": "-", "█": "#"} | dict.fromkeys("▏▎▍▌▋▊▉", "|")
)


def render_table(data: ReportData) -> str:
    """Return the report, in color if standard output is a terminal."""
    layout = build_layout(data)
    console = Console(markup=False, emoji=False, highlight=False, force_jupyter=False)
    console.width = max(console.width, _MIN_WIDTH)
    summary, histogram = _build_table(layout.summary), _build_table(layout.histogram)
    histogram.columns[-1].style = "cyan"

    with console.capture() as capture:
        console.print(layout.title, style="bold")
        console.print(layout.files, style="cyan", soft_wrap=True)
        console.print(layout.input_description)
        if tables := [table for table in (summary, histogram) if table.rows]:
            console.print("", Columns(tables, padding=(1, 4)))
        if layout.notes:
            console.print("", *layout.notes, sep="\n")
        for table in (*layout.tables, layout.top_rows, layout.gates):
            if table.rows:
                console.print(f"\n{table.title}", style="bold")
                console.print(_build_table(table))

    text = "".join(line.rstrip() + "\n" for line in capture.get().splitlines())
    return text if console.encoding.startswith("utf") else text.translate(_TO_ASCII)


def _build_table(source: TextTable) -> Table:
    table = Table(
        box=_HEADER_RULE_BOX,
        header_style="dim",
        border_style="dim",
        show_edge=False,
        pad_edge=False,
        padding=(0, 1, 0, 0),
    )
    for name, alignment in zip(source.header, source.alignments, strict=True):
        table.add_column(name, justify="left" if alignment == "<" else "right", overflow="fold")
    for row in source.rows:
        table.add_row(*(Text(cell, style=_CELL_STYLES.get(cell, "")) for cell in row))
    return table
