"""`--fail-if` gates and `--baseline` reports."""

import json
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture
def baseline_report(uq, save_arrays, z):
    """Write z.npy, its report old.json, and worse.npy with a higher BI; return the report."""
    save_arrays("worse.npy", 2 * z)
    report = uq.get_report("bi", save_arrays("z.npy", z))
    Path("old.json").write_text(json.dumps(report))
    return report


@pytest.mark.parametrize(
    ("operator", "expected_status"), [(">", 0), (">=", 3), ("<", 0), ("<=", 3)]
)
def test_operators_distinguish_strict_and_inclusive_bounds(
    uq, baseline_report, operator, expected_status
):
    value = baseline_report["metrics"]["bi"]["p95"]
    rule = f"bi.p95 {operator} {value!r}"
    report = uq.get_report("bi z.npy --fail-if", rule, status=expected_status)
    assert report["gates"] == [{"rule": rule, "value": value, "failed": expected_status == 3}]


def test_every_metric_can_be_gated(uq, baseline_report):
    metric_names = [*(f"bi.{name}" for name in baseline_report["metrics"]["bi"]), "agreement_rate"]
    report = uq.get_report("bi z.npy", *(f"--fail-if={name}<0" for name in metric_names))
    assert len(report["gates"]) == len(metric_names) >= 10


@pytest.mark.parametrize("output_format", ["table", "json", "markdown", "csv", "jsonl"])
def test_failed_gate_exits_with_status_3_after_writing_results(uq, baseline_report, output_format):
    result = uq(
        f"bi z.npy --fail-if 'bi.max>99' --fail-if 'bi.max>0' -o o.csv --format {output_format}"
    )
    assert result.exit_code == 3
    assert "confidence" in result.stdout
    assert result.stderr.startswith("Gate failed: bi.max>0 (found ")
    assert Path("o.csv").exists()


@pytest.mark.parametrize(
    ("input_path", "bound", "expected_status"),
    [
        ("z.npy", "baseline", 0),
        ("z.npy", "0.9*baseline", 3),
        ("worse.npy", "1.1*baseline", 3),
        ("worse.npy", "baseline * 10", 0),
    ],
)
def test_bounds_are_computed_from_baseline(uq, baseline_report, input_path, bound, expected_status):
    assert (
        uq(f"bi {input_path} --baseline old.json --fail-if 'bi.mean>{bound}'").exit_code
        == expected_status
    )


def test_table_shows_relative_change_from_baseline(uq, baseline_report):
    current_mean = uq.get_report("bi worse.npy")["metrics"]["bi"]["mean"]
    baseline_mean = baseline_report["metrics"]["bi"]["mean"]
    assert (
        f"{current_mean / baseline_mean - 1:+.1%}" in uq("bi worse.npy --baseline old.json").stdout
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_baseline_with_byte_order_mark_loads(uq, baseline_report, encoding):
    Path("old.json").write_text(json.dumps(baseline_report), encoding)
    assert uq("bi worse.npy --baseline old.json --fail-if 'bi.mean>baseline'").exit_code == 3


def test_schema_1_baseline_loads(uq):
    sample_path = ROOT / "sample_logits/fashion.safetensors"
    baseline_path = ROOT / "tests/stored/schema_1.json"
    command_line = "bi --fail-if 'bi.mean>2*baseline' --baseline"
    (gate,) = uq.get_report(command_line, baseline_path, sample_path, status=3)["gates"]
    assert gate["bound"] == 2 * json.loads(baseline_path.read_text())["metrics"]["bi"]["mean"]


def test_gate_with_null_value_or_bound_fails(uq, save_arrays, z):
    save_arrays("a.npy", z[0])
    save_arrays("finite.npy", z[1])
    z[1, 0, 0] = -np.inf
    save_arrays("b.npy", z[1])
    for rule in ("divergence.mean>1e9", "divergence.max<0", "divergence.std>1e9"):
        (gate,) = uq.get_report("divergence a.npy b.npy --fail-if", rule, status=3)["gates"]
        assert gate["value"] is None
    report = uq.get_report("divergence a.npy b.npy --fail-if 'divergence.p50>1e9'")
    Path("old.json").write_text(json.dumps(report))
    command_line = (
        "divergence a.npy finite.npy --baseline old.json --fail-if 'divergence.mean>baseline'"
    )
    assert uq.get_report(command_line, status=3)["gates"][0]["bound"] is None


@pytest.mark.parametrize(
    ("rule", "expected_message"),
    [
        ("bi.p96>1", "unknown metric"),
        ("bi>1", "bi.mean"),
        ("flip_rate>1", "unknown metric"),
        ("bi.p95>nan", "not a finite number"),
        ("bi.p95>inf", "not a finite number"),
        ("bi.p95>nan*baseline", "not a finite number"),
        ("bi.p95>0,5", "not a finite number"),
        ("bi.p95>baseline+1", "not a finite number"),
        ("bi.p95", "quoted"),
        ("bi.p95>", "quoted"),
        ("bi.p95==1", "one of > >= < <="),
        ("", "one of > >= < <="),
        ("bi.p95>baseline", "needs --baseline"),
    ],
)
def test_invalid_gate_is_rejected_before_reading_input(uq, rule, expected_message):
    assert expected_message in uq.get_error("bi absent.npy --fail-if", rule)


@pytest.mark.parametrize(
    ("corrupt_report", "expected_message"),
    [
        (lambda report: "", "not JSON"),
        (lambda report: "[" * 100_000, "Cannot read"),
        (lambda report: [report], "not a report"),
        (lambda report: report | {"schema": 2}, "Upgrade uq"),
        (lambda report: report | {"command": "divergence"}, "is from uq divergence"),
        (lambda report: report | {"metrics": {"bi": {"mean": "0.3"}}}, "no number for bi.mean"),
    ],
)
def test_invalid_baseline_is_rejected(uq, baseline_report, corrupt_report, expected_message):
    content = corrupt_report(baseline_report)
    Path("old.json").write_text(content if isinstance(content, str) else json.dumps(content))
    assert expected_message in uq.get_error(
        "bi z.npy --baseline old.json --fail-if 'bi.mean>baseline'"
    )
