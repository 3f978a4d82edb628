"""Live `torch.nn.Module`s on a `DataLoader`, and the torch state that the caller keeps."""

import copy
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from executors import requires_cuda
from reference import assert_exact, compute_scipy_bi
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import uqcli

pytestmark = pytest.mark.usefixtures("uq")
parametrize_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=requires_cuda)]
)


def create_network(seed):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3)
        network = nn.Sequential(*layers)
        network(torch.randn(32, 4))
    return network


def compute_logits(networks, x):
    with torch.no_grad():
        return torch.stack([copy.deepcopy(network).cpu().eval()(x) for network in networks])


def capture_global_state():
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    return (
        torch.get_rng_state().tolist(),
        [state.tolist() for state in torch.cuda.get_rng_state_all()],
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.get_float32_matmul_precision(),
        (cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32, matmul.allow_tf32),
    )


def capture_module_state(module):
    return (
        {name: (value.device, value.tolist()) for name, value in module.state_dict().items()},
        [(type(layer), layer.training, len(layer._forward_hooks)) for layer in module.modules()],
        [(parameter.requires_grad, parameter.grad) for parameter in module.parameters()],
    )


@pytest.fixture
def data(blobs):
    return torch.tensor(blobs[0], dtype=torch.float32), torch.tensor(blobs[1])


@pytest.fixture
def networks():
    return [create_network(seed) for seed in range(3)]


@parametrize_device
@pytest.mark.parametrize(
    "create_dataset",
    [
        pytest.param(lambda x, y: DataLoader(TensorDataset(x, y), 16), id="loader"),
        pytest.param(lambda x, y: TensorDataset(x, y), id="dataset"),
        pytest.param(lambda x, y: (x, y), id="tensors"),
        pytest.param(lambda x, y: (x.numpy().astype(float), y.numpy()), id="arrays"),
        pytest.param(lambda x, y: zip(x.split(7), y.split(7), strict=True), id="iterator"),
        pytest.param(lambda x, y: [{"x": x, "labels": y}], id="mappings"),
    ],
)
def test_evaluation_matches_precomputed_logits(networks, data, create_dataset, device):
    expected = uqcli.evaluate(compute_logits(networks, data[0]), data[1])
    actual = uqcli.evaluate([n.to(device) for n in networks], dataset=create_dataset(*data))
    assert actual.metrics == pytest.approx(expected.metrics, rel=1e-3)
    assert list(actual.rows) == list(expected.rows)
    np.testing.assert_allclose(actual.rows["bi"], expected.rows["bi"], rtol=1e-3, atol=1e-7)


@parametrize_device
@pytest.mark.parametrize("options", [{}, {"mc_dropout": 3, "threads": 3}])
def test_scoring_leaves_modules_and_global_state_unchanged(networks, data, options, device):
    networks[1][3].eval()
    expected = capture_global_state(), list(map(capture_module_state, networks))
    loader = DataLoader(TensorDataset(*data), 16, shuffle=True)
    uqcli.evaluate(networks, dataset=loader, ood=loader, device=device, **options)
    assert (capture_global_state(), list(map(capture_module_state, networks))) == expected


def test_state_is_restored_after_an_error(networks, data):
    expected = capture_global_state(), capture_module_state(networks[0])
    with pytest.raises(uqcli.InputError, match="failed on inputs of shape"):
        uqcli.score(networks[0], dataset=data[0][:, :3], mc_dropout=2, threads=3)
    assert (capture_global_state(), capture_module_state(networks[0])) == expected


@parametrize_device
def test_training_leaves_the_encoder_and_global_state_unchanged(data, device, tmp_path):
    encoder = create_network(0)[:-1]
    expected = capture_global_state(), capture_module_state(encoder)
    result = uqcli.train_evidential_model(
        DataLoader(TensorDataset(*data)), encoder=encoder, epochs=200, threads=3, device=device
    )
    assert (capture_global_state(), capture_module_state(encoder)) == expected
    assert result.report.metrics["accuracy"] > 0.9
    assert not result.checkpoint_paths
    assert not list(tmp_path.iterdir())


def test_trained_models_match_their_checkpoints(data, rng):
    result = uqcli.train_ensemble(data, "ensemble", member_count=2, epochs=2)
    x = rng.normal(size=(20, 4))
    expected = uqcli.score_ensemble(result.checkpoint_paths, dataset=x).rows["bi"]
    np.testing.assert_allclose(uqcli.score_ensemble(result.models, dataset=x).rows["bi"], expected)
    np.testing.assert_allclose(
        compute_scipy_bi(compute_logits(result.models, torch.tensor(x).float())),
        expected,
        rtol=1e-2,
    )


def test_evidential_module_is_scored_as_evidence(data):
    model = uqcli.edl.EDLClassifier(create_network(0), prior=0.5)
    rows = uqcli.score_evidence(model, dataset=data).rows
    np.testing.assert_allclose(rows["vacuity"], model.predict(data[0]).uncertainty, rtol=1e-5)


def test_divergence_and_saved_logits_of_modules(networks, data):
    z = compute_logits(networks, data[0])
    loader = DataLoader(TensorDataset(*data), 16)
    report = uqcli.score_divergence(networks[0], networks[1], dataset=loader)
    expected = uqcli.bregman_divergence(z[0], z[1])
    np.testing.assert_allclose(report.rows["divergence"], expected, rtol=1e-3, atol=1e-7)
    report = uqcli.save_logits(networks, loader, "z.npz")
    with np.load("z.npz") as saved:
        np.testing.assert_allclose(saved["logits"], z, atol=1e-5)
        np.testing.assert_array_equal(saved["labels"], data[1])
    accuracies = (z.argmax(-1) == data[1]).double().mean(1)
    assert report.metrics["member_accuracy"] == pytest.approx(accuracies.tolist())


def test_batches_of_different_lengths_are_scored_without_their_padding(rng):
    models = [nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9)) for _ in range(2)]
    batches, expected = [], []
    for length in (3, 7, 5):
        tokens = torch.tensor(rng.integers(9, size=(2, length)))
        labels = torch.where(torch.arange(length) < torch.tensor([[length], [2]]), tokens, -100)
        batches.append({"input_ids": tokens, "labels": labels})
        bi = compute_scipy_bi(compute_logits(models, tokens))
        expected += [bi[0], bi[1, :2]]
    rows = uqcli.score_ensemble(models, dataset=batches).rows
    assert_exact(rows["bi"], np.concatenate(expected))
    assert rows["row"][:7].tolist() == [0, 1, 2, 7, 8, 14, 15]
    rows = uqcli.score_ensemble(models, dataset=batches, reduce="mean").rows
    assert_exact(rows["bi"], np.array([values.mean() for values in expected]))


def test_multi_hot_labels_are_used_with_models(networks, data, rng, uq, save_arrays):
    labels = rng.integers(2, size=(150, 3))
    expected = uqcli.evaluate(compute_logits(networks[:1], data[0])[0], labels, multilabel=True)
    actual = uqcli.evaluate(networks[0], dataset=(data[0], labels), multilabel=True)
    assert actual.metrics == pytest.approx(expected.metrics, rel=1e-3, nan_ok=True)
    torch.save(networks[0].state_dict(), "model.pt")
    save_arrays("data.npz", x=data[0], y=labels)
    actual = uqcli.evaluate(
        "model.pt", dataset="data.npz", model=lambda: create_network(9), multilabel=True
    )
    assert actual.metrics == pytest.approx(expected.metrics, rel=1e-3, nan_ok=True)


def test_invalid_combinations_are_rejected(networks, data):
    for arguments, message in (
        ({}, "needs data to run on"),
        ({"dataset": iter([])}, "yields no batch"),
        ({"dataset": [(data[0], data[1], data[1])]}, "which part of a batch"),
        ({"dataset": data, "split": "test"}, "`split`"),
        ({"dataset": data, "scheduler": "tcp://127.0.0.1:1"}, "needs the paths"),
    ):
        with pytest.raises(uqcli.InputError, match=message):
            uqcli.score(networks, **arguments)


PRECISION_SCRIPT = """
import torch, uqcli
from uqcli.runtime.torch_state import use_deterministic_kernels, use_full_precision
backends = torch.backends
operations = backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul
{setting}
expected = [operation.fp32_precision for operation in operations]
with use_deterministic_kernels(), use_full_precision("cuda:0"), use_full_precision("cpu"):
    assert [operation.fp32_precision for operation in operations] == ["ieee"] * 3
    if "fp32_precision" not in {setting!r}:
        with backends.cudnn.flags(enabled=False, allow_tf32=False):
            assert not backends.cuda.matmul.allow_tf32
assert [operation.fp32_precision for operation in operations] == expected
if torch.cuda.is_available():
    model, x = torch.nn.Linear(512, 64), torch.randn(256, 512)
    z = torch.nn.functional.linear(x.double(), *(p.double() for p in model.parameters()))
    actual = uqcli.score(model, dataset=x, device="cuda").rows["energy"]
    assert abs(actual + z.logsumexp(-1).detach().numpy()).max() < 5e-6
"""


@pytest.mark.parametrize(
    "setting",
    ["torch.set_float32_matmul_precision('high')", "backends.cudnn.conv.fp32_precision = 'tf32'"],
)
def test_tf32_is_disabled_whichever_api_enabled_it(setting):
    command = [sys.executable, "-c", PRECISION_SCRIPT.format(setting=setting)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def create_loader(*tensors, batch_size=16, **options):
    return DataLoader(TensorDataset(*tensors), batch_size, **options)


def test_training_rows_are_left_out_of_every_form_of_batches(rng):
    x, y = torch.tensor(rng.normal(size=(150, 20))).float(), torch.tensor(rng.integers(3, size=150))
    models, _, report = uqcli.train_ensemble(create_loader(x, y), member_count=1, epochs=40)
    loader = create_loader(x, y)
    for dataset in (create_loader(x, y, shuffle=True), loader.dataset, list(loader), iter(loader)):
        actual = uqcli.evaluate(models, dataset=dataset)
        assert actual.metrics["accuracy"] == pytest.approx(report.metrics["accuracy"])
        assert actual.rows["held_out"].sum() == 30
    long_stream = iter(create_loader(x.repeat(5, 1) + 1))
    assert len(uqcli.score(models, dataset=long_stream).rows["row"]) == 750


def test_integer_labels_are_matched_to_numeric_class_names(data):
    x, y = data[0][:, :3] - 1, data[0][:, :3].argmax(1)
    for labels, classes in ((2 - y, [2, 1, 0]), (y + 1, [1, 2, 3])):
        loader = create_loader(x, labels, batch_size=1)
        assert uqcli.score(nn.Identity(), dataset=loader, classes=classes).metrics["accuracy"] == 1
    assert uqcli.score(nn.Identity(), y, dataset=x).metrics["accuracy"] == 1


def test_offset_and_conflicting_labels_are_rejected(data):
    x, y = data[0] - 1, data[0][:, :3].argmax(1)
    for dataset, options in ((create_loader(x, y + 1), {}), ((x, y + 1), {"normalize": "none"})):
        with pytest.raises(uqcli.InputError, match="seem to count from 1"):
            uqcli.evaluate(nn.Identity(), dataset=dataset, **options)
    with pytest.raises(uqcli.InputError, match="label, target of a batch"):
        uqcli.evaluate(nn.Identity(), dataset=[{"x": x, "label": y, "target": 2 - y}])


class OffsetNetwork(nn.Module):
    def forward(self, x, offset=0):
        return x + offset


class KeywordNetwork(nn.Module):
    def forward(self, x, **entries):
        return x + entries["offset"]


@pytest.mark.parametrize(
    "create_model", [OffsetNetwork, KeywordNetwork, lambda: nn.DataParallel(OffsetNetwork())]
)
def test_further_entries_of_a_batch_reach_the_model(data, create_model):
    x, y = data
    batch = {"x": x, "offset": 50 * torch.eye(4)[3 - y], "index": y, "y": 3 - y}
    assert uqcli.score(create_model(), dataset=[batch]).metrics["accuracy"] == 1


@pytest.mark.parametrize("label_shape", [(6, 5, 5), (6, 1, 5, 5)])
@pytest.mark.parametrize("is_streamed", [True, False])
def test_segmentation_ignore_index_excludes_pixels(rng, label_shape, is_streamed):
    x = torch.tensor(rng.normal(size=(6, 3, 5, 5))).float()
    labels = x.argmax(1).to(torch.uint8)
    labels[0] = 255
    data = x, labels.reshape(label_shape)
    dataset = create_loader(*data, batch_size=1) if is_streamed else data
    report = uqcli.score(nn.Identity(), dataset=dataset, axes="row,class,row,row", normalize="none")
    assert (len(report.rows["row"]), report.metrics["accuracy"]) == (125, 1)


def test_kind_of_a_binary_model_is_inferred_across_batches():
    x = torch.tensor([[0.5], [-2.0], [3.0]])
    report = uqcli.score(nn.Identity(), dataset=create_loader(x, batch_size=1))
    np.testing.assert_allclose(report.rows["confidence"], x.abs().sigmoid()[:, 0], rtol=1e-6)


def test_module_that_a_factory_returns_is_copied(networks, data):
    expected = capture_module_state(networks[0])
    result = uqcli.train_ensemble(data, member_count=2, epochs=1, encoder=lambda: networks[0])
    assert not {*result.models[0].parameters()} & {*result.models[1].parameters()}
    torch.save(networks[1].state_dict(), "model.pt")
    uqcli.score("model.pt", dataset=data, model=lambda: networks[0])
    assert capture_module_state(networks[0]) == expected


def test_ood_table_is_matched_by_column_name(networks, data):
    frame = pd.DataFrame(data[0].numpy(), columns=list("abcd"))
    report = uqcli.evaluate(networks, dataset=frame, ood=frame[list("dcba")])
    assert report.metrics["scores.bi.ood_auroc"] == 0.5


def test_list_of_single_row_batches_is_rejected_but_dropout_passes_are_not(data, rng):
    with pytest.raises(uqcli.InputError, match="Concatenate batches"):
        uqcli.score(list(data[0].split(1)))
    passes = [np.array([[2.0, 0, 0]]) + rng.normal(size=(1, 3)) for _ in range(50)]
    assert uqcli.score(passes).data.input["members"] == 50
