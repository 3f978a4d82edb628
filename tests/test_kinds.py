import numpy as np
import pytest
import torch
from reference import assert_exact, compute_scipy_bi, compute_scipy_divergence
from scipy.special import expit, log_softmax, softmax


def get_kind(uq, *arguments):
    return uq.get_report("bi", *arguments)["input"]["kind"]


def test_every_kind_gives_the_same_scores(uq, save_arrays, z):
    z = z.astype(float)
    alpha = np.exp(z - z.min())
    for name, tensors, options, kind in [
        ("log.npz", {"x": log_softmax(z, -1)}, "", "logits"),
        ("probs.npz", {"x": softmax(z, -1)}, "", "probs"),
        ("misnamed.npz", {"logits": softmax(z, -1)}, "", "probs"),
        ("evidence.npz", {"evidence": alpha - 1}, "", "evidence"),
        ("alpha.npz", {"x": alpha}, "--kind Alpha", "alpha"),
    ]:
        save_arrays(name, **tensors)
        assert get_kind(uq, name, *options.split()) == kind
        assert_exact(uq.get_rows(f"bi {name} {options}")["bi"], compute_scipy_bi(z), 1e-8)


def test_kind_precedence_is_option_then_metadata_then_values(uq, save_arrays, z):
    metadata = {"uq.format": "1", "uq.kind.x": "logits"}
    save_arrays("z.safetensors", x=softmax(z, -1), metadata=metadata)
    assert get_kind(uq, "z.safetensors") == "logits"
    assert get_kind(uq, "z.safetensors", "--kind", "probs") == "probs"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounded_probabilities_are_probabilities(uq, save_arrays, rng, dtype):
    probs = torch.tensor(4 * rng.normal(size=(2, 8, 50_000))).softmax(-1).to(dtype)
    assert get_kind(uq, save_arrays("p.safetensors", x=probs)) == "probs"
    assert get_kind(uq, save_arrays("promoted.npy", probs.float().numpy())) == "probs"


def test_kind_inference_scans_every_row(uq, save_arrays, rng):
    values = softmax(rng.normal(size=(2, 100_000, 4)), -1)
    values[1, -1] = [5, -3, 0, 0]
    assert get_kind(uq, save_arrays("z.npy", values)) == "logits"
    values[1, -1] = [0.5, 0.25, 0, 0]
    assert "member 1, row 99999 sums to 0.75" in uq.get_error("bi", save_arrays("z.npy", values))


def test_unit_interval_values_are_logits_by_option_name_or_other_member(uq, save_arrays, z):
    small = expit(z)
    assert "--kind logits" in uq.get_error("bi", save_arrays("z.npy", small))
    assert get_kind(uq, "z.npy", "--kind", "logits") == "logits"
    assert get_kind(uq, save_arrays("z.npz", logits=small)) == "logits"
    assert get_kind(uq, save_arrays("a.npy", small[0]), save_arrays("b.npy", z[1])) == "logits"


def test_mixed_kinds_require_one_kind_option_per_file(uq, save_arrays, z):
    save_arrays("a.npy", z[0]), save_arrays("b.npy", softmax(z[1].astype(float)[None], -1)[0])
    assert "--kind logits --kind probs" in uq.get_error("divergence a.npy b.npy")
    actual = uq.get_rows("divergence a.npy b.npy --kind logits --kind probs")
    assert_exact(actual["divergence"], compute_scipy_divergence(z[0], z[1]))


def test_one_column_is_a_binary_model(uq, save_arrays, z):
    column = z[..., :1].astype(float)
    expected = compute_scipy_bi(np.concatenate([0 * column, column], -1))
    actual = uq.get_rows("bi", save_arrays("z.npy", column))
    assert_exact(actual["bi"], expected, 1e-8)
    np.testing.assert_array_equal(actual["prediction"], column.mean(0)[:, 0] > 0)
    assert "--kind probs" in uq.get_error("bi", save_arrays("p.npy", expit(column)))
    assert_exact(uq.get_rows("bi p.npy --kind probs")["bi"], expected, 1e-8)


@pytest.mark.parametrize("kind", ["probs", "logits"])
def test_floor_clips_zero_probabilities(uq, save_arrays, kind):
    a, b = np.array([[0.5, 0.5], [1, 0]]), np.array([[1.0, 0], [1, 0]])
    with np.errstate(divide="ignore"):
        for name, probs in (("a.npy", a), ("b.npy", b)):
            save_arrays(name, probs if kind == "probs" else np.log(probs) + 7)
    assert uq.get_rows("divergence a.npy b.npy")["divergence"].tolist() == [np.inf, 0]
    actual = uq.get_rows("divergence a.npy b.npy --floor 1e-6")["divergence"]
    assert_exact(actual, compute_scipy_divergence(np.log(a.clip(1e-6)), np.log(b.clip(1e-6))), 1e-9)
