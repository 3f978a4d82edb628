"""Table readers return every row and column of a file, or reject the file."""

import csv
import json
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest

from uqcli.errors import InputError
from uqcli.io.staging import manage_temporary_files
from uqcli.io.tables import open_dataframe, open_table, validate_numeric_column

pytestmark = pytest.mark.usefixtures("uq", "temporary_files")
RECORD_FORMATS = ["jsonl", "parquet", "pandas"]


@pytest.fixture
def temporary_files():
    with manage_temporary_files():
        yield


def open_text(content, name="t.csv"):
    Path(name).write_bytes(content.encode())
    return open_table(name)


def open_records(records, file_format):
    if file_format == "jsonl":
        return open_text("\n".join(map(json.dumps, records)), "t.jsonl")
    if file_format == "pandas":
        return open_dataframe(pd.DataFrame(records), "frame")
    pytest.importorskip("pyarrow")
    pd.DataFrame(records).to_parquet("t.parquet")
    return open_table("t.parquet")


def read_lists(table, **options):
    cells = table.read_columns(list(table.contents), **options)
    return {name: column.tolist() for name, column in cells.items()}


@pytest.mark.parametrize("file_format", RECORD_FORMATS)
def test_list_of_records_becomes_dotted_list_columns(file_format):
    top = [{"logprob": -1}, {"logprob": -2}]
    tokens = [
        {"token": " a", "logprob": -0.5, "top": top},
        {"token": "\n", "logprob": -3.0, "top": top},
    ]
    table = open_records([{"logprobs": tokens, "label": "a"}] * 3, file_format)
    assert table.contents == {
        "logprobs.token": "text",
        "logprobs.logprob": "list",
        "logprobs.top.logprob": "list",
        "label": "text",
    }
    assert table.read_columns(["logprobs.token"])["logprobs.token"].dtype == object
    assert read_lists(table, max_row_count=2) == {
        "logprobs.token": [[" a", "\n"]] * 2,
        "logprobs.logprob": [[-0.5, -3]] * 2,
        "logprobs.top.logprob": [[[-1, -2]] * 2] * 2,
        "label": ["a"] * 2,
    }


def test_lines_that_are_lists_of_records_are_rows():
    table = open_records([[{"label": "a", "score": 0.5}, {"label": "b", "score": 0}]] * 2, "jsonl")
    assert read_lists(table) == {"json.label": [["a", "b"]] * 2, "json.score": [[0.5, 0]] * 2}


@pytest.mark.parametrize("file_format", RECORD_FORMATS)
def test_ragged_text_list_is_one_string_per_row(file_format):
    records = [{"tags": tags, "label": 1} for tags in (["a", "b"], [], ["c"], None)]
    columns = read_lists(open_records(records, file_format))
    assert columns == {"tags": ["[a, b]", "[]", "[c]", None], "label": [1] * 4}


def test_error_reports_comment_in_json():
    with pytest.raises(InputError, match="starts with a comment"):
        open_text('// run 7\n{"logits": [1, 2]}\n', "t.jsonl")


@pytest.mark.parametrize(("cell", "cause"), [("x", "'x' in row 1"), ("4", "lists of strings")])
def test_text_list_is_rejected_as_numeric_column(cell, cause):
    cells = open_records([{"p": ["1", "2"]}, {"p": ["3", cell]}], "jsonl").read_columns(["p"])
    with pytest.raises(InputError, match=cause):
        validate_numeric_column(cells, "p", "t.jsonl", "Correct it.")


@pytest.mark.parametrize("file_format", RECORD_FORMATS)
@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"p_a": 1, "p_A": 2, "p_A_1": 3}, {"p_a": 1, "p_A": 2, "p_A_1": 3}),
        ({"p": {"a": 1, "A": 2}, "text": '"a": 1'}, {"p.a": 1, "p.A": 2, "text": '"a": 1'}),
        ({"p": [{"a": 1, "A": 2}], "a": 3}, {"p.a": [1], "p.A": [2], "a": 3}),
        ({"p": 1, "p_1": 2}, {"p": 1, "p_1": 2}),
    ],
)
def test_names_that_differ_only_in_case_are_preserved(file_format, record, expected):
    columns = read_lists(open_records([record] * 2, file_format))
    assert columns == {name: [value] * 2 for name, value in expected.items()}


def test_late_key_of_nested_json_is_found():
    row_count = 25_000
    records = [{"p": {"a": 0.5}}] * row_count + [{"p": {"a": 0.25, "b": 0.75}, "label": "b"}]
    columns = read_lists(open_records(records, "jsonl"))
    assert columns["p.b"] == [None] * row_count + [0.75]
    assert columns["label"] == [None] * row_count + ["b"]


@pytest.mark.parametrize("separators", [(",", ":"), (", ", " : ")])
def test_late_key_of_flat_json_is_found(separators):
    records = [{"p": 0.5, "time": "12:30"}] * 25_000 + [{"p": 0.5, "top": 1}]
    table = open_text("\n".join(json.dumps(r, separators=separators) for r in records), "t.jsonl")
    assert read_lists(table)["top"] == [None] * 25_000 + [1]


@pytest.mark.parametrize(
    ("first_id", "dtype"),
    [(10**17, "DECIMAL(38,0)"), (10**30, "DECIMAL(38,0)"), (10**20, "DECIMAL(38,2)")],
)
def test_decimal_ids_stay_distinct(first_id, dtype):
    query = f"SELECT ({first_id} + range)::{dtype} AS id, 0.25::DECIMAL(4,2) AS p FROM range(3)"
    duckdb.sql(f"COPY ({query}) TO 't.parquet'")
    columns = read_lists(open_table("t.parquet"), id_names=["id"])
    ids = [int(str(value).removesuffix(".00")) for value in columns["id"]]
    assert ids == [first_id, first_id + 1, first_id + 2]
    assert columns["p"] == [0.25] * 3


@pytest.mark.parametrize("first_id", [2**63, 10**30])
def test_large_integer_ids_stay_distinct(first_id):
    ids = [*range(300), first_id, first_id + 1]
    for table in (
        open_records([{"id": value, "p": 0.1} for value in ids], "jsonl"),
        open_records([{"id": value, "p": 0.1} for value in ids], "pandas"),
        open_text("id,p\n" + "".join(f"{value},0.1\n" for value in ids)),
    ):
        columns = read_lists(table, id_names=["id"])
        assert list(map(int, columns["id"])) == ids
        assert columns["p"] == [0.1] * len(ids)


@pytest.mark.parametrize("cell", ["x" * 500_000, "a, b\n" * 100_000], ids=["line", "lines"])
def test_long_cell_is_read(cell):
    columns = read_lists(open_text(f'p,text\n0.5,"{cell}."\n0.25,5" disk\n'))
    assert columns == {"p": [0.5, 0.25], "text": [f"{cell}.", '5" disk']}


def test_row_past_size_limit_is_rejected():
    with pytest.raises(InputError, match="past the limit of 2,000,000 bytes"):
        read_lists(open_text("p,text\n" + "0.5,a\n" * 3 + f"0.5,{'x' * 2_100_000}\n"))


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("escape", ['"', "\\"])
@pytest.mark.parametrize(
    "text", ['a 5" nail', 'say "hi", ok', '5"', 'x",y', 'a"\nb', '"', 'C:\\dir\\"x', "C:\\dir\\"]
)
def test_escaped_quotes_lose_no_rows(delimiter, escape, text):
    texts = ["plain", text, "plain", text, 'one " quote']
    escaped = (t.replace(escape, escape * 2) for t in texts)
    cells = (t.replace('"', '\\"') if escape == "\\" else t for t in escaped)
    lines = [f'"{cell}"{delimiter}0.{i}{delimiter}a\\b\n' for i, cell in enumerate(cells)]
    columns = read_lists(open_text(f"text{delimiter}p{delimiter}path\n" + "".join(lines)))
    assert columns == {"text": texts, "p": [0, 0.1, 0.2, 0.3, 0.4], "path": ["a\\b"] * 5}


@pytest.mark.parametrize(
    "content",
    [
        'text,p\n"a 5" nail",0.1\nplain,0.2\n"a 6" nail",0.3\n',
        'text,p\n"open,0.1\nplain,0.2\n"open,0.3\n',
        'text,size,p\n5" disk,"open,0.1\nplain,b,0.2\n',
        'text\tp\n"open\t0.1\nplain\t0.2\nclosed"\t0.3\n',
    ],
)
def test_unescaped_quotes_that_absorb_rows_are_rejected(content):
    with pytest.raises(InputError, match="quote"):
        open_text(content)


def test_stray_quotes_never_lose_rows_silently(rng):
    read_count = 0
    for _ in range(150):
        texts = ["".join(rng.choice([*'""a \\'], rng.integers(1, 6))) for _ in range(3)]
        content = "p\ttext\tq\n" + "".join(f"0.5\t{text}\t1.5\n" for text in texts)
        try:
            cells = open_text(content).read_columns(["q"])
        except InputError:
            continue
        read_count += 1
        assert cells["q"].tolist() == [1.5] * 3, content
    assert read_count > 20


@pytest.mark.parametrize("row_index", [0, 1, 299])
@pytest.mark.parametrize("has_header", [True, False])
@pytest.mark.parametrize(
    "options",
    [{}, {"sep": "\t"}, {"sep": ";"}, {"sep": " "}, {"quoting": csv.QUOTE_ALL}, {"columns": ["a"]}],
    ids=str,
)
def test_row_of_nan_from_pandas_is_kept(rng, row_index, has_header, options):
    frame = pd.DataFrame(rng.normal(size=(300, 3)), columns=[*"abc"])
    frame.iloc[row_index] = np.nan
    content = frame.to_csv(index=False, header=has_header, **options)
    first_column, *_ = read_lists(open_text(content)).values()
    assert first_column == [None if np.isnan(value) else value for value in frame["a"]]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (",\nRun 7,\n,\np,q\n0.5,1.5\n2.5,3.5\n", [0.5, 2.5]),
        ("p,q,r\n0.5,1.5,1.5\n,\n,,,,\n\n \n2.5,3.5,1.5\n", [0.5, 2.5]),
        ("id,p\na,0.5\n,\nb,2.5\n,\n", [0.5, 2.5]),
        (",p\n0,0.5\n,\n1,2.5\n", [0.5, 2.5]),
        (",\np,label\n0.5,1\n2.5,0\n,\r\n,\r\n", [0.5, 2.5]),
        ("p\r\r\n0.5\r\r\n2.5\r\r\n", [0.5, 2.5]),
        ("\n\np\n0.5\n2.5\n\n\n", [0.5, 2.5]),
        ("p,label\n0.5,1\n,\n2.5,0\n,\n", [0.5, None, 2.5, None]),
        ("id,p\n1.0,0.5\n,\n3.0,2.5\n", [0.5, None, 2.5]),
        ("p,q\n1,2\n,\n3,4\n,\n", [1, None, 3, None]),
    ],
)
def test_delimiter_row_is_dropped_only_if_it_cannot_be_missing_values(content, expected):
    assert read_lists(open_text(content))["p"] == expected


def test_empty_line_in_single_column_is_rejected():
    with pytest.raises(InputError, match=r"Line 3 of t\.csv is empty"):
        open_text("prob\n0.5\n\n0.25\n")


def test_members_with_rows_of_nan_are_rejected(uq, z):
    for index in range(2):
        frame = pd.DataFrame(z[index]).add_prefix("logit_")
        frame.iloc[3 + 20 * index] = np.nan
        frame.to_csv(f"{index}.csv", index=False)
    assert "row 3" in uq.get_error("bi 0.csv 1.csv")


@pytest.mark.parametrize("header", ["1,2,3", "-1,1", "30,10,20", "0,1"])
def test_integers_above_fractions_are_a_header(header):
    row = ",".join(["0.5"] * len(header.split(",")))
    assert list(open_text(f"{header}\n{row}\n{row}\n").contents) == header.split(",")


@pytest.mark.parametrize("content", ["1,2,3\n4,6,5\n", "1,0\n0.5,0.5\n", "1,0,0\n0.5,0.25,0.25\n"])
def test_integers_that_can_be_values_are_data(content):
    assert len(read_lists(open_text(content))["column0"]) == 2


def test_ambiguous_integer_row_is_rejected():
    with pytest.raises(InputError, match="is a header or data"):
        open_text("0,1\n0.5,0.5\n1,0\n")
