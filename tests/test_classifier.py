"""`EDLClassifier`."""

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch import nn

from uqcli import InputError, edl


@pytest.mark.parametrize("prior", [1.0, 0.1])
@pytest.mark.parametrize(
    ("name", "activation"),
    [("exp", np.exp), ("softplus", special.softplus), ("relu", lambda z: z.clip(0))],
)
def test_prediction_matches_the_dirichlet_distribution(name, activation, prior, rng):
    z = 3 * rng.normal(size=(6, 5))
    model = edl.EDLClassifier(nn.Identity(), evidence=name, prior=prior)
    probabilities, uncertainty, beliefs = model.predict(torch.tensor(z))
    alpha = activation(z) + prior
    np.testing.assert_allclose(probabilities, [stats.dirichlet.mean(row) for row in alpha])
    np.testing.assert_allclose(uncertainty, 5 * prior / alpha.sum(-1))
    np.testing.assert_allclose(beliefs.sum(-1) + uncertainty, 1)


def test_predict_uses_eval_mode_and_restores_each_module():
    encoder = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2).eval(), nn.Dropout())
    model, x = edl.EDLClassifier(encoder, 7), torch.rand(3, 1, 5, 5)
    first = model.predict(x).probabilities
    assert first.shape == (3, 7)
    assert torch.equal(first, model.predict(x).probabilities)
    assert [layer.training for layer in encoder] == [True, False, True]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_large_logits_keep_their_probabilities_and_gradients(dtype):
    z = torch.tensor([[200.0, 202.0, 0.0]], dtype=dtype, requires_grad=True)
    model, softmax = edl.EDLClassifier(nn.Identity()), z.detach().float().softmax(-1)
    edl.type2_loss(model(z), torch.tensor([0])).backward()
    torch.testing.assert_close(model.predict(z).probabilities, softmax)
    torch.testing.assert_close(z.grad, (softmax - torch.tensor([1, 0, 0])).to(dtype))


def test_training_converges_under_mixed_precision(blobs):
    torch.manual_seed(0)
    x, y = torch.tensor(blobs[0]).float(), torch.tensor(blobs[1])
    model = edl.EDLClassifier(nn.Sequential(nn.Linear(4, 16), nn.ReLU()), 3, features=16)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(40):
        with torch.autocast("cpu", torch.bfloat16):
            evidence = model(x)
            loss = edl.cross_entropy_risk(evidence, y) + 0.01 * edl.kl_regulariser(evidence, y)
        optimizer.zero_grad()
        loss.mean().backward()
        optimizer.step()
    assert (model.predict(x).probabilities.argmax(-1) == y).float().mean() > 0.95


@pytest.mark.parametrize("setting", [{"evidence": "tanh"}, {"prior": 0}])
def test_invalid_setting_is_rejected(setting):
    with pytest.raises(ValueError, match="must be"):
        edl.EDLClassifier(nn.Identity(), **setting)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_predict_rejects_non_finite_input(value):
    model = edl.EDLClassifier(nn.Threshold(0, 0), evidence="relu")
    x = torch.tensor([[1.0, 2.0], [value, 2.0]])
    with pytest.raises(InputError, match="row 1"):
        model.predict(x)
    with pytest.raises(InputError, match="row 1"):
        model.predict(input=x)


@pytest.mark.parametrize("evidence", ["exp", "softplus", "relu"])
@pytest.mark.parametrize("weight", [torch.nan, torch.inf])
def test_predict_rejects_non_finite_evidence(evidence, weight):
    model = edl.EDLClassifier(nn.Identity(), 2, features=1, evidence=evidence)
    nn.init.constant_(model.head.weight, weight)
    with pytest.raises(InputError, match="evidence"):
        model.predict(torch.ones(3, 1))
    assert model.training


def test_predict_accepts_an_additive_attention_mask_and_an_empty_batch():
    model = edl.EDLClassifier(nn.TransformerEncoderLayer(4, 1, 4, batch_first=True))
    mask = nn.Transformer.generate_square_subsequent_mask(3)
    assert model.predict(torch.ones(2, 3, 4), src_mask=mask).uncertainty.shape == (2, 3)
    assert edl.EDLClassifier(nn.Identity()).predict(torch.ones(0, 2)).uncertainty.shape == (0,)
