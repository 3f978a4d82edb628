"""A DataFrame reads as the same frame saved to Parquet."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from uqcli.errors import InputError
from uqcli.io.tables import is_dataframe, open_dataframe, open_table

COLUMNS = {
    "float32": np.array([0.1, np.nan, 2], np.float32),
    "nullable": pd.array([1, None, 3], "Int64"),
    "flag": [True, None, False],
    "text": ["a", None, " b "],
    "numeric_text": ["1", "2", "3"],
    "category": pd.Categorical(["x", "y", None]),
    "integer_category": pd.Categorical([3, None, 1]),
    "numeric_text_category": pd.Categorical(["3", "1", "1"]),
    "arrays": list(np.arange(6, dtype=np.float32).reshape(3, 2)),
    "lists": [[1, 2], [0.5, np.nan], [np.float64(3), None]],
    "records": [{"a": 1.5, "b": "x"}] * 3,
    "missing": [None] * 3,
}
FRAMES = {
    "dtypes": pd.DataFrame(COLUMNS),
    "integer names": pd.DataFrame(np.eye(3)),
    "range index": pd.DataFrame(np.eye(3), index=range(10, 4, -2)),
    "anonymous index": pd.DataFrame(np.eye(3), index=[5, 5, 7]),
    "named index": pd.DataFrame(np.eye(3), index=pd.Index([*"abc"], name="id")),
    "multi-index": pd.DataFrame(COLUMNS).set_index(["numeric_text", "nullable"]),
    "late fraction": pd.DataFrame({"logits": [[1, 2]] * 4_998 + [[0.5, 1], [1, 2]]}),
}


def assert_tables_equal(actual, expected):
    assert actual.path == "outputs"
    assert list(actual.contents.items()) == list(expected.contents.items())
    assert actual.unstored_index == expected.unstored_index
    actual_cells = actual.read_columns(list(actual.contents))
    for name, column in expected.read_columns(list(expected.contents)).items():
        assert actual_cells[name].tolist() == column.tolist(), name
        if column.dtype.kind == "f":
            assert actual_cells[name].dtype == column.dtype, name


@pytest.mark.filterwarnings("ignore:The DataFrame has column names of mixed type")
@pytest.mark.parametrize("name", FRAMES)
def test_pandas_frame_and_arrow_table_equal_parquet_file(tmp_path, name):
    pyarrow = pytest.importorskip("pyarrow")
    frame, path = FRAMES[name], str(tmp_path / "frame.parquet")
    frame.to_parquet(path)
    for value in (frame, pyarrow.Table.from_pandas(frame)):
        assert is_dataframe(value)
        assert_tables_equal(open_dataframe(value, "outputs"), open_table(path))


def test_polars_frame_equals_parquet_file(tmp_path):
    polars = pytest.importorskip("polars")
    frame = polars.DataFrame({"logits": [[0.5, 1.0], [2.0, None]], "label": ["a", None]})
    frame.write_parquet(path := str(tmp_path / "frame.parquet"))
    assert is_dataframe(frame)
    assert_tables_equal(open_dataframe(frame, "outputs"), open_table(path))


def test_matrix_cells_keep_shape_and_dtype(z):
    column = open_dataframe(pd.DataFrame({"logits": list(z)}), "outputs").read_columns(["logits"])[
        "logits"
    ]
    np.testing.assert_array_equal(np.asarray(column), z, strict=True)


def test_duplicate_column_names_are_rejected():
    with pytest.raises(InputError, match="outputs has two columns called '0'"):
        open_dataframe(pd.DataFrame([[1, 2]], columns=[0, "0"]), "outputs")


def test_is_dataframe_imports_no_table_library():
    script = (
        "import sys; from uqcli.io.tables import is_dataframe; assert not is_dataframe([1]); "
        "print({'duckdb', 'pandas', 'polars', 'pyarrow'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
