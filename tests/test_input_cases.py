"""Files in the layouts of public repositories, from the UQ_TEST_DATA directory."""

import json
import os
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest

INPUT_DIRECTORY = Path(os.environ.get("UQ_TEST_DATA", ""), "inputs")
CASES = (
    json.loads((INPUT_DIRECTORY / "cases.json").read_text()) if "UQ_TEST_DATA" in os.environ else []
)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["arguments"][1])
def test_file_gives_expected_metrics_or_is_rejected_with_its_cause(uq, case):
    command, name, *options = case["arguments"]
    result = uq(command, INPUT_DIRECTORY / name, *options, "--json")
    if result.exit_code == 2 or case["expected"] is None:
        assert result.exit_code == 2
        # The file name must not supply the expected word.
        message = result.stderr.replace(name, "")
        assert any(word in message for word in case["refusal_names"]), message
        return
    assert result.exit_code == 0, result.output
    metrics = json.loads(result.stdout)["metrics"]
    for path, expected in case["expected"].items():
        assert reduce(getitem, path.split("."), metrics) == pytest.approx(expected, abs=1e-4)
