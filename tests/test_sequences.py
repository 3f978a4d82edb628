"""Tokens and pixels: masks, shifted labels, and one score per sequence."""

import numpy as np
import pytest
from reference import assert_exact, compute_scipy_bi
from scipy.special import log_softmax, softmax
from sklearn.metrics import roc_auc_score

import uqcli


@pytest.fixture
def tokens(rng):
    """Logits of 3 members on 8 sequences of up to 6 tokens, with NaN in the padding."""
    z = (2 * rng.normal(size=(8, 6, 7)) + rng.normal(size=(3, 8, 6, 7))).astype(np.float32)
    mask = np.arange(6) < np.array([6, 3, 0, 5, 2, 6, 4, 3])[:, None]
    mask[3] = mask[3, ::-1]
    z[:, ~mask] = np.nan
    return z, mask, rng.integers(7, size=(8, 6))


@pytest.mark.parametrize("method", ["file", "name", "default name", "labels", "probabilities"])
def test_padding_is_excluded_and_row_indices_are_preserved(uq, save_arrays, tokens, method):
    z, mask, y = tokens
    arguments = {
        "file": lambda: [save_arrays("z.npy", z), "--mask", save_arrays("m.npy", mask)],
        "name": lambda: [save_arrays("z.npz", out=z, is_token=1.0 * mask), "--mask", "is_token"],
        "default name": lambda: [save_arrays("z.safetensors", logits=z, attention_mask=1 * mask)],
        "labels": lambda: [save_arrays("z.npz", logits=z, labels=np.where(mask, y, -100))],
        "probabilities": lambda: [
            save_arrays(
                "z.npz",
                out=np.nan_to_num(softmax(z.astype(float), -1), nan=-9),
                attention_mask=mask,
            )
        ],
    }[method]()
    columns, report = uq.get_rows("bi", *arguments), uq.get_report("bi", *arguments)
    np.testing.assert_array_equal(columns["row"], np.flatnonzero(mask))
    assert_exact(columns["bi"], compute_scipy_bi(z[:, mask]))
    assert (report["input"]["rows"], report["input"]["rows_left_out"]) == (29, 19)
    assert report["top"][0]["index"] == np.argwhere(mask)[columns["bi"].argmax()].tolist()


def test_error_cites_the_stored_row_index(uq, save_arrays, tokens):
    z, mask, _ = tokens
    z[1, 4, 1, 2] = np.inf
    assert "member 1, row 25 [4, 1], class 2" in uq.get_error(
        "bi", save_arrays("z.npz", logits=z, attention_mask=mask)
    )
    assert "holds NaN" in uq.get_error("bi z.npz --mask none")
    save_arrays("a.npz", logits=z[0], attention_mask=mask)
    save_arrays("b.npz", logits=z[2], attention_mask=~mask)
    assert "masks stored in a.npz and b.npz differ" in uq.get_error("bi a.npz b.npz")


def test_shift_pairs_each_token_with_the_next_label(uq, save_arrays, tokens):
    z, mask, y = tokens
    save_arrays("z.npz", logits=z[0], input_ids=np.where(mask, y, 99), attention_mask=mask)
    command = "evaluate z.npz --axes row,row,class --labels input_ids --shift 1"
    pairs = mask[:, :-1] & mask[:, 1:]
    log_p = log_softmax(z[0, :, :-1][pairs].astype(float), -1)
    nll = -log_p[np.arange(len(log_p)), y[:, 1:][pairs]].mean()
    assert uq.get_report(command)["metrics"]["nll"] == pytest.approx(nll, rel=1e-6)
    np.testing.assert_array_equal(uq.get_rows(command)["row"], np.argwhere(pairs) @ [6, 1])
    assert "--axes row,row,class" in uq.get_error("score z.npz")


@pytest.mark.parametrize("method", ["mean", "max", "sum"])
def test_reduction_gives_one_score_per_sequence(uq, save_arrays, tokens, method):
    z, mask, _ = tokens
    save_arrays("z.npz", logits=z, attention_mask=mask, ids=np.array(list("abcdefgh")))
    columns, is_nonempty = uq.get_rows("bi z.npz --reduce", method), mask.any(axis=1)
    assert (columns["row"].tolist(), "".join(columns["id"])) == ([0, 1, 3, 4, 5, 6, 7], "abdefgh")
    reduce = getattr(np, f"nan{method}")
    assert_exact(columns["bi"], reduce(compute_scipy_bi(z[:, is_nonempty]), axis=1))
    confidence = softmax(z[:, is_nonempty].mean(0), -1).max(-1)
    assert_exact(
        columns["confidence"], (np.nanmin if method == "max" else np.nanmean)(confidence, axis=1)
    )


def test_images_are_reduced_across_blocks(uq, save_arrays, rng):
    z = rng.standard_normal((2, 3, 4, 300, 300), np.float32)
    command = f"bi {save_arrays('z.npy', z)} --axes member,row,class,row,row --reduce mean"
    assert_exact(
        uq.get_rows(command)["bi"], compute_scipy_bi(np.moveaxis(z, 2, -1)).mean(axis=(1, 2))
    )
    assert uq.get_report(command)["input"]["rows"] == 3


def test_reduced_scores_are_evaluated_and_rejected_per_sequence(tokens):
    z, mask, _ = tokens
    y = np.nan_to_num(z).mean(0).argmax(-1)
    y[[0, 4], 1] = (y[[0, 4], 1] + 1) % 7
    y[~mask] = -100
    report = uqcli.evaluate(
        z, y, reduce="max", calibration=uqcli.calibrate(z, y, reduce="max", keep=0.7)
    )
    assert report.metrics["accuracy"] == 27 / 29
    is_incorrect = np.isin(report.rows["row"], [0, 4])
    assert report.metrics["scores.bi.error_auroc"] == pytest.approx(
        roc_auc_score(is_incorrect, report.rows["bi"])
    )
    assert report.metrics["rejected_rate"] == report.rows["rejected"].mean() == 2 / 7


@pytest.mark.parametrize(
    ("mask", "options", "cause"),
    [
        (np.ones(29), "", "its mask has shape (29,)"),
        (np.full(30, 2), "", "other than 0 and 1"),
        (np.zeros(30), "", "leave no row"),
        (np.ones(30), "--shift 30", "less than the sequence length"),
        (np.ones(30), "--reduce mean", "needs sequences or images"),
    ],
)
def test_invalid_mask_or_option_is_rejected(uq, save_arrays, z, mask, options, cause):
    assert cause in uq.get_error(
        f"bi {save_arrays('z.npy', z)} --mask {save_arrays('m.npy', mask)} {options}"
    )


def test_ood_input_uses_its_stored_mask(uq, save_arrays, tokens):
    z, mask, y = tokens
    save_arrays("z.npz", logits=z, is_token=mask)
    save_arrays("ood.npz", logits=z[:, :3], is_token=mask[:3])
    report = uq.get_report(
        "evaluate z.npz --ood ood.npz --mask is_token --labels", save_arrays("y.npy", y)
    )
    assert (report["input"]["rows"], report["input"]["ood"]["rows"]) == (29, 9)
    assert "One mask" in uq.get_error(
        "evaluate z.npz --ood ood.npz --mask", save_arrays("m.npy", mask)
    )
    with pytest.raises(uqcli.InputError, match="One mask"):
        uqcli.evaluate(z, y, ood=z, mask=mask)
