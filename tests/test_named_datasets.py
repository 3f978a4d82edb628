"""Catalog datasets, in a data directory or downloaded from a loopback server."""

import hashlib
import os
import pickle
import socket
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from test_datasets import write_idx

from uqcli.datasets import download
from uqcli.datasets.catalog import CATALOG
from uqcli.datasets.named import open_named_dataset
from uqcli.errors import InputError

TRAIN_COMMAND = "edl-train --dataset mnist --epochs 1"


def write_mnist(directory, images, suffix=".gz"):
    for prefix, brightness in (("train", 0), ("t10k", 1)):
        write_idx(f"{directory}/{prefix}-images-idx3-ubyte{suffix}", images[0] + brightness)
        write_idx(f"{directory}/{prefix}-labels-idx1-ubyte{suffix}", images[1])


@pytest.fixture
def requested_paths(uq, images, monkeypatch):
    """Serve a small MNIST on loopback, and record the requested paths."""
    write_mnist("site/mnist", images)
    paths = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            paths.append(self.path)

    def compute_checksum(name):
        return hashlib.sha256(Path("site/mnist", name).read_bytes()).hexdigest()

    entry = CATALOG["mnist"]
    files = {split: {n: compute_checksum(n) for n in names} for split, names in entry.files.items()}
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory="site")) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        mirrors = [f"{address}/missing/", f"{address}/mnist/"]
        monkeypatch.setitem(CATALOG, "mnist", entry._replace(files=files, mirrors=mirrors))
        monkeypatch.setenv("UQ_MIRROR", address)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield paths
        server.shutdown()


def test_dataset_is_downloaded_once(uq, requested_paths):
    assert uq.get_report(TRAIN_COMMAND)["input"]["classes"] == 10
    uq.get_report(TRAIN_COMMAND)
    assert len(requested_paths) == 4
    assert sorted(os.listdir("data/mnist")) == sorted(os.listdir("site/mnist"))


def test_download_falls_back_to_the_next_mirror(requested_paths, monkeypatch, images):
    monkeypatch.delenv("UQ_MIRROR")
    np.testing.assert_array_equal(open_named_dataset("mnist", "test", "data").labels, images[1])
    assert requested_paths[0].startswith("/missing/")


def test_download_with_wrong_checksum_is_discarded(uq, requested_paths):
    os.truncate("site/mnist/train-images-idx3-ubyte.gz", 100)
    assert "wrong checksum" in uq.get_error(TRAIN_COMMAND)
    assert os.listdir("data/mnist") == []


def test_oversized_download_is_discarded(uq, requested_paths, monkeypatch):
    monkeypatch.setattr(download, "MAX_DOWNLOAD_BYTES", 100)
    assert "exceeds 100 bytes" in uq.get_error(TRAIN_COMMAND)
    assert os.listdir("data/mnist") == []


def test_file_mirror_is_copied_quietly_with_default_permissions(uq, requested_paths, monkeypatch):
    monkeypatch.setenv("UQ_MIRROR", Path("site").absolute().as_uri())
    assert uq(TRAIN_COMMAND).stderr == ""
    assert len({path.stat().st_mode for path in Path().glob("*/mnist/*")}) == 1


@pytest.mark.parametrize("is_listening", [False, True], ids=["refused", "timeout"])
def test_connection_failure_names_the_files_and_directory(uq, monkeypatch, is_listening):
    monkeypatch.setattr(download, "_CONNECT_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if is_listening:
            server.listen()
        monkeypatch.setenv("UQ_MIRROR", f"http://127.0.0.1:{server.getsockname()[1]}")
        message = uq.get_error(TRAIN_COMMAND)
    assert ("no response" if is_listening else "refused") in message
    for name in ("train-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz", "data/mnist"):
        assert name in message
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("name", "directory", "suffix"),
    [("kmnist", "kmnist", ".gz"), ("fashion-mnist", "FashionMNIST/raw", "")],
)
def test_local_files_need_no_checksum(uq, images, name, directory, suffix):
    write_mnist(f"local/{directory}", images, suffix)
    report = uq.get_report(f"edl-train --dataset {name} --data-dir local --epochs 1 --split test")
    assert (report["training"]["rows"], report["input"]["split"]) == (48, "held out")


@pytest.mark.parametrize("layout", ["archive", "binary", "python"])
def test_cifar10_is_read_in_every_layout(uq, rng, layout):
    x, y = rng.integers(256, size=(6, 4, 3072), dtype=np.uint8), rng.integers(10, size=(6, 4))
    directory = Path("data", "cifar-10-batches-" + ("py" if layout == "python" else "bin"))
    directory.mkdir(parents=True)
    names = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    for name, pixels, labels in zip(names, x, y, strict=True):
        if layout == "python":
            batch = {b"data": pixels, b"labels": labels.tolist(), b"payload": PicklePayload()}
            (directory / name).write_bytes(pickle.dumps(batch, protocol=3))
        else:
            np.c_[labels, pixels].astype(np.uint8).tofile(directory / f"{name}.bin")
    if layout == "archive":
        Path("data/cifar10").mkdir()
        with tarfile.open("data/cifar10/cifar-10-binary.tar.gz", "w:gz") as archive:
            archive.add(directory.rename(directory.name))
    for split, batches in (("train", slice(5)), ("test", 5)):
        dataset = open_named_dataset("cifar10", split, "data")
        np.testing.assert_array_equal(dataset.x, x[batches].reshape(-1, 3, 32, 32))
        np.testing.assert_array_equal(dataset.labels, y[batches].ravel())
    assert not os.path.exists("executed")


@pytest.mark.parametrize("corruption", ["flipped bit", "truncated trailer"])
def test_corrupt_cifar10_archive_is_rejected(uq, corruption):
    np.zeros(3073 * 40, np.uint8).tofile("test_batch.bin")
    path = Path("data/cifar10/cifar-10-binary.tar.gz")
    path.parent.mkdir(parents=True)
    with tarfile.open(path, "w:gz", compresslevel=0) as archive:
        archive.add("test_batch.bin")
    content = bytearray(path.read_bytes())
    content[2000] ^= corruption == "flipped bit"
    path.write_bytes(content if corruption == "flipped bit" else content[:-4])
    with pytest.raises(InputError, match="damaged"):
        open_named_dataset("cifar10", "test", "data")


class PicklePayload:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_published_mnist_matches_the_catalog_checksums(published_directory):
    directory = published_directory.parent / "datasets"
    for split, row_count in (("train", 60_000), ("test", 10_000)):
        for name, checksum in CATALOG["mnist"].files[split].items():
            assert hashlib.sha256((directory / "mnist" / name).read_bytes()).hexdigest() == checksum
        assert open_named_dataset("mnist", split, str(directory)).x.shape == (row_count, 1, 28, 28)
