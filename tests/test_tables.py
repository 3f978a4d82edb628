"""Outputs in tables and pipes give the same scores as the equivalent tensor."""

import csv
import gzip
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest
from reference import compute_scipy_bi
from scipy.special import expit, softmax
from scipy.stats import entropy

from uqcli.config.read import ReadConfig
from uqcli.io import staging
from uqcli.io.tables import open_dataframe
from uqcli.sources.saved import open_saved_outputs

NAMES = ["ant", "bee", "cat", "dog", "eel"]
LOGITS = [f"logit_{k}" for k in range(5)]


@pytest.fixture
def z(z):
    return z.astype(float).round(6)


@pytest.fixture
def y():
    return np.arange(30) % 5


def format_csv(header, *columns):
    rows = np.column_stack([np.asarray(column, object) for column in columns]).tolist()
    return "".join(",".join(map(str, row)) + "\n" for row in [header] * bool(header) + rows)


def format_clean_csv(z, y):
    return format_csv(["id", *LOGITS, "label"], [f"r{row}" for row in range(len(y))], z, y)


def format_json_lines(z, y, **extra_fields):
    return "".join(
        json.dumps({"logits": row, "label": k, **extra_fields}) + "\n"
        for row, k in zip(z.tolist(), y.tolist(), strict=True)
    )


def format_with_savetxt(z, **options):
    np.savetxt(content := io.StringIO(), z, **options)
    return content.getvalue()


def encode_parquet(z, y, fields):
    Path("source.csv").write_text(format_clean_csv(z, y))
    duckdb.sql(f"COPY (SELECT {fields} FROM 'source.csv') TO 'source.parquet'")
    return Path("source.parquet").read_bytes()


LAYOUTS = {
    "clean.csv": format_clean_csv,
    "tabs.tsv": lambda z, y: format_clean_csv(z, y).replace(",", "\t"),
    "semicolons.csv": lambda z, y: format_clean_csv(z, y).replace(",", ";").replace(".", ","),
    "tabs and decimal commas.txt": lambda z, y: (
        format_clean_csv(z, y).replace(",", "\t").replace(".", ",")
    ),
    "bom and crlf.csv": lambda z, y: "\ufeff" + format_clean_csv(z, y).replace("\n", "\r\n"),
    "title.csv": lambda z, y: "Outputs of run 7\nExported,today\n\n" + format_clean_csv(z, y),
    "blank rows.csv": lambda z, y: format_clean_csv(z, y).replace(",4\n", ",4\n\n,,,,,,\n  \n"),
    "spaces and capitals.CSV": lambda z, y: (
        format_clean_csv(z, y)
        .replace(",", " , ")
        .replace("logit_", "Logit ")
        .replace("label", "LABEL")
    ),
    "quoted.csv": lambda z, y: (
        '"' + format_clean_csv(z, y).replace(",", '","').replace("\n", '"\n"')[:-1]
    ),
    "line breaks in cells.csv": lambda z, y: format_csv([*LOGITS, "text"], z, ['"a,\nb"'] * 30),
    "pandas.csv": lambda z, y: format_csv(["", *"01234"], range(30), z),
    "pandas twice.csv": lambda z, y: format_csv(
        ["", "Unnamed: 0", *"01234", "y_true"], range(30), range(30), z, y
    ),
    "extra columns.csv": lambda z, y: format_csv(
        ["loss", *LOGITS, "logit_max", "pred"], z[:, 0] ** 2, z, z.max(1), z.argmax(1)
    ),
    "shuffled columns.csv": lambda z, y: format_csv(LOGITS[::-1], z[:, ::-1]),
    "named classes.csv": lambda z, y: format_csv([*NAMES, "label"], z, np.char.upper(NAMES)[y]),
    "named probabilities.csv": lambda z, y: format_csv(NAMES, softmax(z, -1)),
    "other separators in text.csv": lambda z, y: format_csv([*LOGITS, "tags"], z, ["x;y|z"] * 30),
    "an inch mark.csv": lambda z, y: format_csv([*LOGITS, "text"], z, ['5" disk', *"x" * 29]),
    "mixed line ends.csv": lambda z, y: format_clean_csv(z, y).replace(",4\n", ",4\r\n"),
    "languages.csv": lambda z, y: format_csv(
        [f"logit_{code}" for code in ("en", "id", "de", "fr", "it")], z
    ),
    "list cells.csv": lambda z, y: format_csv(
        ["logits", "label"], [f'"{row}"' for row in z.tolist()], y
    ),
    "no header.csv": lambda z, y: format_csv([], z),
    "savetxt.txt": lambda z, y: format_with_savetxt(z),
    "aligned.dat": lambda z, y: format_with_savetxt(
        z, fmt="%12.6f", header="Run 7 of the model, on all of its rows\n" + " ".join(LOGITS)
    ),
    "savetxt.txt.gz": lambda z, y: gzip.compress(format_with_savetxt(z, delimiter=",").encode()),
    "lines.jsonl": lambda z, y: format_json_lines(z, y, embedding=[0.5, 1.5], note="x"),
    "lines.json": lambda z, y: (
        "\ufeff" + format_json_lines(z, y).replace("\n", "\r\n\r\n").replace("logits", "Logits")
    ),
    "array.json": lambda z, y: f"[\n{','.join(format_json_lines(z, y).splitlines())}]",
    "bare lists.jsonl": lambda z, y: "\n".join(map(json.dumps, z.tolist())),
    "records.jsonl": lambda z, y: "\n".join(
        json.dumps({"logits": dict(zip(NAMES, row, strict=True))}) for row in z.tolist()
    ),
    "columns.parquet": lambda z, y: encode_parquet(z, y, "*, 0 AS __index_level_0__"),
    "list.pq": lambda z, y: encode_parquet(z, y, f"id, [{', '.join(LOGITS)}] AS logits, label"),
    "parquet[1].csv": lambda z, y: encode_parquet(z, y, "*"),
}


def write_file(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_scores_of_the_tensor(uq, save_arrays, z, y, layout):
    members = [write_file(f"{m} {layout}", LAYOUTS[layout](z[m], y)) for m in range(4)]
    actual, expected = uq.get_rows("score", *members), uq.get_rows("score", save_arrays("z.npy", z))
    for name in ("row", "prediction", "confidence", "bi", "entropy"):
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-9, err_msg=name)
    metrics = uq.get_report("score", *members)["metrics"]
    assert metrics.get("accuracy", "unlabelled") in (
        "unlabelled",
        (expected["prediction"] == y).mean(),
    )


@pytest.mark.parametrize("layout", ["clean.csv", "savetxt.txt.gz", "lines.jsonl", "list.pq"])
def test_random_corruption_never_raises_an_exception(uq, z, y, rng, layout):
    content, statuses = Path(write_file(layout, LAYOUTS[layout](z[0], y))).read_bytes(), set()
    for _ in range(40):
        corrupted = bytearray(
            content[: rng.integers(len(content))] if rng.random() < 0.2 else content
        )
        for offset in rng.integers(len(content), size=rng.integers(1, 4)):
            corrupted[offset : offset + rng.integers(3)] = (
                rng.choice([*b'",;\n[]{} -', *rng.bytes(9)], 1).astype("u1").tobytes()
            )
        os.remove(layout)
        statuses.add(uq("score --json", write_file(layout, bytes(corrupted))).exit_code)
    assert {2} <= statuses <= {0, 2}


@pytest.mark.parametrize(
    ("header", "extra"),
    [
        ([*NAMES, "loss"], lambda z, y: abs(z[:, 0])),
        ([*LOGITS, "prob_0", "prob_1"], lambda z, y: softmax(z[:, :2], -1)),
        ([f"logit_{name}" for name in [*NAMES, "max"]], lambda z, y: z.max(1)),
        ([*"012345"], lambda z, y: y),
        ([], lambda z, y: y),
        ([], lambda z, y: np.arange(30)),
    ],
)
def test_ambiguous_columns_are_listed_in_the_error(uq, z, y, header, extra):
    message = uq.get_error("score", write_file("t.csv", format_csv(header, z[0], extra(z[0], y))))
    assert f"Its columns are: {(header or ['column0'])[0]}, " in message


def test_columns_option_selects_names_and_patterns(uq, z, y):
    write_file(
        "t.csv", format_csv(["id", "a10", "a2", "b", "species"], range(30), z[0, :, :3], y % 3)
    )
    for columns, order in (("'A*'", [1, 0]), ("b,a2", [2, 1]), ("'*' --labels Species", [0, 1, 2])):
        actual = uq.get_rows(f"score t.csv --columns {columns}")["prediction"]
        np.testing.assert_array_equal(actual, z[0][:, order].argmax(-1))
    assert "no column 'c'" in uq.get_error("score t.csv --columns c")
    assert "holds labels" in uq.get_error("score t.csv --columns b,species --labels species")
    sides = uq.get_report("divergence t.csv t.csv --columns a2,b --columns a10,b")
    assert sides["metrics"]["flip_rate"] > 0


def test_members_are_matched_by_id_and_by_class_name(uq, z, y, rng):
    ids, order = np.array([f"{row:03}" for row in range(30)]), rng.permutation(30)
    header = [f"logit_{name}" for name in NAMES]
    write_file("a.csv", format_csv(["id", *header], ids, z[0]))
    write_file("b.csv", format_csv(["ID", *header[::-1]], ids[order], z[1, order, ::-1]))
    write_file("y.csv", format_csv(["id", "animal"], ids[::-1], np.array(NAMES)[y][::-1]))
    columns = uq.get_rows("bi a.csv b.csv")
    np.testing.assert_allclose(columns["bi"], compute_scipy_bi(z[:2]), rtol=1e-9)
    assert columns["id"].tolist() == ids.tolist()
    assert columns["class"].tolist() == [NAMES[k] for k in z[:2].mean(0).argmax(-1)]
    accuracy = uq.get_report("evaluate b.csv a.csv --labels y.csv")["metrics"]["accuracy"]
    assert accuracy == (z[:2].mean(0).argmax(-1) == y).mean()

    write_file("c.csv", format_csv(["id", *header], ["new", *ids[1:]], z[1]))
    assert "c.csv lacks 000" in uq.get_error("bi a.csv c.csv")
    assert uq.get_report("bi a.csv c.csv --ids none")["input"]["rows"] == 30
    write_file("d.csv", format_csv(header, z[2]))
    assert "d.csv has no ids" in uq.get_error("bi a.csv b.csv d.csv")
    write_file("e.csv", format_csv([*header[:4], "logit_fox"], z[2]))
    assert "The classes differ" in uq.get_error("bi d.csv e.csv")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", "logit_0,logit_1\n1,2\n3,\n", "empty cell or NaN in row 1, column 'logit_1'"),
        ("t.csv", "logit_0,logit_1\n1,2\n3\n", "empty cell or NaN in row 1, column 'logit_1'"),
        ("t.csv", "logit_0,logit_1\n1,2\n3,4,5\n", "column 3, which has no header"),
        ("t.csv", "logit_0,logit_1\n" + "1,2\n" * 300 + "3,n/a\n", "'n/a' in row 300"),
        ("t.csv", "logit_0,logit_1,label\n1,2,0\n3,4,\n", "empty cell in row 1, column 'label'"),
        ("t.csv", "logit_0,logit_1\n", "no rows"),
        ("t.csv", 'logit_0,logit_1,text\n1,2,"oops\n3,4,b\n', "Line 2 of t.csv opens a quote"),
        ("t.csv", "logit_0,logit_1\n1,2\n".encode("utf-16"), "UTF-8"),
        ("t.jsonl", '{"logits": [1, 2]}\n{"logits": [1, 2, 3]}', "3 values, not 2, in row 1"),
        ("t.jsonl", '{"logits": [1, 2]}\n{"other": 1}', "empty cell in row 1, column 'logits'"),
        ("t.jsonl", '{"logits": [1, 2]}\n{"logits": [1, null]}', "empty cell or NaN in row 1"),
        ("t.jsonl", '{"logits": [1, 2]}\n{"logits": [1,', "Cannot read t.jsonl"),
        ("t.jsonl", '{"logits": [[1, 2], [3, 4]]}', "orient='records'"),
        ("t.jsonl", '{"logits": [[1, 2], [3, 4]]}\n' * 2, "--axes row,member,class"),
        (
            "t.json",
            '{"logit_0": {"0": 1.5, "1": 2}, "logit_1": {"0": 3, "1": 4}}',
            "orient='records'",
        ),
        ("t.json", "[[0.5, -1.5, 1], [2.5, 0.5, 0]]", "Cannot tell which columns"),
        ("t.txt", "# logits of resnet\n1.5 -2.5 0.5\n0.5 1.5 2.5\n", "Cannot tell which columns"),
        ("t.csv", 'prob\n0.5\n""\n0.25\n', "empty cell or NaN in row 1"),
        ("t.csv", "predicted_category,probability\ncat,0.5\n", "Only uq evaluate"),
        (
            "t.csv",
            "logit_0_0,logit_0_1,logit_1_0,logit_1_1\n1.5,2,3,4\n",
            "Cannot tell which columns",
        ),
    ],
)
def test_invalid_table_is_rejected(uq, name, content, cause):
    assert cause in uq.get_error("score", write_file(name, content))


def test_label_file_is_aligned_by_id_or_position(uq, save_arrays, z, y, rng):
    order, names = rng.permutation(30), np.array([f"r{row}" for row in range(30)])
    accuracy = (z[0].argmax(-1) == y).mean()
    write_file("named.csv", format_csv(["ImageId", "patient_id", *LOGITS], names, y, z[0]))
    write_file("counted.csv", format_csv(["", *LOGITS], range(30), z[0]))
    for outputs, labels in (
        ("named.csv", write_file("a.csv", format_csv(["", "label"], names[order], y[order]))),
        (
            "named.csv",
            write_file("b.csv", format_csv(["sample_id", "label"], names[order], y[order])),
        ),
        ("named.csv", save_arrays("c.npz", ids=names[order], labels=y[order])),
        ("named.csv", write_file("d.csv", format_csv(["", "label"], range(30), y))),
        ("counted.csv", write_file("e.csv", format_csv(["", "label"], 100 + order, y))),
        (
            "counted.csv",
            write_file(
                "f.csv", format_csv([f"is_{k}" for k in "43210"], np.eye(5, dtype=bool)[4 - y])
            ),
        ),
    ):
        assert (
            uq.get_report("score", outputs, "--labels", labels)["metrics"]["accuracy"] == accuracy
        )
    write_file("g.csv", format_csv(["sample_id", "label"], ["other", *names[order][1:]], y[order]))
    assert "No column of g.csv" in uq.get_error("score named.csv --labels g.csv")
    write_file("h.csv", format_csv(["id", "label"], order, y[order]))
    assert "by position or by id" in uq.get_error("score counted.csv --labels h.csv")


def test_range_index_in_parquet_metadata_aligns_rows(uq, z, y):
    write_file("a.csv", format_clean_csv(z[0], y))
    write_file("b.csv", format_csv(["", *LOGITS], range(29, -1, -1), z[0, ::-1]))
    pandas_metadata = json.dumps(
        {"index_columns": [{"kind": "range", "start": 0, "stop": 30, "step": 1}]}
    )
    metadata = f"KV_METADATA {{pandas: '{pandas_metadata}'}}"
    duckdb.sql(f"COPY (SELECT COLUMNS('logit') FROM 'a.csv') TO 'a.parquet' ({metadata})")
    assert uq.get_report("bi a.parquet b.csv")["metrics"]["bi"]["max"] == 0


def test_labels_are_read_from_the_output_table(uq, z, y):
    is_correct = z[0].argmax(-1) == y
    write_file(
        "a.csv",
        format_csv([*LOGITS, "label", "keep"], z[0], np.where(y > 0, y.astype(str), ""), y > 0),
    )
    assert (
        uq.get_report("score a.csv --mask keep")["metrics"]["accuracy"] == is_correct[y > 0].mean()
    )
    assert "--labels none" in uq.get_error("score a.csv")
    header = [f"logit_{name}" for name in NAMES] + [f"is_{name}" for name in NAMES[::-1]]
    write_file("b.csv", format_csv(header, z[0], np.eye(5, dtype=int)[4 - y]))
    assert uq.get_report("score b.csv --labels 'is_*'")["metrics"]["accuracy"] == is_correct.mean()
    assert "another order" in uq.get_error("score b.csv --classes", ",".join(NAMES[::-1]))
    duckdb.sql("COPY (SELECT 0.75 AS prob_True, 0.25 AS prob_False, true AS label) TO 'c.parquet'")
    assert uq.get_report("score c.parquet")["metrics"]["accuracy"] == 1


def test_late_fractions_and_infinities_are_read(uq):
    write_file(
        "t.jsonl",
        '{"logits": [0, 2]}\n' * 25_000 + '{"logits": [0.5, -Infinity]}\n{"logits": [0, 0.5]}',
    )
    write_file("t.csv", "logit_0,logit_1\n" + "0,2\n" * 25_000 + "0.5,-inf\n0,0.5\n")
    for name in ("t.jsonl", "t.csv"):
        assert uq.get_rows("score", name)["confidence"][-2:].tolist() == pytest.approx(
            [1, expit(0.5)]
        )


def test_rounded_probabilities_are_normalized(uq, rng):
    p = softmax(2 * rng.normal(size=(40, 300)), -1)
    write_file("p.csv", format_csv([f"p{k}" for k in range(300)], p.round(3)))
    assert abs(p.round(3).sum(-1) - 1).max() > 0.01
    np.testing.assert_allclose(uq.get_rows("score p.csv")["entropy"], entropy(p.round(3), axis=-1))
    assert "rounded to 0.001" in uq("score p.csv").stdout


def test_one_column_is_a_binary_model(uq, save_arrays, z, y):
    logit = z[:, :, 0]
    expected = compute_scipy_bi(np.stack([0 * logit, logit], -1))
    for files in (
        [save_arrays(f"{m}.npy", logit[m]) for m in range(4)],
        [save_arrays("z.npy", logit), "--axes", "member,row"],
        [
            write_file(
                f"{m}.csv",
                format_csv(["age", "y_prob", "label"], z[0, :, 1], expit(logit[m]), y > 1),
            )
            for m in range(4)
        ],
    ):
        np.testing.assert_allclose(uq.get_rows("bi", *files)["bi"], expected, rtol=1e-6)
    assert uq.get_report("score 0.csv")["metrics"]["accuracy"] == ((logit[0] > 0) == (y > 1)).mean()
    assert "--kind probs" in uq.get_error("score", save_arrays("p.npy", expit(logit[0])))
    # With a prediction column, it may be the confidence of that prediction.
    write_file("top.csv", format_csv(["prediction", "probability"], y, softmax(z[0], -1).max(-1)))
    assert "Only uq evaluate" in uq.get_error("score top.csv")


def test_multilabel_scores_are_sums(uq, save_arrays, z, rng):
    multi_hot = rng.random((30, 5)) < expit(z.mean(0))
    save_arrays("p.npy", expit(z)), write_file("y.csv", format_csv(NAMES, multi_hot.astype(int)))
    line, p = "evaluate p.npy --multilabel --labels y.csv", expit(z.mean(0))
    columns, metrics = uq.get_rows(line), uq.get_report(line)["metrics"]
    np.testing.assert_allclose(
        columns["bi"], compute_scipy_bi(np.stack([0 * z, z], -1)).sum(-1), rtol=1e-6
    )
    np.testing.assert_allclose(columns["confidence"], np.maximum(p, 1 - p).prod(-1), rtol=1e-6)
    np.testing.assert_array_equal(columns["prediction"], p > 0.5)
    assert metrics["accuracy"] == ((p > 0.5) == multi_hot).all(-1).mean()
    assert metrics["nll"] == pytest.approx(-np.log(np.where(multi_hot, p, 1 - p)).sum(-1).mean())
    fitted = uq.get_report("calibrate p.npy --multilabel --labels y.csv -o cal.json")["metrics"]
    assert fitted["nll"] < fitted["nll_before"]
    assert (
        "prediction_4" in uq("score p.npy --multilabel --calibration cal.json --format csv").stdout
    )


def test_ids_and_class_names_stay_text(uq):
    ids = ["=1+1", "[red]x[/]", "a|b`c", "\x1b[2J", "007"]
    write_file(
        "t.csv", format_csv(["id", "logit_@cmd", "logit_<b>"], ids, [[3, k / 9] for k in range(5)])
    )
    assert all(
        fragment in uq("score t.csv").stdout for fragment in ("[red]x[/]", "\\x1b[2J", "007")
    )
    assert "`` a\\|b`c ``" in uq("score t.csv --format markdown").stdout
    rows = list(csv.DictReader(uq("score t.csv --format csv").stdout.splitlines()))
    assert (rows[0]["id"], rows[0]["class"], rows[4]["id"]) == ("'=1+1", "'@cmd", "007")


@pytest.mark.parametrize(
    "name",
    [
        "z.safetensors",
        "z.npy",
        "z.npz",
        "z.pt",
        "clean.csv",
        "savetxt.txt.gz",
        "lines.jsonl",
        "list.pq",
    ],
)
def test_standard_input_gives_the_metrics_of_the_file(uq, save_arrays, z, y, name):
    write_file(name, LAYOUTS[name](z[0], y)) if name in LAYOUTS else save_arrays(
        name, z[0], logits=z[0]
    )
    piped = uq("score - --json", input=Path(name).read_bytes())
    assert json.loads(piped.stdout)["metrics"] == uq.get_report("score", name)["metrics"]
    assert "is empty" in uq("score -", input=b"").stderr


def test_process_substitution_leaves_no_temporary_file(save_arrays, z, y, tmp_path):
    (
        save_arrays("a.npy", z[0]),
        write_file("b.csv", format_clean_csv(z[1], y)),
        os.mkdir("temporary"),
    )
    line = f"cat a.npy | {sys.executable} -m uqcli bi - <(gzip < b.csv) --json"
    output = subprocess.check_output(["bash", "-c", line], env=os.environ | {"TMPDIR": "temporary"})
    assert json.loads(output)["metrics"]["bi"]["mean"] == pytest.approx(
        compute_scipy_bi(z[:2]).mean()
    )
    assert not os.listdir("temporary")


def test_size_limits_are_enforced(uq, monkeypatch):
    monkeypatch.setattr(staging, "_MIN_GZIP_LIMIT_BYTES", 1 << 20)
    write_file("t.csv.gz", gzip.compress(b"0,0\n" * (1 << 21)))
    assert "past the limit" in uq.get_error("score t.csv.gz")
    assert "5,001 columns" in uq.get_error("score", write_file("t.csv", "1," * 5000 + "1"))
    monkeypatch.setattr("uqcli.io.tensors.stored.MAX_UNCOMPRESSED_BYTES", 1 << 20)
    duckdb.sql("COPY (SELECT 0.5::DOUBLE AS prob FROM range(1000000)) TO 't.parquet'")
    assert "past the limit" in uq.get_error("score t.parquet")


def test_dataframes_are_read_as_outputs_and_annotations(z, y):
    ids = [f"r{index}" for index in range(30)]
    outputs = open_dataframe(pd.DataFrame(z[0], columns=LOGITS).assign(id=ids), "outputs")
    for frame in (
        pd.DataFrame({"id": ids[::-1], "label": y[::-1].tolist()}),
        pd.DataFrame({"truth": y}),
    ):
        config = ReadConfig(annotations={"labels": open_dataframe(frame, "labels")})
        saved = open_saved_outputs([outputs], config)
        np.testing.assert_array_equal(saved.models[0].arrays[0].values, z[:1])
        np.testing.assert_array_equal(saved.labels, y)
        assert saved.row_index.ids.tolist() == ids
