import numpy as np
import pytest
from reference import assert_exact, compute_scipy_bi, compute_scipy_divergence
from scipy.special import softmax


@pytest.mark.parametrize(
    ("axes", "order"),
    [
        ("row,member,row,class", (1, 0, 2, 3)),
        ("member,row,class,row", (0, 1, 3, 2)),
        (" Class, rows ,ROW,members", (3, 1, 2, 0)),
    ],
)
def test_axes_may_be_in_any_order(uq, save_arrays, z, axes, order):
    save_arrays("z.npy", z.reshape(4, 5, 6, 5).transpose(order).copy())
    assert_exact(uq.get_rows("bi z.npy --axes", axes)["bi"], compute_scipy_bi(z))


def test_top_rows_have_an_index_per_row_axis(uq, save_arrays, z):
    report = uq.get_report("bi", save_arrays("z.npy", z.reshape(4, 5, 6, 5)))
    row = compute_scipy_bi(z).argmax()
    assert report["input"]["row_shape"] == [5, 6]
    assert (report["top"][0]["row"], report["top"][0]["index"]) == (row, [row // 6, row % 6])


def test_each_of_several_files_is_one_member(uq, save_arrays, z):
    names = [save_arrays(f"{index}.npy", member.reshape(5, 6, 5)) for index, member in enumerate(z)]
    assert_exact(uq.get_rows("bi", *names)["bi"], compute_scipy_bi(z))


def test_axes_option_pools_ensembles_from_several_files(uq, save_arrays, z):
    names = save_arrays("a.npy", z[:3]), save_arrays("b.npy", z[3:])
    assert_exact(uq.get_rows("bi --axes member,row,class", *names)["bi"], compute_scipy_bi(z))


def test_single_row_is_scored(uq, save_arrays, z):
    assert_exact(
        uq.get_rows("bi --axes member,class", save_arrays("z.npy", z[:, 0]))["bi"],
        compute_scipy_bi(z)[:1],
    )


def test_divergence_reads_all_leading_axes_as_rows(uq, save_arrays, z):
    columns = uq.get_rows("divergence", save_arrays("a.npy", z[:2]), save_arrays("b.npy", z[2:]))
    assert_exact(columns["divergence"], compute_scipy_divergence(z[:2], z[2:]).ravel())


def test_side_with_an_extra_axis_is_an_ensemble(uq, save_arrays, z):
    save_arrays("ensemble.npy", z[1:])
    save_arrays("single.npy", z[0])
    save_arrays("transposed.npy", z[1:].swapaxes(0, 1))
    mean, probs = z[1:].mean(0, dtype=float), softmax(z[1:].astype(float), -1).mean(0)
    for arguments, expected in [
        ("ensemble.npy single.npy", compute_scipy_divergence(mean, z[0])),
        ("single.npy ensemble.npy", compute_scipy_divergence(z[0], mean)),
        ("transposed.npy single.npy --axes row,member,class", compute_scipy_divergence(mean, z[0])),
        ("ensemble.npy single.npy --combine probs", compute_scipy_divergence(np.log(probs), z[0])),
    ]:
        assert_exact(uq.get_rows(f"divergence {arguments}")["divergence"], expected)


@pytest.mark.parametrize("shape", [(200, 2, 10), (30, 4, 5), (5000, 10, 2), (100, 5, 4000)])
@pytest.mark.parametrize(
    "transform", [np.asarray, lambda z: softmax(z, -1)], ids=["logits", "probs"]
)
def test_rows_first_layout_is_rejected(uq, save_arrays, rng, shape, transform):
    row_count, member_count, class_count = shape
    z = 3 * rng.normal(size=(row_count, 1, class_count)) + rng.normal(size=shape)
    save_arrays("z.npy", transform(z[z.mean(1).argmax(-1).argsort()]))
    assert "--axes row,member,class" in uq.get_error("bi z.npy")
    assert uq.get_report("bi z.npy --axes row,member,class")["input"]["members"] == member_count
    assert uq.get_report("bi z.npy --axes member,row,class")["input"]["members"] == row_count


def test_labels_along_the_first_axis_are_rejected_without_axes(uq, save_arrays, rng):
    save_arrays("z.npz", logits=rng.normal(size=(100, 5, 10)), labels=np.zeros(100, int))
    assert "labels run along the first axis" in uq.get_error("bi z.npz")


@pytest.mark.parametrize("shape", [(100, 5, 10), (3, 2, 2), (10, 3, 4), (50, 1, 3)])
def test_unrelated_members_may_outnumber_rows(uq, save_arrays, rng, shape):
    for scale in np.geomspace(1, 30, 10):
        save_arrays("z.npy", scale * rng.normal(size=shape))
        assert uq.get_report("bi z.npy")["input"]["members"] == shape[0]
