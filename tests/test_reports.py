"""JSON, terminal and Markdown reports."""

import numpy as np
import pytest
from markdown_it import MarkdownIt
from reference import compute_scipy_bi, compute_scipy_divergence
from scipy.special import softmax

from uqcli.report.formatting import format_number, format_percentage

FILENAME_WITH_MARKUP = "[red]a`|*b*:smile:<i>\x1b[2J\n.npy"


def test_bi_json_report_matches_reference(uq, save_arrays, z):
    report = uq.get_report("bi --top 3", save_arrays("z.npy", z))
    expected, probs = compute_scipy_bi(z), softmax(z.mean(0), -1)
    assert (report["schema"], report["command"], report["gates"]) == (1, "bi", [])
    assert report["input"] == {
        "files": ["z.npy"],
        "kind": "logits",
        "dtype": "float32",
        "members": 4,
        "rows": 30,
        "classes": 5,
        "combine": "logits",
        "device": "cpu",
    }
    assert report["metrics"]["bi"]["p90"] == pytest.approx(np.percentile(expected, 90), rel=1e-4)
    assert report["metrics"]["agreement_rate"] == (np.ptp(z.argmax(-1), axis=0) == 0).mean()
    for entry, row_index in zip(report["top"], np.argsort(-expected)[:3], strict=True):
        expected_entry = {
            "bi": expected[row_index],
            "prediction": probs[row_index].argmax(),
            "row": row_index,
        }
        assert entry == pytest.approx(
            expected_entry | {"confidence": probs[row_index].max()}, rel=1e-4
        )


def test_divergence_json_report_matches_reference(uq, save_arrays, z):
    report = uq.get_report("divergence", save_arrays("a.npy", z[0]), save_arrays("b.npy", z[1]))
    expected, top_row = compute_scipy_divergence(z[0], z[1]), report["top"][0]
    assert report["metrics"]["divergence"]["mean"] == pytest.approx(expected.mean(), rel=1e-4)
    assert report["metrics"]["flip_rate"] == (z[0].argmax(-1) != z[1].argmax(-1)).mean()
    assert top_row["row"] == expected.argmax()
    assert [top_row["prediction"], top_row["prediction_b"]] == z[:2, top_row["row"]].argmax(
        -1
    ).tolist()


def test_row_with_every_class_masked_is_reported_as_infinite(uq, save_arrays):
    save_arrays("z.npy", np.array([[[1.0, 0], [1, 0]], [[0, 1], [1, 0]]]))
    report = uq.get_report("bi z.npy")
    assert report["top"][0] == {"row": 0, "bi": None, "prediction": None, "confidence": None}
    assert report["metrics"]["bi"]["infinite_rows"] == 1
    assert "make 1 row infinite" in uq("bi z.npy").stdout


@pytest.mark.parametrize("output_format", ["table", "markdown"])
def test_table_values_match_json_report(uq, save_arrays, z, output_format):
    report = uq.get_report("bi", save_arrays("z.npy", z))
    result = uq("bi z.npy --format", output_format)
    assert result.stderr == ""
    assert "4 members × 30 rows × 5 classes, float32 logits" in result.stdout
    for name in ("mean", "p95", "max"):
        assert format_number(report["metrics"]["bi"][name]) in result.stdout
    assert "Most uncertain rows" not in uq("bi z.npy --top 0 --format", output_format).stdout


def test_narrow_terminal_does_not_truncate_values(uq, save_arrays, z, monkeypatch):
    expected = uq("bi", save_arrays("z.npy", z)).stdout
    monkeypatch.setenv("COLUMNS", "20")
    assert sorted(uq("bi z.npy").stdout.split()) == sorted(expected.split())


def test_markup_and_control_characters_in_filename_are_escaped(uq, save_arrays, z):
    save_arrays(FILENAME_WITH_MARKUP, z)
    escaped_filename = r"[red]a`|*b*:smile:<i>\x1b[2J\n.npy"
    assert escaped_filename in uq("bi", FILENAME_WITH_MARKUP).stdout
    assert escaped_filename in uq.get_error("bi", FILENAME_WITH_MARKUP, FILENAME_WITH_MARKUP)
    assert uq.get_report("bi", FILENAME_WITH_MARKUP)["input"]["files"] == [FILENAME_WITH_MARKUP]
    markdown = uq("bi --format markdown --fail-if 'bi.max<0'", FILENAME_WITH_MARKUP).stdout
    html = MarkdownIt().enable("table").render(markdown)
    assert f"<code>{escaped_filename.replace('<i>', '&lt;i&gt;')}</code>" in html
    assert html.count("<table>") == 4


def test_numbers_and_percentages_are_formatted():
    values = [0.0, 0.12171, 3.0, 1234.4, 9999.7, 1.7194e-5, 1.37e-12, np.inf, np.nan, 12000]
    expected = "0 0.1217 3.000 1234 1.00e4 1.72e-5 1.37e-12 inf n/a 12,000"
    assert [format_number(value) for value in values] == expected.split()
    assert [format_percentage(x) for x in (0, 1e-5, 0.99999, 1)] == [
        "0.0%",
        "<0.1%",
        ">99.9%",
        "100.0%",
    ]
