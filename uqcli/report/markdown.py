"""The report as GitHub-flavored Markdown, for a CI job summary or a notebook."""

import re

from uqcli.report.data import ReportData
from uqcli.report.layout import FAILED, PASSED, TextTable, build_layout

_STATUS_MARKS = {FAILED: "❌ **FAILED**", PASSED: "✅ passed"}


def render_markdown(data: ReportData) -> str:
    """Return the report. Gates come first, since a job summary is read for its outcome."""
    layout = build_layout(data)
    # A parsed rule holds no "|", which would end a cell even inside a code span.
    gates = [
        [_STATUS_MARKS[status], _quote_text(rule), values]
        for status, rule, values in layout.gates.rows
    ]
    blocks = [
        f"### {layout.title}",
        f"{_quote_text(layout.files)}: {layout.input_description}",
        _render_table(layout.gates._replace(rows=gates)),
        _render_table(layout.summary),
        *(_quote_text(note) if ": " in note else note for note in layout.notes),
        *(_render_table(_quote_text_cells(table)) for table in layout.tables),
        _render_table(layout.histogram),
        _render_table(_quote_text_cells(layout.top_rows)),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _quote_text(text: str) -> str:
    """Return a code span, inside which nothing is markup, a link, a mention or an emoji."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def _quote_text_cells(table: TextTable) -> TextTable:
    """Quote the left-aligned columns, which hold user text. Even a quoted "|" would end a cell."""
    rows = [
        [
            _quote_text(cell).replace("|", "\\|") if alignment == "<" and cell else cell
            for cell, alignment in zip(row, table.alignments, strict=True)
        ]
        for row in table.rows
    ]
    return table._replace(rows=rows)


def _render_table(table: TextTable) -> str:
    separator = [":--" if alignment == "<" else "--:" for alignment in table.alignments]
    lines = (f"| {' | '.join(cells)} |" for cells in [table.header, separator, *table.rows])
    return "\n".join([f"#### {table.title}", "", *lines]) if table.rows else ""
