"""The checkpoint format, safe loading, and inference on datasets."""

import copy
import csv
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from uqcli import InputError, load_dataset
from uqcli.datasets.dataset import Dataset
from uqcli.edl import load_checkpoint
from uqcli.models.checkpoint import create_network, save_checkpoint
from uqcli.models.encoders import parse_encoder

STORED = Path(__file__).parent / "stored"
CUSTOM_ENCODER = """
import pathlib, torch

pathlib.Path("imported").touch()

class Net(torch.nn.Module):
    def __init__(self, hidden=4, activation="ReLU"):
        super().__init__()
        self.conv, self.activation = torch.nn.Conv2d(1, hidden, 3), getattr(torch.nn, activation)()

    def forward(self, x):
        return self.activation(self.conv(x)).view(len(x), -1)
"""


@pytest.fixture
def model(uq, save_arrays, images):
    save_arrays("p.npz", x=images[0], y=images[1])
    uq.get_report("edl-train --dataset p.npz --epochs 2 --model-arg width=2 -o m.safetensors")
    return "m.safetensors"


def edit_description(path, edit):
    with safe_open(path, "numpy") as file:
        description = json.loads(file.metadata()["uq.checkpoint"])
    edit(description)
    save_file(load_file(path), path, {"uq.checkpoint": json.dumps(description)})


@pytest.mark.parametrize("encoder", ["cnn", "mlp"])
def test_format_1_checkpoint_gives_the_stored_evidence(uq, encoder):
    data = STORED / "checkpoint_1_data.npz"
    rows = uq.get_rows(
        "edl-predict", STORED / f"checkpoint_1_{encoder}.safetensors", "--dataset", data
    )
    with np.load(data) as expected:
        np.testing.assert_allclose(rows["evidence"], expected[encoder], rtol=1e-4)
    assert set(rows["class"]) <= {"top", "middle", "bottom"}


def test_format_1_outputs_are_readable(uq):
    rows = uq.get_rows("edl-predict", STORED / "outputs_1.safetensors")
    with np.load(STORED / "checkpoint_1_data.npz") as expected:
        np.testing.assert_allclose(rows["evidence"], expected["cnn"], rtol=1e-4)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.update(format=2), "Upgrade uq"),
        (lambda d: d.pop("preprocessing"), "damaged"),
        (lambda d: d["class_names"].append("more"), "head.weight"),
        (lambda d: d["architecture"]["encoder"].update(arguments={"width": 10**6}), "do not fit"),
        (
            lambda d: d["architecture"]["encoder"].update(name="nets.py:Net"),
            "--encoder nets.py:Net",
        ),
    ],
)
def test_invalid_description_is_rejected(uq, model, edit, message):
    Path("nets.py").write_text(CUSTOM_ENCODER)
    edit_description(model, edit)
    assert message in uq.get_error(f"edl-predict {model} --dataset p.npz")
    assert not Path("imported").exists()


def test_truncated_checkpoint_or_missing_dataset_is_rejected(uq, model):
    assert "--dataset" in uq.get_error("edl-predict", model)
    os.truncate(model, 3000)
    assert "damaged" in uq.get_error(f"edl-predict {model} --dataset p.npz")


@pytest.mark.parametrize("name", ["nets.py:Net", "custom_nets:Net"])
def test_custom_encoder_is_imported_only_if_named(uq, save_arrays, images, name):
    Path("nets.py").write_text(CUSTOM_ENCODER), Path("custom_nets.py").write_text(CUSTOM_ENCODER)
    data = f"--dataset {save_arrays('p.npz', x=images[0], y=images[1])}"
    train = f"edl-train {data} --epochs 20 --encoder {name} --model-arg hidden=3 -o m.safetensors"
    predict = f"edl-predict m.safetensors {data}"
    uq.get_report(train)
    assert f"--encoder {name} --model-arg hidden=3" in uq.get_error(predict)
    assert uq.get_report(f"{predict} --encoder {name}")["metrics"]["accuracy"] > 0.9
    assert "do not fit" in uq.get_error(f"{predict} --model {name} --model-arg hidden=5")

    uq.get_report(f"{train} -o tanh.safetensors --model-arg activation=Tanh")
    assert "activation=Tanh" in uq.get_error(
        f"edl-predict tanh.safetensors {data} --encoder {name}"
    )


def test_shape_error_names_both_shapes(uq, model):
    message = uq.get_error(f"edl-predict {model} --dataset digits")
    assert "(1, 16, 16)" in message
    assert "(1, 8, 8)" in message


def test_pixels_are_converted_or_rejected(uq, save_arrays, model, images):
    x = images[0]
    expected = uq.get_rows(f"edl-predict {model} --dataset p.npz")["evidence"]
    for equivalent in (x[..., None], x[:, None], x / 255):
        actual = uq.get_rows(f"edl-predict {model} --dataset", save_arrays("x.npy", equivalent))[
            "evidence"
        ]
        np.testing.assert_allclose(actual, expected, rtol=1e-4)
    for dtype in (np.float32, np.int64):
        unscaled = save_arrays("x.npy", x.astype(dtype))
        assert "pixels up to 1" in uq.get_error(f"edl-predict {model} --dataset {unscaled}")


def test_unknown_classes_leave_accuracy_undefined(uq, save_arrays, model, images):
    save_arrays("other.npz", x=images[0], y=images[1] + 1)
    command = f"edl-predict {model} --dataset other.npz"
    assert uq.get_report(f"{command} --fail-if accuracy<0", status=3)["metrics"]["accuracy"] is None
    assert "classes that the model lacks" in uq(command).stdout


def test_class_names_are_escaped_in_every_format(uq, model):
    text = "=1+1|[red]$x^$<b>\x1b"
    edit_description(model, lambda d: d.update(class_names=[f"{text}{k}" for k in range(3)]))
    command, escaped = f"edl-predict {model} --dataset p.npz", text.replace("\x1b", "\\x1b")
    assert escaped in uq(f"{command} --plot p.png -o r.csv").stdout
    html = MarkdownIt().enable("table").render(uq(f"{command} --format markdown").stdout)
    assert "<code>=1+1|[red]$x^$&lt;b&gt;" in html
    with open("r.csv", newline="") as file:
        assert next(csv.DictReader(file))["class"].startswith(f"'{text}")
    assert json.loads(uq(f"{command} --format jsonl").stdout.splitlines()[0])["class"][:-1] == text


def test_loaded_model_predicts_from_the_arrays_of_load_dataset(uq, model):
    expected = uq.get_rows(f"edl-predict {model} --dataset p.npz")["probabilities"]
    classifier, x = load_checkpoint(model)[0], load_dataset("p.npz")[0]
    for inputs in (torch.tensor(x), x, x / 255):
        np.testing.assert_allclose(classifier.predict(inputs).probabilities, expected, rtol=1e-4)
    assert torch.equal(classifier(torch.tensor(x)), classifier(torch.tensor(x) / 255))
    for dtype in (np.float32, np.int64):
        with pytest.raises(InputError, match="pixels up to 1"):
            classifier.predict(torch.tensor(x.astype(dtype)))


@pytest.mark.parametrize("encoder", ["cnn", "mlp"])
def test_loaded_model_rejects_a_wrong_shape(encoder):
    classifier, _ = load_checkpoint(STORED / f"checkpoint_1_{encoder}.safetensors")
    x = torch.tensor(load_dataset(STORED / "checkpoint_1_data.npz")[0])
    for inputs in (x[..., :1], x[0]):
        for function in (classifier, classifier.predict):
            with pytest.raises(InputError, match="takes inputs of shape"):
                function(inputs.float())


def test_uint8_features_are_not_scaled_and_one_column_is_not_broadcast(uq, save_arrays, blobs):
    x = (10 * blobs[0] + 50).astype(np.uint8)
    uq.get_report("edl-train --epochs 9 --dataset", save_arrays("d.npz", x=x, y=blobs[1]))
    classifier, _ = load_checkpoint("d-edl.safetensors")
    torch.testing.assert_close(classifier.predict(x), classifier.predict(torch.tensor(x).float()))
    with pytest.raises(InputError, match=r"\(rows, 4\), got \(150, 1\)"):
        classifier.predict(torch.tensor(x[:, :1]).float())


@pytest.mark.parametrize("is_module", [True, False])
def test_live_encoder_round_trips_and_is_not_modified(uq, is_module):
    module = torch.nn.Linear(4, 2)
    weight, x = module.weight.clone(), np.eye(4, dtype=np.float32)
    encoder = module if is_module else torch.nn.Linear
    arguments = {} if is_module else {"in_features": 4, "out_features": 2}
    network, spec = create_network(
        parse_encoder(encoder, arguments),
        {"bias": True, "evidence": "exp", "prior": 1.0},
        Dataset("data", x, class_names=["a", "b"]),
        standardize=True,
    )
    torch.nn.init.ones_(network.encoder.weight)
    save_checkpoint("m.safetensors", network, spec, {})
    random_state = torch.get_rng_state()
    classifier, _ = load_checkpoint("m.safetensors", encoder)
    torch.testing.assert_close(
        copy.deepcopy(classifier)(torch.tensor(x)), network(torch.tensor(x)).exp()
    )
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.equal(module.weight, weight)
    assert module.training
    with pytest.raises(InputError, match=r"torch\.nn\.modules\.linear:Linear"):
        load_checkpoint("m.safetensors")
