"""`uq ensemble-train`, and its checkpoints as a source."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from scipy.special import softmax
from sklearn.metrics import log_loss

from uqcli.training.optimizer import Optimizer
from uqcli.training.softmax_recipes import SOFTMAX_RECIPES
from uqcli.training.trainer import Trainer

TRAIN_COMMAND = "ensemble-train --dataset d.npz --epochs 10 --batch-size 32 --model-arg width=16"


@pytest.fixture(autouse=True)
def data(save_arrays, blobs):
    x, y = blobs
    save_arrays("d.npz", x_train=x[:90], y_train=y[:90], x_test=x[90:], y_test=y[90:])


def read_files(directory):
    return [path.read_bytes() for path in sorted(Path(directory).iterdir())]


def test_reported_metrics_match_the_saved_members(uq, blobs):
    report = uq.get_report(f"{TRAIN_COMMAND} --members 3")
    members = " ".join(report["checkpoints"])
    assert sorted(os.listdir("d-ensemble")) == [f"member-0{n}.safetensors" for n in range(3)]
    assert (
        uq.get_report(f"bi {members} --dataset d.npz")["metrics"]["bi"] == report["metrics"]["bi"]
    )
    assert report["metrics"]["bi"]["min"] > 0
    assert "accuracy  model" in uq(f"logits {members} --dataset d.npz -o z.safetensors").stdout
    p = softmax(load_file("z.safetensors")["logits"].mean(0), axis=-1)
    assert report["metrics"]["nll"] == pytest.approx(log_loss(blobs[1][90:], p), rel=1e-4)
    assert report["metrics"]["accuracy"] > 0.9
    assert "softmax model" in uq.get_error("edl-predict --dataset d.npz", report["checkpoints"][0])


def test_seeds_are_reproducible_and_independent(uq):
    for directory, seed in (("a", 0), ("b", 0), ("c", 1)):
        uq.get_report(f"{TRAIN_COMMAND} --members 2 --seed {seed} -o {directory}")
    assert read_files("a") == read_files("b")
    heads = {load_file(path)["head.weight"].tobytes() for path in Path().glob("[ac]/*")}
    assert len(heads) == 4


def test_bootstrap_resamples_the_rows_of_each_member(uq, monkeypatch):
    member_inputs, initialize = [], Trainer.__init__

    def record_inputs(trainer, model, objective, schedule, dataset, device, **options):
        member_inputs.append(dataset.x)
        initialize(trainer, model, objective, schedule, dataset, device, **options)

    monkeypatch.setattr(Trainer, "__init__", record_inputs)
    uq.get_report(f"{TRAIN_COMMAND} --members 2 --bootstrap")
    assert [len(x) for x in member_inputs] == [90, 90]
    assert all(45 < len(np.unique(x, axis=0)) < 70 for x in member_inputs)
    assert not np.array_equal(*member_inputs)


def test_resume_skips_finished_members(uq, monkeypatch):
    uq.get_report(f"{TRAIN_COMMAND} --members 3 --bootstrap -o complete")
    command, iterate_rounds = (
        f"{TRAIN_COMMAND} --members 3 --bootstrap -o resumed",
        Trainer.iterate_rounds,
    )

    def interrupt_second_member(trainer):
        if Path("resumed/member-00.safetensors").exists():
            raise KeyboardInterrupt
        return iterate_rounds(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "iterate_rounds", interrupt_second_member)
        assert uq(command).exit_code == 130
    assert "already holds members" in uq.get_error(command)
    assert "its epochs was 10, not 3" in uq.get_error(f"{command} --resume --epochs 3")
    uq.get_report(f"{command} --resume")
    assert read_files("resumed") == read_files("complete")


def test_dropout_and_evidential_members_are_scored(uq):
    (member,) = uq.get_report(f"{TRAIN_COMMAND} --members 1 --model-arg dropout=0.2")["checkpoints"]
    assert uq.get_report(f"bi {member} --dataset d.npz --mc-dropout 5")["metrics"]["bi"]["min"] > 0
    for seed in (0, 1):
        uq.get_report(f"edl-train --dataset d.npz --epochs 5 --seed {seed} -o {seed}.safetensors")
    assert (
        uq.get_report("bi 0.safetensors 1.safetensors --dataset d.npz")["input"]["kind"]
        == "evidence"
    )
    uq.get_report("logits 0.safetensors --dataset d.npz -o e.safetensors")
    direct = uq.get_report("edl-predict 0.safetensors --dataset d.npz")["metrics"]
    assert uq.get_report("edl-predict e.safetensors")["metrics"] == direct


def test_members_with_different_classes_are_rejected(uq, save_arrays, blobs):
    save_arrays("named.npz", x=blobs[0], y=np.array(list("abc"))[blobs[1]])
    paths = [
        uq.get_report(f"{TRAIN_COMMAND} --members 1 --dataset {name}.npz")["checkpoints"][0]
        for name in ("d", "named")
    ]
    assert "differ in their classes" in uq.get_error("bi --dataset d.npz", *paths)


def test_paper_recipe_trains_resnet20_with_a_validation_set(uq, save_arrays, rng):
    x = rng.integers(256, size=(50, 8, 8, 3), dtype=np.uint8)
    save_arrays(
        "c.npz", x_train=x[:40], y_train=np.arange(40) % 10, x_test=x[40:], y_test=np.arange(10)
    )
    report = uq.get_report("ensemble-train --dataset c.npz --recipe paper --members 1 --epochs 20")
    # He et al. give 0.27 million for ResNet-20.
    assert (report["training"]["parameters"], report["training"]["rows"]) == (269_722, 36)
    command = f"logits {report['checkpoints'][0]} --dataset c-ensemble/validation.npz -o z.npz"
    assert uq.get_report(command)["input"]["rows"] == 4
    before = read_files("c-ensemble")
    uq.get_error("ensemble-train --dataset digits --recipe paper -o c-ensemble --resume")
    assert read_files("c-ensemble") == before


def test_paper_schedule_matches_torch_sgd_with_milestones():
    schedule = SOFTMAX_RECIPES["paper"].schedule
    actual, expected = torch.nn.Linear(3, 1), torch.nn.Linear(3, 1)
    expected.load_state_dict(actual.state_dict())
    optimizer, sgd = (
        Optimizer(actual, schedule, "cpu"),
        torch.optim.SGD(expected.parameters(), 0.1, 0.9, 0, 1e-4),
    )
    milestones = torch.optim.lr_scheduler.MultiStepLR(sgd, [100, 150])
    for epoch, x in enumerate(torch.randn(180, 8, 3)):
        for model in (actual, expected):
            (model(x) - x[:, :1].abs()).square().mean().backward()
        optimizer.set_learning_rate(schedule.compute_learning_rate(epoch, 180))
        optimizer.apply_gradients()
        sgd.step(), sgd.zero_grad(), milestones.step()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())
