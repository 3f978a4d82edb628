"""`uq edl-train`: recipes, results, names, divergence and resuming."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from executors import requires_cuda
from safetensors.numpy import load_file
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from torch import nn

from uqcli.edl import kl_regulariser, load_checkpoint, squared_risk
from uqcli.metrics.calibration import compute_ece
from uqcli.models import networks
from uqcli.training import snapshots
from uqcli.training.outliers import generate_outliers
from uqcli.training.trainer import Trainer

TRAIN_COMMAND = "edl-train --dataset d.npz --epochs 15 --batch-size 32 --model-arg width=16"


@pytest.fixture
def data(save_arrays, blobs):
    return save_arrays("d.npz", x=blobs[0], y=blobs[1])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
def test_default_recipe_classifies_digits_and_detects_ood_inputs(uq, save_arrays, rng, device):
    report = uq.get_report("edl-train --dataset digits --device", device)
    assert report["metrics"]["accuracy"] > 0.98
    assert report["metrics"]["ece"] < 0.02
    assert report["metrics"]["vacuity"]["mean"] < 0.05
    inverted = 1 - load_digits().images[:200] / 16
    for ood_inputs in (inverted, rng.random((200, 8, 8))):
        ood_report = uq.get_report(
            "edl-predict digits-edl.safetensors --dataset", save_arrays("x.npy", ood_inputs)
        )
        assert ood_report["metrics"]["vacuity"]["mean"] > 0.8


def test_reported_metrics_match_the_saved_model(uq, save_arrays, blobs):
    x, y = blobs
    save_arrays("d.npz", x_train=x[:90], y_train=y[:90], x_test=x[90:] / 3, y_test=y[90:])
    metrics = uq.get_report(TRAIN_COMMAND)["metrics"]
    rows = uq.get_rows("edl-predict d-edl.safetensors --dataset d.npz --batch-size 7")
    p, is_correct = rows["probabilities"], rows["prediction"] == y[90:]
    assert metrics["accuracy"] == is_correct.mean()
    assert metrics["nll"] == pytest.approx(log_loss(y[90:], p), rel=1e-4)
    bins = np.ceil(15 * p.max(-1))
    gaps = [abs(p.max(-1)[bins == b].mean() - is_correct[bins == b].mean()) for b in bins]
    assert metrics["ece"] == pytest.approx(np.mean(gaps), rel=1e-4)


def test_ece_bins_are_closed_on_the_right():
    assert compute_ece(np.array([0.95, 1.0]), np.array([True, False])) == pytest.approx(0.475)
    assert compute_ece(np.array([0.2, 0.21]), np.array([True, False])) == pytest.approx(
        (0.8 + 0.21) / 2
    )


def test_classic_recipe_matches_a_reference_loop(uq, save_arrays, rng):
    x, y = rng.integers(256, size=(300, 28, 28), dtype=np.uint8), np.arange(300) % 10
    save_arrays("d.npz", x_train=x, y_train=y, x_test=x[:20], y_test=y[:20])
    report = uq.get_report("edl-train --dataset d.npz --recipe classic --device cpu")
    assert report["training"]["parameters"] == 431_070

    torch.manual_seed(0)
    reference = nn.Sequential(
        *(nn.Conv2d(1, 20, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Dropout(0.2)),
        *(nn.Linear(500, 10, bias=False), nn.Softplus()),
    )
    optimizer = torch.optim.Adam(reference.parameters(), lr=1e-3, weight_decay=0.005)
    images, labels = torch.tensor(x[:, None]) / 255, torch.tensor(y)
    for epoch in range(4):
        for rows in torch.randperm(300).split(256):
            optimizer.zero_grad()
            evidence, targets = reference(images[rows]), labels[rows]
            loss = squared_risk(evidence, targets) + epoch / 4 * kl_regulariser(evidence, targets)
            loss.mean().backward()
            optimizer.step()
    model, _ = load_checkpoint(report["checkpoint"])
    torch.testing.assert_close(model(images), reference.eval()(images), rtol=2e-3, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        "--loss type2 --kl-weight 0.01",
        "--loss cross-entropy --evidence softplus --kl-weight 0.1 --anneal-epochs 2",
        "--loss squared --outliers 0",
        "--loss re-edl --evidence softplus",
        "--evidence relu",
        "--recipe classic --encoder mlp --lr 0.01 --weight-decay 0",
    ],
)
def test_every_loss_and_activation_converges(uq, data, options):
    assert uq.get_report(f"{TRAIN_COMMAND} {options}")["metrics"]["accuracy"] >= 0.9


def test_re_edl_sets_its_prior_and_its_evidence_round_trips(uq, data, blobs):
    recipe = uq.get_report(f"{TRAIN_COMMAND} --recipe classic --encoder mlp --loss re-edl")[
        "training"
    ]["recipe"]
    assert (recipe["prior"], recipe["kl_weight"], recipe["epochs"]) == (0.1, 0, 15)
    rows = uq.get_rows("edl-predict d-edl.safetensors --dataset d.npz")
    evidence = load_checkpoint("d-edl.safetensors")[0](torch.tensor(blobs[0]).float()).detach()
    np.testing.assert_allclose(rows["vacuity"], 0.3 / (evidence.sum(-1) + 0.3), rtol=1e-4)
    reloaded = uq.get_report("edl-predict rows.npz")["metrics"]["vacuity"]["mean"]
    assert reloaded == pytest.approx(rows["vacuity"][rows["held_out"]].mean())


def test_seed_reproduces_the_checkpoint_under_an_unused_name(uq, data):
    names = [uq.get_report(f"{TRAIN_COMMAND} --seed {seed}")["checkpoint"] for seed in (5, 5, 6)]
    assert names == ["d-edl.safetensors", "d-edl-2.safetensors", "d-edl-3.safetensors"]
    first, repeated, other = (Path(name).read_bytes() for name in names)
    assert first == repeated != other
    assert sorted(os.listdir()) == sorted([data, *names])


def test_failed_gate_still_saves_the_model(uq, data):
    result = uq(f"{TRAIN_COMMAND} --fail-if nll>0 --format markdown -o m.safetensors")
    assert result.exit_code == 3
    assert "FAILED" in result.stdout
    assert "head.weight" in load_file("m.safetensors")


@pytest.mark.parametrize("rate", ["1e9", "1000", "30"])
def test_divergence_is_an_error_and_keeps_the_existing_file(uq, data, rate):
    Path("m.safetensors").write_text("older")
    assert "diverged" in uq.get_error(f"{TRAIN_COMMAND} --lr {rate} -o m.safetensors")
    assert Path("m.safetensors").read_text() == "older"
    assert sorted(os.listdir()) == [data, "m.safetensors"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--encoder cnn", "shape (4,)"),
        ("--encoder vgg", "vgg is unknown"),
        ("--encoder nowhere:net", "No module named 'nowhere'"),
        ("--model-arg depth=3", "depth"),
        ("--loss belief --evidence relu", "ReLU"),
        ("-o model.pt", ".safetensors"),
        ("-o no/model.safetensors", "does not exist"),
        ("--fail-if acc<0.9", "accuracy, nll, ece"),
        ("--resume", "no interrupted run"),
        ("--limit 1", "one row"),
        ("--batch-size 1 --outliers 0", "--batch-size must be"),
    ],
)
def test_rejected_run_creates_no_files(uq, data, options, message):
    assert message in uq.get_error(f"{TRAIN_COMMAND} {options}")
    assert os.listdir() == [data]


@pytest.mark.parametrize("options", ["--lr nan", "--lr 0", "--kl-weight -1", "--epochs 0"])
def test_out_of_range_number_is_rejected(uq, data, options):
    assert uq(f"{TRAIN_COMMAND} {options}").exit_code == 2


def test_checkpoint_never_overwrites_the_dataset(uq, save_arrays, blobs):
    name = save_arrays("d.safetensors", x=blobs[0], y=blobs[1])
    assert "is an input" in uq.get_error(f"edl-train --dataset {name} -o {name}")


@pytest.mark.parametrize("options", ["", "--recipe classic -o m.safetensors"])
def test_resumed_run_equals_an_uninterrupted_run(uq, save_arrays, images, monkeypatch, options):
    command = f"edl-train --dataset {save_arrays('p.npz', x=images[0], y=images[1])} {options}"
    command += " --epochs 3 --batch-size 8"
    train_round = Trainer._train_round

    def interrupt_round(trainer, rows):
        if trainer.step >= 8:
            raise KeyboardInterrupt
        return train_round(trainer, rows)

    with monkeypatch.context() as patch:
        patch.setattr("uqcli.training.trainer._MAX_ROUND_STEP_COUNT", 2)
        uq.get_report(f"{command} -o complete.safetensors")
        patch.setattr(snapshots, "_MIN_INTERVAL_SECONDS", 0)
        patch.setattr(snapshots, "_MAX_OVERHEAD_FRACTION", 1e9)
        patch.setattr(Trainer, "_train_round", interrupt_round)
        assert "--resume" in uq(command).stderr
        (snapshot,) = Path().glob("*.resume")
        assert load_file(snapshot)["step"] == 8
        patch.setattr(Trainer, "_train_round", train_round)
        assert "its seed was 0, not 1" in uq.get_error(f"{command} --resume --seed 1")
        assert "Pass --resume" in uq.get_error(f"{command} -o {snapshot.stem}")
        resumed = uq.get_report(f"{command} --resume")["checkpoint"]
    assert Path(resumed).read_bytes() == Path("complete.safetensors").read_bytes()
    assert not snapshot.exists()


@pytest.mark.parametrize("output", ["", "-o m.safetensors"])
def test_run_interrupted_before_its_first_snapshot_resumes(uq, data, monkeypatch, output):
    def raise_interrupt(trainer):
        raise KeyboardInterrupt

    uq.get_report(f"{TRAIN_COMMAND} -o complete.safetensors")
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "get_state", raise_interrupt)
        assert uq(f"{TRAIN_COMMAND} {output}").exit_code == 130
    assert "its seed was 0" in uq.get_error(f"{TRAIN_COMMAND} {output} --resume --seed 1")
    resumed = uq.get_report(f"{TRAIN_COMMAND} {output} --resume")["checkpoint"]
    assert Path(resumed).read_bytes() == Path("complete.safetensors").read_bytes()
    assert not list(Path().glob("*.resume"))


@pytest.mark.parametrize("output", ["", "-o d-edl.safetensors"])
@pytest.mark.parametrize("resume", ["", "--resume"])
def test_empty_snapshot_blocks_no_run(uq, data, output, resume):
    Path("d-edl.safetensors.resume").touch()
    uq.get_report(f"{TRAIN_COMMAND} {output} {resume}")
    assert sorted(os.listdir()) == ["d-edl.safetensors", data]


def test_killed_run_resumes(uq, data):
    command = f"{TRAIN_COMMAND} --epochs 60 -o m.safetensors"
    snapshot = Path("m.safetensors.resume")
    with subprocess.Popen([sys.executable, "-m", "uqcli", *command.split()]) as process:
        while not (snapshot.exists() and snapshot.stat().st_size > 5000):
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(signal.SIGKILL)
    assert not Path("m.safetensors").exists()
    assert uq.get_report(f"{command} --resume")["metrics"]["accuracy"] >= 0.9


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 8, 8), (3, 32, 32), (1, 28, 56), (2, 5, 300), (3, 97, 33)], ids=str
)
def test_cnn_and_outliers_support_any_image_shape(shape):
    images = 3 + 2 * torch.rand(9, *shape)
    outliers = generate_outliers(images, 11)
    assert outliers.shape == (11, *shape)
    assert 3 <= outliers.min() <= outliers.max() <= 5
    assert networks.build_cnn(shape, width=2)(outliers).shape == (11, 32)


def test_existing_checkpoint_is_replaced_only_with_overwrite(uq, data, save_arrays, z):
    command_line = f"{TRAIN_COMMAND} --epochs 1 -o m.safetensors"
    uq.get_report(command_line)
    content = Path("m.safetensors").read_bytes()
    for line in (
        f"{command_line} --seed 1",
        f"score {save_arrays('z.npy', z)} -o m.safetensors",
    ):
        assert "--overwrite" in uq.get_error(line)
        assert Path("m.safetensors").read_bytes() == content
    uq.get_report(f"{command_line} --seed 1 --overwrite")
    assert Path("m.safetensors").read_bytes() != content
