"""Ensemble members sampled from one model: MC dropout and test-time augmentation."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.backends import mha

from uqcli.datasets.augmentation import CROP_SAMPLE_COUNT, crop_images
from uqcli.errors import InputError

_DROPOUT_LAYERS = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
    *(nn.AlphaDropout, nn.FeatureAlphaDropout),
)
_PHILOX_BLOCK_SIZE = 4


class Sampling(NamedTuple):
    """Each augmented view is run with each dropout pass."""

    dropout_pass_count: int = 0
    view_count: int = 0
    flip: bool | None = None
    """None flips color images only, because a flip changes the class of a digit or letter."""
    seed: int = 0

    @property
    def member_count(self) -> int:
        return max(1, self.dropout_pass_count) * max(1, self.view_count)

    def create_view(self, images: Tensor, view_index: int, first_row_index: int) -> Tensor:
        """Return an augmented view, determined by the seed and row index. View 0 is `images`."""
        if not view_index:
            return images
        bit_generator = np.random.Philox(key=[self.seed, view_index])
        bit_generator.advance(first_row_index * CROP_SAMPLE_COUNT // _PHILOX_BLOCK_SIZE)
        samples = np.random.Generator(bit_generator).random((len(images), CROP_SAMPLE_COUNT))
        flip = images.shape[1] > 1 if self.flip is None else self.flip
        # The coordinates of the pixels need more precision than bfloat16 has.
        pixels = images.to(torch.promote_types(images.dtype, torch.float32))
        return crop_images(pixels, torch.from_numpy(samples).to(pixels), flip=flip).to(images.dtype)

    @contextmanager
    def enable_dropout(self, model: nn.Module, *spawn_key: int) -> Iterator[None]:
        """Temporarily enable only the dropout layers, seeded by the seed and `spawn_key`."""
        with ExitStack() as stack:
            if self.dropout_pass_count and (layers := find_dropout_layers(model)):
                seed = derive_seed(self.seed, *spawn_key)
                torch.default_generator.manual_seed(seed)
                if torch.cuda.is_initialized():
                    torch.cuda.manual_seed_all(seed)
                # In eval mode, the fast path of torch's transformer layers skips their dropout.
                stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
                mha.set_fastpath_enabled(False)
                for layer in layers:
                    stack.callback(layer.train, layer.training)
                    layer.train()
            yield


def validate_dropout(name: str, network: nn.Module, run_network: Callable[[], object]) -> None:
    """Reject a network in which `run_network` calls no dropout layer."""
    calls = []
    with ExitStack() as hooks, Sampling(dropout_pass_count=1).enable_dropout(network):
        for layer in find_dropout_layers(network):
            hooks.enter_context(layer.register_forward_hook(lambda *_: calls.append(True)))
        run_network()
    if not calls:
        raise InputError(
            f"{name} uses no dropout layers for --mc-dropout to enable.",
            "Use --tta, or a model with torch.nn.Dropout modules at a rate above 0. The "
            "built-in cnn and mlp get them from --model-arg 'dropout=0.2' in training.",
        )


def find_dropout_layers(model: nn.Module) -> list[nn.Module]:
    """Return the dropout layers that have a rate above 0."""
    return [layer for layer in model.modules() if isinstance(layer, _DROPOUT_LAYERS) and layer.p]


def derive_seed(seed: int, *spawn_key: int) -> int:
    """Derive an independent seed. With `seed + index`, different runs would share streams."""
    return int(np.random.SeedSequence(seed, spawn_key=spawn_key).generate_state(1)[0])
