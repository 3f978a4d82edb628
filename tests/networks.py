"""Small external models, for `--model networks.py:NAME`."""

from functools import cache
from types import SimpleNamespace

import torch
from torch import nn


def build_convnet(width=4, dropout=0.0, classes=3):
    return nn.Sequential(
        *(nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.Dropout(dropout)),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * width, classes)),
    )


class UnfoldableNet(nn.Module):
    """Batch-norm folding and channels-last would break it, and it mutates its input."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.model = nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.Linear(72, 3)

    def forward(self, x):
        y = self.conv(x.mul_(2))
        return self.model((self.norm(y) + y).view(len(x), -1)).squeeze(), "something else"


def build_dropout_before_norm():
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.Dropout(), nn.BatchNorm2d(2))


def build_series_model():
    print("=> creating model")
    return nn.Sequential(nn.Conv1d(2, 3, 5), nn.Flatten())


build_cached_convnet = cache(build_convnet)


def exit_like_script():
    raise SystemExit("give --data")


class ProbabilityModel(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, x):
        return {"logits": super().forward(x).softmax(-1)}


class UnusedDropoutModel(ProbabilityModel):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout()


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.output = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.output.weight = self.embedding.weight

    def forward(self, ids, attention_mask=None):
        padding = None if attention_mask is None else attention_mask == 0
        hidden = self.layer(self.embedding(ids), src_key_padding_mask=padding)
        return SimpleNamespace(logits=self.output(hidden))


def build_segmenter():
    return nn.Conv2d(3, 5, 1)


def build_binary_model():
    return nn.Sequential(nn.Linear(4, 1), nn.Flatten(0))


def build_batch_statistics_model():
    return nn.BatchNorm1d(4, track_running_stats=False)


def build_eval_model(factory, seed, **arguments):
    """Build a model in eval mode, with non-trivial batch-norm statistics."""
    torch.manual_seed(seed)
    model = factory(**arguments).eval().requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_(), layer.running_var.uniform_(0.5, 2)
    return model
