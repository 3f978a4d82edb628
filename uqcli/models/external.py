"""External checkpoints: weights that `uq` did not train, for a model that the user names."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from uqcli.errors import InputError
from uqcli.models.encoders import EncoderSpec, wrap_user_errors
from uqcli.models.networks import RESNET_DEPTHS
from uqcli.models.resnet import CifarResNet
from uqcli.models.state_dicts import Weights, load_weights, read_weights, strip_wrapper_prefixes


def load_external_model(path: str, spec: EncoderSpec | None, key: str | None) -> nn.Module:
    """Build the model of `spec` with the weights in `path`, in float32 and in eval mode."""
    weights = read_weights(path, key)
    if spec is None or (spec.is_built_in and spec.name not in RESNET_DEPTHS):
        raise InputError(
            f"{path} is not a checkpoint of uq, so it does not record its architecture.",
            f"Pass --model with one of {', '.join(RESNET_DEPTHS)}, module:factory or "
            "file.py:factory. For saved outputs, omit --dataset.",
        )
    model = _build_resnet(spec, weights) if spec.is_built_in else spec.build_module(())
    load_weights(model.float(), weights, path, spec.name)
    validate_batch_norm(model, spec.name)
    return model.eval()


def validate_batch_norm(model: nn.Module, model_name: str) -> None:
    """Reject a model that uses batch statistics in eval mode."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and not layer.track_running_stats:
            raise InputError(
                f"The layer {name} of {model_name} normalizes by each batch, even in eval mode, so "
                "a row's result would depend on the other rows.",
                "Train it with track_running_stats=True.",
            )


def extract_logits(output: Any) -> Tensor:
    """Return a model's output tensor, its `logits` entry, or the first item of its tuple."""
    if isinstance(output, Mapping):
        output = output.get("logits", output.get("out"))
    output = getattr(output, "logits", output)
    if isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, Tensor):
        raise TypeError("it must return a tensor, a tuple that starts with one, or have .logits")
    if not output.is_floating_point():
        raise TypeError(f"it must return logits or probabilities, not values of {output.dtype}")
    return output


def _build_resnet(spec: EncoderSpec, weights: Weights) -> nn.Module:
    """Infer the channel and class counts from `weights`. Loading reports any that are missing."""
    if spec.arguments:
        raise InputError(f"{spec.name} reads its sizes from the weights.", "Omit --model-arg.")
    first, last = map(strip_wrapper_prefixes(weights).get, ("conv1.weight", "linear.weight"))
    with wrap_user_errors(f"Cannot build {spec.name}"):
        channel_count = 3 if first is None else first.shape[1]
        class_count = 10 if last is None else len(last)
        return CifarResNet(RESNET_DEPTHS[spec.name], channel_count, class_count)
