"""External checkpoints on a dataset, compared with the same models in plain PyTorch."""

import argparse
import os
import shutil
import subprocess
import sys
import types
from collections import defaultdict
from datetime import datetime
from pathlib import Path, PosixPath

import networks
import numpy as np
import pytest
import torch
from executors import requires_cuda
from networks import build_convnet, build_eval_model
from PIL import Image
from reference import compute_scipy_bi, compute_scipy_divergence
from safetensors.numpy import load_file
from safetensors.torch import save_file, save_model
from test_process import measure_peak_private_bytes, requires_linux

from uqcli.inference.folding import optimize_for_inference
from uqcli.inference.sampling import Sampling
from uqcli.models.resnet import CifarResNet

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
DATA_OPTIONS = "--dataset d.npz --normalize imagenet"
CONVNET_OPTIONS = f"--model networks.py:build_convnet {DATA_OPTIONS}"


@pytest.fixture(autouse=True)
def x(uq, save_arrays, rng):
    """The normalized images of d.npz."""
    shutil.copy(networks.__file__, "networks.py")
    pixels = rng.integers(256, size=(23, 8, 8, 3), dtype=np.uint8)
    save_arrays("d.npz", x=pixels, y=np.arange(23) % 3)
    return normalize_pixels(pixels)


def normalize_pixels(pixels):
    return torch.tensor((pixels / 255 - MEAN) / STD).float().permute(0, 3, 1, 2).contiguous()


def save_models(factory, *names, **arguments):
    models = [build_eval_model(factory, seed, **arguments) for seed in range(len(names))]
    for name, model in zip(names, models, strict=True):
        torch.save(model.state_dict(), name)
    return models


def compute_outputs(uq, command):
    uq.get_report(f"logits {command} -o z.safetensors")
    stored = load_file("z.safetensors")
    return stored.get("logits", stored.get("probs"))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
@pytest.mark.parametrize("batches", ["", "--batch-size 1", "--batch-size 5"])
def test_scores_match_a_reference_loop(uq, x, batches, device, monkeypatch):
    monkeypatch.setattr("uqcli.inference.runner._CPU_BATCH_VALUE_COUNT", 500)
    z = np.stack([model(x) for model in save_models(build_convnet, "a.pt", "b.pt", "c.pt")])
    options = f"{CONVNET_OPTIONS} {batches} --device {device}"
    assert_close(compute_outputs(uq, f"a.pt b.pt c.pt {options}"), z)
    assert_close(uq.get_rows(f"bi a.pt b.pt c.pt {options}")["bi"], compute_scipy_bi(z))
    assert_close(
        uq.get_rows(f"divergence a.pt c.pt {options}")["divergence"],
        compute_scipy_divergence(*z[::2]),
    )


@pytest.mark.parametrize("name", ["z.safetensors", "z.npz", "z.npy"])
def test_saved_logits_match_their_checkpoints(uq, x, name):
    z = np.stack([model(x) for model in save_models(build_convnet, "a.pt", "b.pt")])
    report = uq.get_report(f"logits a.pt b.pt {CONVNET_OPTIONS} -o {name}")
    assert (
        report["metrics"]["member_accuracy"] == (z.argmax(-1) == np.arange(23) % 3).mean(1).tolist()
    )
    assert (
        uq.get_report("bi", name)["metrics"]
        == uq.get_report(f"bi a.pt b.pt {CONVNET_OPTIONS}")["metrics"]
    )
    if name != "z.npy":
        labels = (load_file if "safe" in name else np.load)(name)["labels"]
        np.testing.assert_array_equal(labels, np.arange(23) % 3)


def add_prefix(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


@pytest.fixture
def attribute_dict(monkeypatch):
    """Lightning's class for hyperparameters, under its name."""
    name = "lightning_fabric.utilities.data"
    dict_class = type("AttributeDict", (dict,), {"__module__": name})
    for module in (name, "lightning_fabric"):
        monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(AttributeDict=dict_class))
    return dict_class


def test_common_checkpoint_layouts_are_loaded(uq, x, attribute_dict):
    model = build_eval_model(build_convnet, 0)
    w = model.state_dict()
    optimizer = torch.optim.SGD(build_eval_model(build_convnet, 1).parameters()).state_dict()
    metadata = {"best": np.float64(0.9), "args": argparse.Namespace(lr=0.1, out=PosixPath("a"))}
    files = {
        "bare.pt": w,
        "parallel.pth.tar": {
            "state_dict": add_prefix("module.", w),
            "optimizer": optimizer,
            **metadata,
        },
        "lightning.ckpt": {
            "state_dict": add_prefix("model._orig_mod.", w),
            "hyper_parameters": attribute_dict(a=1),
        },
        "compiled.pth": {
            "model": add_prefix("_orig_mod.module.model.", w),
            "step": torch.tensor(3),
        },
        "only.bin": {"backbone": w, "epoch": 3},
        "history.pt": {
            "model": w,
            "torch": torch.__version__,
            "day": datetime.now(),
            "history": defaultdict(list, loss=[1.0]),
        },
        "averaged.pt": torch.optim.swa_utils.AveragedModel(model).state_dict(),
        "old.pt": {name: tensor.double() for name, tensor in w.items() if "tracked" not in name},
    }
    for name, content in files.items():
        torch.save(content, name)
    torch.save(w, "legacy.th", _use_new_zipfile_serialization=False)
    save_file(w, "plain.safetensors")
    names = [*files, "legacy.th", "plain.safetensors"]
    assert_close(
        compute_outputs(uq, f"{' '.join(names)} {CONVNET_OPTIONS}"),
        np.stack([model(x)] * len(names)),
    )


def test_key_selects_weights_within_a_file(uq, x):
    base, averaged = build_eval_model(build_convnet, 0), build_eval_model(build_convnet, 1)
    both = add_prefix("net.", base.state_dict()) | add_prefix("ema.", averaged.state_dict())
    torch.save({"state_dict": both}, "a.ckpt")
    assert "--key" in uq.get_error(f"logits a.ckpt {CONVNET_OPTIONS} -o z.npy")
    rows = uq.get_rows(f"divergence a.ckpt a.ckpt --key net --key state_dict.ema {CONVNET_OPTIONS}")
    assert_close(rows["divergence"], compute_scipy_divergence(base(x), averaged(x)))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: w.pop("0.bias"), "1 key missing (0.bias)"),
        (lambda w: w.update(extra=torch.ones(1)), "1 key unexpected (extra)"),
        (lambda w: w.update({"6.bias": torch.ones(9)}), "6.bias (9,) for (3,)"),
        (lambda w: w["6.bias"].fill_(torch.nan), "b.pt gives NaN or +inf for row 0"),
        (lambda w: w.clear(), "Cannot find weights"),
    ],
)
def test_mismatched_weights_are_rejected(uq, edit, message):
    weights = save_models(build_convnet, "a.pt")[0].state_dict()
    edit(weights)
    torch.save(weights, "b.pt")
    assert message in uq.get_error(f"bi a.pt b.pt {CONVNET_OPTIONS}")


def test_loading_runs_no_code(uq):
    class PicklePayload:
        def __reduce__(self):
            return os.mkdir, ("executed",)

    model = build_eval_model(build_convnet, 0)
    for content in (model, {"state_dict": model.state_dict(), "hook": PicklePayload()}):
        torch.save(content, "a.pt")
        assert "torch.save(model.state_dict()" in uq.get_error(f"bi a.pt --tta 2 {CONVNET_OPTIONS}")
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bi a.pt b.pt --dataset d.npz --model networks.py:build_convnet", "--normalize"),
        (f"bi a.pt b.pt {DATA_OPTIONS}", "Pass --model"),
        (f"bi a.pt b.pt {DATA_OPTIONS} --model resnet20", "missing (conv1.weight"),
        (f"bi a.pt {CONVNET_OPTIONS}", "only one member"),
        (f"bi a.pt ./a.pt {CONVNET_OPTIONS}", "given twice"),
        (f"bi a.pt b.pt {CONVNET_OPTIONS} --normalize 1,2/3", "neither a known name"),
        (f"bi a.pt b.pt {CONVNET_OPTIONS} --normalize 0,0/1,1", "2 channels"),
        (f"bi a.pt b.pt {CONVNET_OPTIONS} --crop 9", "too small for the crop"),
        (f"bi a.pt b.pt {CONVNET_OPTIONS} --resize big", "is not a size"),
        (f"bi a.pt b.pt {CONVNET_OPTIONS} --mc-dropout 2", "no dropout layers"),
        (f"bi a.pt b.pt {CONVNET_OPTIONS} -o d.npz", "is an input"),
        (f"bi a.pt b.pt {CONVNET_OPTIONS} --dataset floats.npy", "pixels up to 1"),
        (f"bi a.pt b.pt {CONVNET_OPTIONS} --dataset digits --normalize none", "shape (1, 8, 8)"),
        (f"logits a.pt {CONVNET_OPTIONS} -o d.npz", "is an input"),
        (f"logits a.pt {CONVNET_OPTIONS} -o z.csv", ".safetensors, .npz, .npy"),
        ("logits a.pt -o z.npy", "--dataset is missing"),
        (
            f"bi a.pt b.pt {DATA_OPTIONS} --model networks.py:exit_like_script",
            "exited (give --data)",
        ),
        (f"logits a.pt {CONVNET_OPTIONS} --kind evidence -o z.npy", "some are negative"),
        (f"bi a.pt b.pt {DATA_OPTIONS} --model networks:build_cached_convnet", "same layers twice"),
        (f"bi . {CONVNET_OPTIONS}", "is a directory"),
        ("bi a.pt b.pt --tta 3", "only with --dataset"),
        ("bi a.pt b.pt", "pass --dataset"),
    ],
)
def test_invalid_usage_is_rejected(uq, save_arrays, command, message):
    save_models(build_convnet, "a.pt", "b.pt")
    save_arrays("floats.npy", np.full((2, 8, 8, 3), 200.0))
    assert message in uq.get_error(command)


def test_members_may_have_different_architectures(uq, x):
    first, second = save_models(networks.UnfoldableNet, "a.pt") + save_models(
        CifarResNet, "b.pt", depth=20, class_count=3
    )
    command = f"a.pt b.pt a2.pt {DATA_OPTIONS}"
    command += " --model networks.py:UnfoldableNet --model resnet20 --model networks:UnfoldableNet"
    shutil.copy("a.pt", "a2.pt")
    expected = first(x.clone())[0]
    assert_close(
        compute_outputs(uq, f"{command} --batch-size 11"), np.stack([expected, second(x), expected])
    )


def test_batch_norm_is_folded_only_if_equivalent(x):
    def count_norms(model):
        optimized = optimize_for_inference(model, lambda item: item(x.clone())[0])
        return sum(isinstance(layer, torch.nn.BatchNorm2d) for layer in optimized.modules())

    assert count_norms(build_eval_model(CifarResNet, 0, depth=20)) == 0
    assert count_norms(build_eval_model(networks.build_dropout_before_norm, 0)) == 1
    saturated = build_eval_model(networks.UnfoldableNet, 0)
    saturated.model.weight.zero_()
    assert count_norms(saturated) == 1


@pytest.mark.parametrize("factory", [networks.ProbabilityModel, networks.build_binary_model])
def test_probability_and_single_column_outputs_are_scored(uq, save_arrays, blobs, factory):
    features = torch.tensor(blobs[0]).float()
    first, second = (model(features) for model in save_models(factory, "a.pt", "b.pt"))
    if factory is networks.build_binary_model:
        z = [np.c_[np.zeros(150), item] for item in (first, second)]
    else:
        z = [item["logits"].log() for item in (first, second)]
    command = f"a.pt b.pt --model networks.py:{factory.__name__} --dataset x.npy"
    save_arrays("x.npy", blobs[0])
    assert_close(uq.get_rows(f"bi {command}")["bi"], compute_scipy_bi(z))
    compute_outputs(uq, command)
    assert_close(uq.get_rows("bi z.safetensors")["bi"], compute_scipy_bi(z))
    assert "holds none" in uq.get_error(f"bi {command} --tta 2")


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (networks.UnusedDropoutModel, "no dropout layers"),
        (networks.build_batch_statistics_model, "by each batch"),
    ],
)
def test_unused_dropout_and_batch_statistics_are_rejected(uq, save_arrays, blobs, factory, message):
    save_models(factory, "a.pt")
    command = f"bi a.pt --model networks.py:{factory.__name__} --mc-dropout 2 --dataset"
    assert message in uq.get_error(command, save_arrays("x.npy", blobs[0]))


def test_token_ids_with_tied_weights_and_an_attention_mask_are_scored(uq, save_arrays, rng):
    model, ids = build_eval_model(networks.LanguageModel, 0), rng.integers(11, size=(3, 6))
    mask = (np.arange(6) < np.array([[6], [2], [4]])).astype(int)
    save_model(model, "lm.safetensors")
    save_arrays("t.npz", input_ids=ids, attention_mask=mask, labels=ids)
    command = "lm.safetensors --model networks.py:LanguageModel --dataset t.npz"
    assert_close(compute_outputs(uq, command), model(torch.tensor(ids), torch.tensor(mask)).logits)
    np.testing.assert_array_equal(load_file("z.safetensors")["labels"], ids)
    assert "only one member" in uq.get_error("bi z.safetensors")
    report = uq.get_report(f"bi {command} --mc-dropout 4")
    assert (report["input"]["members"], report["input"]["row_shape"]) == (4, [3, 6])
    assert report["metrics"]["bi"]["min"] > 0
    assert mask[*report["top"][0]["index"]]
    rows = uq.get_rows(f"bi {command} --mc-dropout 4")
    np.testing.assert_array_equal(rows["row"], np.flatnonzero(mask))
    assert_close(
        rows["bi"], compute_scipy_bi(compute_outputs(uq, f"{command} --mc-dropout 4"))[mask == 1]
    )


def test_time_series_keep_their_shape_and_model_output_is_redirected(uq, save_arrays, rng):
    series = rng.normal(size=(4, 2, 5)).astype(np.float32)
    (model,) = save_models(networks.build_series_model, "a.pt")
    command = (
        f"a.pt --model networks.py:build_series_model --dataset {save_arrays('s.npy', series)}"
    )
    assert_close(compute_outputs(uq, command), model(torch.tensor(series)))


def test_same_named_modules_are_imported_per_directory(uq):
    save_models(build_convnet, "a.pt")
    for directory, activation in (("old", "ReLU"), ("new", "Tanh")):
        os.mkdir(directory), shutil.copy("a.pt", directory)
        Path(directory, "layers.py").write_text(
            Path("networks.py").read_text().replace("ReLU", activation)
        )
        Path(directory, "model.py").write_text("from layers import build_convnet")
    command = "divergence old/a.pt new/a.pt --model old/model.py:build_convnet"
    command += " --model new/model.py:build_convnet"
    assert uq.get_report(f"{command} {DATA_OPTIONS}")["metrics"]["divergence"]["min"] > 0


def test_ambiguously_ordered_class_directories_give_no_labels(uq):
    save_models(build_convnet, "a.pt", classes=11)
    for number in range(11):
        os.makedirs(f"set/{number}")
        Image.new("L", (8, 8)).save(f"set/{number}/a.png")
    command = "logits a.pt --model networks.py:build_convnet --model-arg classes=11 --dataset set"
    command += " --normalize none -o z.npz"
    assert "10 before 2" in uq(command).stdout
    with np.load("z.npz") as stored:
        assert list(stored) == ["logits"]


def test_segmentation_requires_axes(uq, x):
    z = np.stack(
        [model(x).movedim(1, -1) for model in save_models(networks.build_segmenter, "a.pt", "b.pt")]
    )
    command = f"a.pt b.pt --model networks.py:build_segmenter {DATA_OPTIONS}"
    assert "per pixel" in uq.get_error(f"bi {command} --axes row,class,row,row --tta 2")
    assert "row,class,row,row" in uq.get_error(f"bi {command}")
    assert_close(
        uq.get_rows(f"bi {command} --axes row,class,row,row")["bi"], compute_scipy_bi(z).ravel()
    )
    assert_close(compute_outputs(uq, f"{command} --axes row,class,row,row"), z)


@pytest.mark.parametrize("sampling", ["--mc-dropout 3", "--tta 3", "--tta 2 --mc-dropout 2"])
def test_sampled_members_depend_only_on_the_seed(uq, sampling):
    save_models(build_convnet, "a.pt", dropout=0.3)
    command = f"a.pt {CONVNET_OPTIONS} --model-arg dropout=0.3 {sampling}"
    first = compute_outputs(uq, command)
    assert len({member.tobytes() for member in first}) == len(first) > 2
    assert_close(compute_outputs(uq, f"{command} --batch-size 4"), first)
    assert not np.allclose(compute_outputs(uq, f"{command} --seed 1")[-1], first[-1])


def test_mc_dropout_enables_only_dropout_layers(uq, x):
    (model,) = save_models(build_convnet, "a.pt", dropout=0.1)
    z = compute_outputs(uq, f"a.pt {CONVNET_OPTIONS} --model-arg dropout=0.1 --mc-dropout 300")
    # Every layer after the dropout is linear, so the mean is the output of eval mode.
    standard_errors = z.std(0) / np.sqrt(len(z))
    assert (abs(z.mean(0) - model(x).numpy()) < 5 * standard_errors).all()


def test_mc_dropout_restores_layer_modes_and_the_attention_fast_path(monkeypatch):
    monkeypatch.setattr(torch.backends.mha, "_is_fastpath_enabled", False)
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Dropout().eval())
    with Sampling(dropout_pass_count=2).enable_dropout(model):
        assert [layer.training for layer in model] == [True, True]
    assert [layer.training for layer in model] == [True, False]
    assert not torch.backends.mha.get_fastpath_enabled()


def test_tta_views_are_the_image_and_large_crops():
    horizontal, vertical = np.meshgrid(*[(np.arange(40) + 0.5) / 40] * 2)
    ramps = torch.tensor(np.stack([horizontal, vertical, horizontal])[None]).float()

    def create_views(**options):
        views = [
            Sampling(view_count=60, **options).create_view(ramps, index, 0) for index in range(60)
        ]
        return torch.cat(views).movedim(1, -1).numpy()

    views = create_views()
    assert_close(views[0, ..., 0], horizontal)
    width = (views[1:, 0, 30, 0] - views[1:, 0, 10, 0]) * 2
    height = (views[1:, 30, 0, 1] - views[1:, 10, 0, 1]) * 2
    assert 15 < (width < 0).sum() < 45
    assert 0.8 <= (abs(width) * height).min() < 0.83 < 0.95 < (abs(width) * height).max() <= 1.001
    assert 0.899 < (abs(width) / height).min() < (abs(width) / height).max() < 1.101
    assert (np.diff(create_views(flip=False)[..., 0], axis=-1) >= 0).all()


def test_image_directory_is_resized_cropped_and_labeled(uq, rng):
    (model,) = save_models(build_convnet, "a.pt")
    expected = []
    for name, size, resized, box in [
        ("ant/a.png", (30, 20), (18, 12), (5, 2, 13, 10)),
        ("bee/b.png", (20, 31), (12, 18), (2, 5, 10, 13)),
        ("cat/c.png", (6, 6), (12, 12), (2, 2, 10, 10)),
    ]:
        image = Image.fromarray(rng.integers(256, size=(*size[::-1], 3), dtype=np.uint8))
        image = image.convert("L") if "ant" in name else image
        Path("set", name).parent.mkdir(parents=True)
        image.save(Path("set", name))
        expected.append(
            np.asarray(image.convert("RGB").resize(resized, Image.Resampling.BICUBIC).crop(box))
        )
    command = f"a.pt {CONVNET_OPTIONS} --dataset set"
    assert "set/bee/b.png has (3, 31, 20)" in uq.get_error(f"logits {command} -o z.npy")
    assert not Path("z.npy").exists()
    command += " --resize 12 --crop 8 --interpolation bicubic"
    assert_close(
        compute_outputs(uq, f"{command} --limit 2"), model(normalize_pixels(np.stack(expected[:2])))
    )
    assert load_file("z.safetensors")["labels"].tolist() == [0, 1]
    assert uq.get_rows(f"bi {command} --tta 2")["id"].tolist() == [
        "ant/a.png",
        "bee/b.png",
        "cat/c.png",
    ]

    shutil.copytree("set", "data/ImageNet-C/fog/3")
    assert_close(
        compute_outputs(uq, f"{command} --dataset imagenet-c/fog/3"),
        model(normalize_pixels(np.stack(expected))),
    )
    shutil.rmtree("set/ant")
    assert "No labels are saved" in uq(f"logits {command} -o z.safetensors").stdout


def test_cifar10_c_severity_is_selected(uq, save_arrays, rng):
    (model,) = save_models(build_convnet, "a.pt", classes=10)
    command = f"a.pt {CONVNET_OPTIONS} --model-arg classes=10 --dataset cifar10-c"
    assert "zenodo" in uq.get_error(f"logits {command}/fog/5 -o z.npy")
    pixels = rng.integers(256, size=(15, 32, 32, 3), dtype=np.uint8)
    os.makedirs("data/CIFAR-10-C")
    (
        save_arrays("data/CIFAR-10-C/fog.npy", pixels),
        save_arrays("data/CIFAR-10-C/labels.npy", np.arange(15) % 10),
    )
    assert_close(compute_outputs(uq, f"{command}/fog/4"), model(normalize_pixels(pixels[9:12])))
    assert load_file("z.safetensors")["labels"].tolist() == [9, 0, 1]
    assert "Use one of: fog" in uq.get_error(f"logits {command}/snow/4 -o z.npy")
    assert "from 1 to 5" in uq.get_error(f"logits {command}/fog/6 -o z.npy")


@requires_linux
def test_inputs_and_outputs_are_streamed(uq):
    save_models(networks.build_segmenter, "a.pt", "b.pt")
    np.lib.format.open_memmap("big.npy", "w+", np.uint8, (4000, 3, 64, 64)).flush()
    command = "logits a.pt b.pt --model networks.py:build_segmenter --dataset big.npy"
    command += " --normalize imagenet"
    command += " --axes row,class,row,row --kind logits -o z.npy"
    with subprocess.Popen([sys.executable, "-m", "uqcli", *command.split()]) as process:
        peak = measure_peak_private_bytes(process)
    assert process.returncode == 0
    assert peak < 500e6 < 650e6 < os.path.getsize("z.npy")
    os.remove("z.npy")


def test_published_resnets_reproduce_their_logits(uq, published_directory):
    data = published_directory.parent
    files = " ".join(map(str, sorted(data.glob("cifar10-resnets/*.th"))))
    models = " ".join(f"--model resnet{depth}" for depth in (20, 32, 44, 56))
    command = f"{files} {models} --dataset {data}/cifar10-test/images.npy"
    command += " --normalize imagenet --limit 200"
    expected = load_file(published_directory / "cifar10_four_resnets.safetensors")["logits"][
        :, :200
    ]
    np.testing.assert_allclose(compute_outputs(uq, command), expected, atol=1e-3)
