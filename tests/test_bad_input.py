"""Invalid input exits with status 2 and one message, writes no output, and passes no gate."""

import bz2
import gzip
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax

from uqcli.io.tensors import stored

FORMATS = ["z.safetensors", "z.npy", "z.npz", "z.pt"]


@pytest.fixture
def get_error(uq):
    """Return a function that runs a failing command with an output and a gate."""

    def get_error(command_line):
        metric = command_line.split()[0]
        message = uq.get_error(f"{command_line} -o out.csv --fail-if '{metric}.mean>1e9'")
        assert not [name for name in os.listdir() if name.startswith(("out", "."))]
        return message

    return get_error


def test_unreadable_paths_are_rejected(get_error):
    Path("empty.npy").touch()
    Path("notes.dat").write_bytes(b"\x01\x02\0\0")
    os.mkdir("runs")
    assert "absent.npy does not exist" in get_error("bi absent.npy")
    assert "Check the pattern" in get_error("bi 'runs/*.npy'")
    assert "empty.npy is empty" in get_error("bi empty.npy")
    assert "notes.dat has an unknown format" in get_error("bi notes.dat")
    assert "runs is a directory" in get_error("bi runs")
    assert "is a pipe or a device" in get_error(f"bi {os.devnull}")


@pytest.mark.parametrize(
    ("name", "content", "cause", "fix"),
    [
        ("z.pkl", pickle.dumps(np.eye(2)), "a Python pickle", "trust"),
        ("z.pt", pickle.dumps(np.eye(2)), "a Python pickle", "trust"),
        ("z.npy", pickle.dumps(np.eye(2), 2), "a Python pickle", "trust"),
        ("z.pkl.gz", gzip.compress(pickle.dumps([1]), mtime=0), "a Python pickle", "trust"),
        ("t.txt", b"% Iris\n\n@RELATION iris\n@data\n1,2\n", "an ARFF file", "CSV"),
        ("t.arff", b"% comment\n" * 999 + b"@relation a\n", "an ARFF file", "CSV"),
        ("t.csv", "logit_0,logit_1\n".encode("utf-16"), "UTF-16", "UTF-8"),
        ("t.csv", "logit_0,logit_1\n".encode("utf-16-be"), "UTF-16", "UTF-8"),
        ("t.csv", "logit_0,logit_1\n".encode("utf-32"), "UTF-32", "UTF-8"),
        ("t.csv", "logit_é,logit_a\n1,2\n".encode("latin-1"), "not valid UTF-8", "UTF-8"),
        ("t.xls", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0", "an Excel", "CSV"),
        ("t.feather", b"ARROW1\0\0", "a Feather", "Parquet"),
        ("z.h5", b"\x89HDF\r\n\x1a\n\0", "an HDF5", ".npz"),
        ("m.onnx", b"\x08\x08\x12\x07pytorch", "an ONNX model", "outputs"),
        ("t.csv.bz2", bz2.compress(b"1,2\n"), "a bzip2", "Extract"),
        ("z.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS", "lfs pull"),
        ("z.npz", b"<!DOCTYPE html>\n<html>", "an HTML page", "raw file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_reports_unsupported_format(get_error, name, content, cause, fix):
    Path(name).write_bytes(content)
    cause_line, fix_line = get_error(f"bi {name}").splitlines()
    assert f"{name} is {cause}" in cause_line
    assert fix in fix_line


@pytest.mark.parametrize(("member", "cause"), [("xl/workbook.xml", "Excel"), ("t.csv", "a zip")])
def test_error_reports_unsupported_zip_archive(get_error, member, cause):
    with zipfile.ZipFile("archive", "w") as archive:
        archive.writestr(member, "1,2")
    assert cause in get_error("bi archive")


def test_appended_arrays_are_rejected(get_error, z):
    with open("z.npy", "wb") as file:
        np.save(file, z[0])
        np.save(file, z[1])
    assert "several arrays" in get_error("bi z.npy")


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("fraction", [0.001, 0.02, 0.5, 0.999])
def test_truncated_file_is_rejected(get_error, save_arrays, z, name, fraction):
    content = Path(save_arrays(name, z, logits=z)).read_bytes()
    Path(name).write_bytes(content[: int(len(content) * fraction)])
    assert f"{name} is truncated" in get_error(f"bi {name}")


@pytest.mark.parametrize("name", FORMATS)
def test_random_corruption_raises_no_unhandled_exception(uq, save_arrays, z, rng, name):
    content = Path(save_arrays(name, z[:2, :3], logits=z[:2, :3])).read_bytes()
    statuses = set()
    for _ in range(60):
        damaged = bytearray(content)
        for index in rng.integers(len(content), size=rng.integers(1, 4)):
            damaged[index] = rng.integers(256)
        os.remove(name)
        Path(name).write_bytes(damaged)
        statuses.add(uq("bi --json", name).exit_code)
    assert {2} <= statuses <= {0, 2}


@pytest.mark.parametrize("name", ["z.npz", "z.pt"])
def test_corrupted_archive_fails_checksum(get_error, save_arrays, rng, name):
    content = bytearray(Path(save_arrays(name, logits=rng.normal(size=(2, 5000, 5)))).read_bytes())
    content[len(content) // 2] ^= 1
    Path(name).write_bytes(content)
    assert "wrong checksum" in get_error(f"bi {name}")


def test_header_shape_larger_than_file_is_rejected(get_error):
    with open("z.npy", "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (250, 10**9, 1000)}
        np.lib.format.write_array_header_1_0(file, header)
    with zipfile.ZipFile("z.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write("z.npy")
    for name in ("z.npy", "z.npz"):
        assert "needs 1,000,000,000,000,128 bytes" in get_error(f"bi {name}")


def test_class_count_and_decompressed_size_are_limited(get_error, save_arrays, z, monkeypatch):
    save_arrays("wide.npy", np.zeros((2, 1, 2_000_001), np.int8))
    assert "past the limit of 2,000,000" in get_error("bi wide.npy")
    np.savez_compressed("z.npz", z)
    monkeypatch.setattr(stored, "MAX_UNCOMPRESSED_BYTES", 100)
    assert "past the limit" in get_error("bi z.npz")


class Payload:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_pickles_execute_no_code(get_error):
    torch.save({"logits": Payload()}, "zip.pt")
    torch.save(np.array([Payload()]), "inside.pt")
    Path("plain.pt").write_bytes(pickle.dumps(Payload(), protocol=2))
    np.save("z.npy", np.array([Payload()]))
    np.savez("z.npz", logits=np.array([Payload()]))
    for name in ("zip.pt", "inside.pt", "plain.pt", "z.npy", "z.npz"):
        message = get_error(f"bi {name}")
        assert "could run code" in message
        assert "weights_only" not in message
    assert not os.path.exists("executed")


def test_torchscript_is_not_loaded(get_error, save_arrays, z):
    with zipfile.ZipFile(save_arrays("z.pt", logits=z), "a") as archive:
        archive.writestr("z/constants.pkl", b"")
    assert "TorchScript" in get_error("bi z.pt")


@pytest.mark.parametrize(
    "transform", [np.asarray, lambda z: softmax(z, -1)], ids=["logits", "probs"]
)
@pytest.mark.parametrize(("value", "value_name"), [(np.nan, "NaN"), (np.inf, "+inf")])
def test_error_reports_location_of_nan_and_infinity(
    get_error, save_arrays, z, transform, value, value_name
):
    values = transform(z)
    values[2, 17, 3] = value
    save_arrays("z.npy", values)
    save_arrays("a.npy", values[0])
    save_arrays("b.npy", values[2])
    save_arrays("tokens.npy", values.reshape(4, 5, 6, 5))
    assert f"z.npy holds {value_name} at member 2, row 17, class 3" in get_error("bi z.npy")
    assert "member 2, row 17 [2, 5], class 3" in get_error("bi tokens.npy")
    for command_line in (
        "bi a.npy b.npy",
        "divergence a.npy b.npy",
        "divergence b.npy a.npy --floor .1",
    ):
        assert f"b.npy holds {value_name} at row 17, class 3" in get_error(command_line)
    assert "z.npy holds" in get_error("divergence z.npy a.npy")


def test_error_reports_global_row_index_in_last_batch(get_error, save_arrays, rng):
    z = rng.standard_normal((2, 400_000, 4), np.float32)
    z[1, 399_998, 0] = np.nan
    assert "member 1, row 399998, class 0" in get_error(f"bi {save_arrays('z.npy', z)}")


def test_row_with_every_class_masked_is_rejected(get_error, save_arrays, z):
    probs = softmax(z, -1)
    z[1, 4], probs[1, 4] = -np.inf, 0
    for name in (save_arrays("z.npy", z), save_arrays("p.npz", logits=probs)):
        for options in ("", "--floor 1e-9"):
            assert "every class masked at member 1, row 4" in get_error(f"bi {name} {options}")


def test_divergence_rejects_ensemble_with_disjoint_supports(get_error, save_arrays):
    save_arrays("many.npy", np.eye(2)[:, None])
    save_arrays("one.npy", np.array([[0.5, 0.5]]))
    assert "leave no class in row 0" in get_error("divergence many.npy one.npy")


def test_invalid_shapes_are_rejected(get_error, save_arrays, z):
    save_arrays("one.npy", z[0])
    save_arrays("single.npy", z[:1])
    save_arrays("short.npy", z[1, :29])
    assert "no rows" in get_error(f"bi {save_arrays('none.npy', z[:, :0])}")
    assert "no classes" in get_error(f"bi {save_arrays('none.npy', z[..., :0])}")
    assert "without both rows and classes" in get_error(
        f"bi {save_arrays('flat.npy', z.ravel().astype(int))}"
    )
    assert "only one member" in get_error("bi one.npy")
    assert "only one member" in get_error("bi single.npy")
    for command in ("bi", "divergence"):
        message = get_error(f"{command} one.npy short.npy")
        assert "one.npy has (30, 5), but short.npy has (29, 5)" in message


@pytest.mark.parametrize("command", ["bi", "divergence"])
def test_duplicate_file_is_rejected(get_error, save_arrays, z, command):
    save_arrays("a.npy", z[0])
    os.symlink("a.npy", "soft.npy")
    os.link("a.npy", "hard.npy")
    for other in ("a.npy", "./a.npy", "soft.npy", "hard.npy"):
        assert "same file is given twice" in get_error(f"{command} a.npy {other}")


@pytest.mark.parametrize("command", ["bi", "divergence"])
def test_mismatched_labels_are_rejected(get_error, save_arrays, z, command):
    labels = np.arange(30)
    save_arrays("a.npz", logits=z[0], labels=labels)
    save_arrays("b.safetensors", logits=z[1], labels=np.where(labels == 12, 0, labels))
    assert "differ (first at position 12)" in get_error(f"{command} a.npz b.safetensors")


def test_per_member_labels_must_match(uq, get_error, save_arrays, z):
    labels = np.tile(np.arange(30), (4, 1))
    save_arrays("z.npz", logits=z, labels=labels)
    save_arrays("one.npz", logits=z[0], labels=labels[0])
    assert uq.get_report("divergence z.npz one.npz")["input"]["rows"] == 30
    labels[2] = labels[2, ::-1]
    assert "(member 2) differ" in get_error(f"bi {save_arrays('z.npz', logits=z, labels=labels)}")


def test_row_count_exceeding_memory_is_rejected(get_error, save_arrays):
    save_arrays("z.pt", torch.tensor([[[-1.0, 1]], [[0, 2]]]).expand(2, 2**55, 2))
    assert "do not fit in memory" in get_error("bi z.pt")


def test_values_invalid_for_declared_kind_are_rejected(get_error, save_arrays, z):
    save_arrays("z.npy", z)
    save_arrays("sigmoid.npy", expit(z))
    save_arrays("named.npz", probs=expit(z))
    for command_line in ("sigmoid.npy", "sigmoid.npy --kind probs", "named.npz"):
        assert "member 0, row 0 sums to" in get_error(f"bi {command_line}")
    assert "is not a probability" in get_error("bi z.npy --kind probs")
    assert "evidence is never negative" in get_error("bi z.npy --kind evidence")
    assert "alpha is always positive" in get_error("bi z.npy --kind alpha")
    assert "dtype complex64" in get_error(f"bi {save_arrays('c.npy', z.astype('c8'))}")


def test_ambiguous_or_missing_tensor_is_rejected(get_error, save_arrays, z):
    save_arrays("z.npz", train=z, test=z[:, :9])
    save_arrays("list.pt", list(torch.tensor(z)))
    assert "'train' (4, 30, 5) float32, 'test' (4, 9, 5) float32" in get_error("bi z.npz")
    assert "no tensor called 'valid'" in get_error("bi z.npz --key valid")
    assert "stack()" in get_error("bi list.pt")
    assert "holds no tensors" in get_error(f"bi {save_arrays('none.pt', {'epoch': 3})}")


def test_newer_format_version_is_rejected(get_error, save_arrays, z):
    save_arrays("z.safetensors", logits=z, metadata={"uq.format": "2"})
    assert "Upgrade uq" in get_error("bi z.safetensors")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--axes row,class", "2 words"),
        ("--axes member,row,klass", "does not describe"),
        ("--axes member,member,class", "does not describe"),
        ("--kind odds", "--kind odds is unknown"),
        ("--key a --key b", "given 2 times, for 1 file"),
        ("--floor nan", "not between 0 and 1"),
        ("--floor 0", "not between 0 and 1"),
        ("--device tpu", "is unknown"),
        ("--device cuda:99", "is not available"),
        ("--json --format csv", "contradict"),
    ],
)
def test_invalid_options_are_rejected(get_error, save_arrays, z, options, cause):
    assert cause in get_error(f"bi {save_arrays('z.npy', z)} {options}")
