"""Several candidates, wildcards in gates, standard errors and `--dtype`, for any kind of model."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

import uqcli


@pytest.fixture
def files(save_arrays, z):
    noise = [0, 0.1, 2]
    return [save_arrays(f"{i}.npy", z[0] + scale * z[1]) for i, scale in enumerate(noise)]


def test_saved_candidates_equal_separate_runs(uq, files):
    report = uq.get_report("divergence", *files, "--plot", "figure.svg")
    expected = {
        str(i): uq.get_report("divergence", files[0], files[i + 1])["metrics"] for i in (0, 1)
    }
    assert report["metrics"] == {"candidates": expected}
    assert [entry["candidate"] for entry in report["top"]] == [0] * 5 + [1] * 5


def test_wildcard_gate_names_the_failed_candidate(uq, files):
    result = uq("divergence --json --fail-if 'candidates.*.divergence.mean>0.5'", *files)
    assert result.exit_code == 3
    assert [gate["failed"] for gate in json.loads(result.stdout)["gates"]] == [False, True]
    assert "candidates.1.divergence.mean>0.5" in result.stderr
    assert "unknown metric" in uq.get_error("divergence --fail-if '*.mean>1'", *files)
    assert "language model" in uq.get_error(
        "divergence --fail-if 'candidates.*.perplexity.ratio>1'", *files
    )


def test_wildcard_gate_applies_to_a_single_candidate(uq, files):
    gate = "divergence --fail-if 'candidates.*.divergence.mean>0.5'"
    assert [uq(gate, files[0], file).exit_code for file in files[1:]] == [0, 3]


def test_baseline_must_have_every_gated_candidate(uq, files, save_arrays, z):
    Path("baseline.json").write_text(json.dumps(uq.get_report("divergence", *files)))
    line = "divergence --baseline baseline.json --fail-if 'candidates.*.flip_rate>baseline'"
    assert len(uq.get_report(line, *files)["gates"]) == 2
    assert "candidates.2.flip_rate" in uq.get_error(line, *files, save_arrays("3.npy", z[3]))


def test_reference_module_runs_once_on_an_iterator():
    torch.manual_seed(0)
    models, x = [torch.nn.Linear(4, 3) for _ in range(3)], torch.randn(20, 4)
    report = uqcli.score_divergence(*models, dataset=iter(x.split(5)))
    expected = uqcli.bregman_divergence(models[0](x), models[2](x)).detach()
    np.testing.assert_allclose(report.rows["divergence_1"], expected, rtol=1e-4)


def test_standard_error_of_independent_rows(z):
    report = uqcli.score_ensemble(z)
    assert report.metrics["bi.standard_error"] == pytest.approx(stats.sem(report.rows["bi"]))


def test_standard_error_of_masked_sequences(rng):
    mask = rng.random((6, 9)) < 0.7
    mask[[2, 5]] = False
    report = uqcli.score(rng.normal(size=(6, 9, 4)), axes="row,row,class", mask=mask)
    residuals = report.rows["entropy"] - report.rows["entropy"].mean()
    sums = np.bincount(report.rows["row"] // 9, residuals)
    expected = np.sqrt(4 / 3 * (sums**2).sum()) / mask.sum()
    assert report.metrics["entropy.standard_error"] == pytest.approx(expected)


def test_dtype_converts_a_copy_of_a_module():
    torch.manual_seed(0)
    model, x = torch.nn.Linear(4, 3), torch.randn(20, 4)
    report = uqcli.score_divergence(model, model, dataset=x, dtype=["float32", torch.bfloat16])
    expected = uqcli.bregman_divergence(
        model(x), copy.deepcopy(model).bfloat16()(x.bfloat16()).float()
    )
    np.testing.assert_allclose(report.rows["divergence"], expected.detach(), rtol=1e-3)
    assert model.weight.dtype == torch.float32


def test_checkpoint_standardizes_before_rounding(uq, save_arrays, blobs):
    # In float16, these features are infinite.
    save_arrays("data.npz", x=blobs[0] * 100 + 1e5, y=blobs[1])
    uq.get_report("edl-train --dataset data.npz --epochs 3 -o model.safetensors")
    line = "divergence model.safetensors model.safetensors --dataset data.npz"
    report = uq.get_report(f"{line} --dtype float32 --dtype float16")
    assert 0 < report["metrics"]["divergence"]["mean"] < 1e-4
    assert "given twice" in uq.get_error(line)
    assert "Transformers" in uq.get_error(f"{line} --context 8")
