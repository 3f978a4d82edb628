"""Scores are independent of the tensor file format."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from reference import assert_exact, compute_scipy_bi, compute_scipy_divergence
from torch.utils.serialization import config as serialization_config


@pytest.mark.parametrize("name", ["z.safetensors", "z.npy", "z.npz", "z.pt", "z.pth"])
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "int8", "int64"])
def test_every_format_and_dtype_is_scored_exactly(uq, save_arrays, z, name, dtype):
    stored = torch.tensor(z * (5 if "int" in dtype else 1)).to(getattr(torch, dtype))
    values = stored
    if ".np" in name:
        values = stored.view(torch.int16).numpy().view("V2") if dtype[0] == "b" else stored.numpy()
    save_arrays(name, values, logits=values)
    assert uq.get_report("bi", name)["input"]["dtype"] == dtype
    np.testing.assert_allclose(
        uq.get_rows("bi", name)["bi"], compute_scipy_bi(stored.double()), 1e-4, 1e-14
    )


@pytest.mark.parametrize(
    "transform",
    [np.asfortranarray, lambda z: z.astype(">f4"), lambda z: z.astype(">f2")],
    ids=["fortran order", "big-endian", "big-endian half"],
)
def test_memory_order_and_byte_order_do_not_affect_scores(uq, z, transform):
    np.save("z.npy", transform(z))
    np.savez("plain.npz", values=transform(z))
    np.savez_compressed("compressed.npz", transform(z))
    os.rename("z.npy", "Z.NPY")
    for name in ("Z.NPY", "plain.npz", "compressed.npz"):
        assert_exact(uq.get_rows("bi", name)["bi"], compute_scipy_bi(transform(z)))


@pytest.mark.parametrize(
    "content",
    [
        torch.tensor,
        lambda z: torch.nn.Parameter(torch.tensor(z)),
        lambda z: torch.tensor(z).permute(2, 1, 0).contiguous().permute(2, 1, 0),
        lambda z: {"epoch": 3, "test": {"Logits": torch.tensor(z), "loss": torch.tensor(0.1)}},
        lambda z: (torch.tensor(z), torch.zeros(30, dtype=torch.long)),
        lambda z: {"logits": z, "accuracy": np.float64(0.9), "names": np.array(["cat", "dog"])},
    ],
    ids=["bare", "parameter", "strided", "nested", "tuple", "numpy inside"],
)
@pytest.mark.parametrize("archive", [True, False], ids=["zip", "legacy"])
def test_torch_save_containers_are_read(uq, z, content, archive):
    torch.save(content(z), "z.pt", _use_new_zipfile_serialization=archive)
    assert_exact(uq.get_rows("bi z.pt")["bi"], compute_scipy_bi(z))


def test_member_files_may_differ_in_format_and_dtype(uq, save_arrays, z):
    z[1] = z[1].astype(np.float16)
    names = [
        save_arrays("0.npy", z[0].astype(np.float64)),
        save_arrays("1.npz", out=z[1].astype(np.float16), labels=np.arange(30)),
        save_arrays("2.safetensors", out=z[2], labels=np.arange(30, dtype=np.int32)[:, None]),
        save_arrays("3.pt", out=z[3]),
    ]
    assert uq.get_report("bi", *names)["input"]["dtype"] == "float64,float16,float32"
    assert_exact(uq.get_rows("bi --key out", *names)["bi"], compute_scipy_bi(z), 1e-10)


def test_tensor_is_selected_by_dtype_then_name_then_key(uq, save_arrays, z):
    save_arrays("only.npz", out=z, ids=np.arange(30), labels=np.zeros(30))
    save_arrays("named.npz", logits=z, features=2 * z)
    for name in ("only.npz", "named.npz"):
        assert_exact(uq.get_rows("bi", name)["bi"], compute_scipy_bi(z))
    assert_exact(uq.get_rows("bi named.npz --key features")["bi"], compute_scipy_bi(2 * z))


def test_divergence_reads_two_tensors_of_one_file(uq, save_arrays, z):
    save_arrays("run.npz", teacher=z[0], student=z[1])
    actual = uq.get_rows("divergence run.npz run.npz --key teacher --key student")
    assert_exact(actual["divergence"], compute_scipy_divergence(z[0], z[1]))


def test_torch_archive_without_checksums_is_read(uq, z):
    with serialization_config.patch("save.compute_crc32", False):
        torch.save(torch.tensor(z), "z.pt")
    assert_exact(uq.get_rows("bi z.pt")["bi"], compute_scipy_bi(z))


def test_unused_pickle_in_archive_is_not_loaded(uq, z):
    np.savez("z.npz", logits=z, config=np.array({"lr": 0.1}))
    assert_exact(uq.get_rows("bi z.npz")["bi"], compute_scipy_bi(z))


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", "int8", "uint16", "int64"])
def test_pre_1_6_torch_format_keeps_dtypes_and_shared_storage(uq, z, dtype):
    stored = torch.tensor(abs(z) * 5).to(getattr(torch, dtype))
    content = {"first": stored[0], "logits": stored[1:], "empty": stored.new_zeros(0)}
    torch.save(content, "z.pt", _use_new_zipfile_serialization=False)
    assert uq.get_report("bi z.pt")["input"]["dtype"] == dtype
    np.testing.assert_allclose(
        uq.get_rows("bi z.pt")["bi"], compute_scipy_bi(stored[1:].double()), 1e-4, 1e-14
    )


def test_pre_1_6_torch_format_is_rejected_if_truncated_or_oversized(uq, z):
    torch.save(torch.tensor(z), "z.pt", _use_new_zipfile_serialization=False)
    content = Path("z.pt").read_bytes()
    for size in range(1, len(content), 97):
        Path("short.pt").write_bytes(content[:size])
        assert "truncated" in uq.get_error("bi short.pt")
    element_count = b"M" + z.size.to_bytes(2, "little")
    Path("huge.pt").write_bytes(content.replace(element_count, b"J\xff\xff\xff\x7f", 1))
    assert "larger than the file" in uq.get_error("bi huge.pt")


def test_pre_1_6_torch_format_runs_no_code(uq, z):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("executed",)

    torch.save([torch.tensor(z), Payload()], "z.pt", _use_new_zipfile_serialization=False)
    assert "could run code" in uq.get_error("bi z.pt")
    assert not Path("executed").exists()
