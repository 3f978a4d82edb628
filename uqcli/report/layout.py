"""The tables and notes of a report, which each renderer draws in its own way."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from uqcli.errors import format_count, format_list
from uqcli.metrics.distribution import STATISTICS
from uqcli.metrics.ranking import ERROR_METRICS, OOD_METRICS
from uqcli.report.data import CANDIDATE_PREFIX, ReportData
from uqcli.report.formatting import (
    escape_control_characters,
    format_bytes,
    format_gate_values,
    format_input,
    format_model_names,
    format_number,
    format_percentage,
    shorten_exponents,
)
from uqcli.scores.registry import SCORES

FAILED, PASSED = "FAILED", "passed"
_DETECTION_TABLES = {
    "Error detection and selective prediction": ERROR_METRICS,
    "Out-of-distribution detection": OOD_METRICS,
}
_JSON_ONLY_STATISTICS = ("standard_error", "std", "p90", "p99", "p999", "infinite_rows")
_CANDIDATE_COLUMNS = {
    "size": "size_bytes.candidate",
    "mean KL": "divergence.mean",
    "std err": "divergence.standard_error",
    "p99": "divergence.p99",
    "flips": "flip_rate",
    "perplexity": "perplexity.candidate",
}
_LIST_COLUMNS = ("index", "prediction", "prediction_b", "prediction_set")
_MAX_HEADER_WIDTH = 66
_TOKEN_COLUMNS = ("token", "predicted_token", "predicted_token_b")
_MAX_CONTEXT_WIDTH, _MAX_TEXT_WIDTH = 24, 48
_CONFIDENCE_PREFIX = "by_confidence."
_BAR_WIDTH = 16
_PARTIAL_BLOCKS = " ▏▎▍▌▋▊▉"

type _MetricNamesByScore = Mapping[str, Sequence[str]]


class TextTable(NamedTuple):
    """A table of plain text."""

    title: str
    header: Sequence[str]
    alignments: str
    """One of < and > per column."""
    rows: Sequence[Sequence[str]]


class Layout(NamedTuple):
    """A report, from top to bottom."""

    title: str
    files: str
    input_description: str
    summary: TextTable
    histogram: TextTable
    notes: Sequence[str]
    tables: Sequence[TextTable]
    top_rows: TextTable
    gates: TextTable


def build_layout(data: ReportData) -> Layout:
    """Format `data`. User text comes out printable, but not escaped for any markup."""
    spec, metrics, score_name = data.spec, data.metrics, next(iter(data.spec.scores), "")
    notes = [
        r.sentence.format(format_percentage(metrics[r.name])) for r in spec.rates if r.sentence
    ]
    if infinite_count := int(metrics.get(f"{score_name}.infinite_rows", 0)):
        notes.append(
            f"Masks or zero probabilities make {format_count(infinite_count, 'row')} infinite. "
            "--floor 1e-12 lifts them."
        )
    notes += [*data.undefined.values(), *map(escape_control_characters, data.notes)]
    # Beside a baseline, every metric has a line of its own for its change.
    score_tables = {} if data.baseline or not score_name else _group_metrics_by_score(data)
    hidden = {*names for table in score_tables.values() for names in table.values()}
    hidden |= {n for n in metrics if n.startswith("intervals.") or isinstance(metrics[n], list)}
    # These have tables of their own, which have no place for a baseline.
    tabulated = (CANDIDATE_PREFIX, _CONFIDENCE_PREFIX)
    hidden |= {name for name in metrics if name.startswith(tabulated) and not data.baseline}
    gates = [
        [
            FAILED if gate.failed else PASSED,
            escape_control_characters(gate.rule),
            format_gate_values(gate),
        ]
        for gate in data.gates
    ]
    return Layout(
        title=spec.title,
        files=escape_control_characters(_format_files(data.input)),
        input_description=format_input(data.input),
        summary=_build_summary(
            [n for n in metrics if n not in hidden and n not in spec.undefined], data
        ),
        histogram=_build_histogram(data, score_name),
        notes=list(dict.fromkeys(notes)),
        tables=[
            _build_candidate_table(data),
            _build_confidence_table({} if data.baseline else metrics),
            *(_build_score_table(title, table, metrics) for title, table in score_tables.items()),
            *(_build_record_table(title, records) for title, records in data.tables.items()),
        ],
        top_rows=_build_top_table(data),
        gates=TextTable("Gates", ["gate", "fails if", "found"], "<<<", gates),
    )


def _format_files(entries: Mapping[str, Any]) -> str:
    dataset = f" on {entries['dataset']}" if "dataset" in entries else ""
    split = f" ({entries['split']})" if entries.get("split") else ""
    return format_list(format_model_names(entries)) + dataset + split


def _group_metrics_by_score(data: ReportData) -> dict[str, _MetricNamesByScore]:
    """Return, by title, the tables that have a line per score."""
    scores = data.spec.scores
    tables = {
        title: {score: [f"scores.{score}.{name}" for name in names] for score in scores}
        for title, names in _DETECTION_TABLES.items()
    }
    if len(scores) > 1:
        tables["Scores"] = {score: [f"{score}.{name}" for name in STATISTICS] for score in scores}
    return {title: table for title, table in tables.items() if table[scores[0]][0] in data.metrics}


def _build_score_table(
    title: str, table: _MetricNamesByScore, metrics: Mapping[str, float]
) -> TextTable:
    def format_metric(name: str) -> str:
        error = max(
            (abs(end - metrics[name]) for end in _get_interval(name, metrics)), default=math.nan
        )
        return format_number(metrics[name]) + (f" ±{error:.3f}" if math.isfinite(error) else "")

    visible = [
        [n for n in names if not n.endswith(_JSON_ONLY_STATISTICS)] for names in table.values()
    ]
    header = ["score", *(name.rpartition(".")[2] for name in visible[0])]
    rows = [
        [score, *map(format_metric, names)] for score, names in zip(table, visible, strict=True)
    ]
    return TextTable(title, header, "<".ljust(len(header), ">"), rows)


def _get_interval(name: str, metrics: Mapping[str, float]) -> list[float]:
    keys = (f"intervals.{name}.{end}" for end in ("low", "high"))
    return [metrics[key] for key in keys if key in metrics]


def _build_summary(names: Sequence[str], data: ReportData) -> TextTable:
    header = ["metric", "value", "baseline", "change"] if data.baseline else ["metric", "value"]
    has_intervals = any(_get_interval(name, data.metrics) for name in names)
    rows = []
    for name in names:
        value, previous = data.metrics[name], data.baseline.get(name, math.nan)
        if name.endswith("_rows"):
            if not value and not previous > 0:
                continue
            previous = int(previous) if math.isfinite(previous) else previous
        is_comparable = math.isfinite(value) and math.isfinite(previous) and previous != 0
        change = f"{value / previous - 1:+,.1%}" if is_comparable else ""
        cells = [name, _format_metric(name, value), _format_metric(name, previous), change]
        rows.append(cells[: len(header)])
        if has_intervals:
            rows[-1].append(" to ".join(map(format_number, _get_interval(name, data.metrics))))
    header += ["95% interval"] * has_intervals
    return TextTable("Summary", header, "<".ljust(len(header), ">"), rows)


def _format_metric(name: str, value: float) -> str:
    is_size = "size_bytes." in name and math.isfinite(value)
    return format_bytes(int(value)) if is_size else format_number(value)


def _build_candidate_table(data: ReportData) -> TextTable:
    """Return a line per candidate, if there are several."""
    rows, header = [], ["candidate"]
    for index, name in enumerate(format_model_names(data.input)[1:]):
        prefix = f"{CANDIDATE_PREFIX}{index}."
        cells = {
            title: _format_metric(metric, data.metrics[prefix + metric])
            for title, metric in _CANDIDATE_COLUMNS.items()
            if prefix + metric in data.metrics
        }
        if cells:
            header[1:] = cells
            rows.append([f"{index} {name}", *cells.values()])
    title, reference_name = "Candidates", f"{CANDIDATE_PREFIX}0.perplexity.reference"
    if reference_name in data.metrics:
        title += f", against a perplexity of {format_number(data.metrics[reference_name])}"
    return TextTable(title, header, "<".ljust(len(header), ">"), rows)


def _build_confidence_table(metrics: Mapping[str, float]) -> TextTable:
    records: dict[str, dict[str, str]] = {}
    for name, value in metrics.items():
        if name.startswith(_CONFIDENCE_PREFIX):
            _, interval, key = name.split(".")
            records.setdefault(interval, {"confidence": f"{interval}%"})[key] = format_number(value)
    header = list(next(iter(records.values()), ()))
    rows = [list(record.values()) for record in records.values()]
    return TextTable("By the confidence of A", header, ">" * len(header), rows)


def _build_top_table(data: ReportData) -> TextTable:
    """Show text in place of the other scores, and tokens in place of their indices."""
    records = data.top_rows
    if records and records[0].keys() & {"text", "token"}:
        score_name = next(iter(data.spec.scores), "divergence")
        records = [_select_text_cells(record, score_name) for record in records]
    return _build_record_table(data.spec.top_title, records)


def _select_text_cells(record: Mapping[str, Any], score_name: str) -> dict[str, Any]:
    if "text" in record:
        names = ["candidate", "row", score_name, "class" if "class" in record else "prediction"]
        text = escape_control_characters(record["text"])
        text = text if len(text) <= _MAX_TEXT_WIDTH else f"{text[: _MAX_TEXT_WIDTH - 1]}…"
        return {name: record[name] for name in names if name in record} | {"text": text}
    cells = {name: record[name] for name in ("candidate", score_name) if name in record}
    context = escape_control_characters(record["context"])
    is_short = len(context) <= _MAX_CONTEXT_WIDTH
    cells["context"] = context if is_short else f"…{context[1 - _MAX_CONTEXT_WIDTH :]}"
    titles = ("token", "A", "B") if "predicted_token_b" in record else ("token", "prediction")
    # Quotes show the spaces that are part of a token.
    tokens = (f"'{record[name]}'" for name in _TOKEN_COLUMNS if name in record)
    cells |= zip(titles, tokens, strict=False)
    if "predicted_token" not in record:
        name = "class" if "class" in record else "prediction"
        cells[name] = record[name]
    return cells


def _build_histogram(data: ReportData, score_name: str) -> TextTable:
    rows, max_count = [], max((count for _, _, count in data.histogram), default=0)
    for low, high, count in data.histogram:
        interval = (
            format_number(low) if low == high else shorten_exponents(f"{low:.4g} to {high:.4g}")
        )
        block_count, remainder = divmod(math.ceil(count / max_count * _BAR_WIDTH * 8), 8)
        bar = ("█" * block_count + _PARTIAL_BLOCKS[remainder]).rstrip()
        rows.append([interval, f"{count:,}", format_percentage(count / data.input["rows"]), bar])
    return TextTable("Histogram", [score_name, "rows", "share", ""], ">>><", rows)


def _build_record_table(title: str, records: Sequence[Mapping[str, Any]]) -> TextTable:
    first = records[0] if records else {}
    # A value per class is too wide for a table, and so is a column for every score.
    header = [name for name in first if name in _LIST_COLUMNS or type(first[name]) is not list]
    optional = [name for name in header[3:] if name in SCORES and name != "confidence"]
    while optional and sum(len(name) + 2 for name in header) > _MAX_HEADER_WIDTH:
        header.remove(optional.pop())
    alignments = "".join("<" if isinstance(first[name], str) else ">" for name in header)
    rows = [[_format_cell(record[name]) for name in header] for record in records]
    return TextTable(title, header, alignments, rows)


def _format_cell(value: Any) -> str:
    if value is None:
        return "n/a"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return f"[{format_list(map(str, value), 6)}]"
    # Indices have no thousands separators, so that they can be pasted into code.
    return (
        format_number(value) if isinstance(value, float) else escape_control_characters(str(value))
    )
