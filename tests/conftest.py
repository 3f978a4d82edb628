import json
import os
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from uqcli.cli.app import create_application

if not torch.cuda.is_available():
    # Triton reads this when it is first imported.
    os.environ["TRITON_INTERPRET"] = "1"


class Command:
    """The real `uq`, called in this process."""

    def __call__(self, line, *more, **options):
        arguments = [*shlex.split(line), *map(str, more)]
        return CliRunner().invoke(
            create_application(), arguments, prog_name="uq", catch_exceptions=False, **options
        )

    def get_report(self, line, *more, status=0):
        result = self(line, *more, "--json")
        assert result.exit_code == status, result.output
        return json.loads(result.stdout, parse_constant=pytest.fail)

    def get_rows(self, line, *more):
        self.get_report(line, *more, "-o", "rows.npz")
        with np.load("rows.npz") as columns:
            return dict(columns)

    def get_error(self, line, *more):
        """The message of a run that must end in status 2, with nothing but a cause and a fix."""
        result = self(line, *more)
        assert result.exit_code == 2, result.output
        assert result.stdout == ""
        cause, fix = result.stderr.splitlines()
        assert cause.startswith("Error: ")
        assert fix.startswith("Fix: ")
        return result.stderr


@pytest.fixture
def uq(tmp_path, monkeypatch):
    """`uq`, in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("UQ_DATA_DIR", str(tmp_path / "data"))
    # No test may reach the real hosts of datasets.
    monkeypatch.setenv("UQ_MIRROR", (tmp_path / "no-mirror").as_uri())
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    return Command()


@pytest.fixture
def save_arrays(uq):
    """Save arrays or tensors in the working directory, in the format of the file's extension."""

    def save_arrays(name, values=None, metadata=None, **named):
        if name.endswith(".npy"):
            np.save(name, values)
        elif name.endswith(".npz"):
            np.savez(name, **named)
        elif name.endswith(".safetensors"):
            tensors = {key: torch.as_tensor(item).contiguous() for key, item in named.items()}
            save_file(tensors, name, metadata)
        else:
            torch.save({k: torch.as_tensor(v) for k, v in named.items()} or values, name)
        return name

    return save_arrays


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def z(rng):
    """The logits of 4 related members on 30 rows and 5 classes."""
    return (3 * rng.normal(size=(30, 5)) + rng.normal(size=(4, 30, 5))).astype(np.float32)


@pytest.fixture
def blobs(rng):
    """150 rows of 4 features, and labels of 3 classes that are easy to tell apart."""
    y = np.arange(150) % 3
    return (4 * np.eye(3, 4)[y] + rng.normal(size=(150, 4))).round(3), y


@pytest.fixture
def images(rng):
    """60 grey uint8 images of 16 × 16, in which a bright band's height gives one of 3 classes."""
    y = np.arange(60) % 3
    bands = np.arange(16)[:, None] // 5 == y[:, None, None]
    return (180 * bands + rng.integers(60, size=(60, 16, 16))).astype(np.uint8), y


@pytest.fixture
def published_directory():
    if "UQ_TEST_DATA" not in os.environ:
        pytest.skip("UQ_TEST_DATA is not set")
    return Path(os.environ["UQ_TEST_DATA"]) / "outputs"


@pytest.fixture
def labeled_logits(rng):
    """The logits of 4 related members on 600 rows and 5 classes, and labels that they overrate."""
    signal = 2 * rng.normal(size=(600, 5))
    labels = (signal + rng.gumbel(size=signal.shape)).argmax(-1)
    return (1.5 * signal + rng.normal(size=(4, 600, 5))).astype(np.float32), labels
