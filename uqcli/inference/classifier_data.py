"""Transformers classifiers of texts and images, and the data in the form that they take."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from uqcli.config.dataset import DatasetConfig
from uqcli.datasets.opening import open_dataset
from uqcli.datasets.texts import describe_truncation, open_text_data
from uqcli.errors import InputError
from uqcli.inference.loading import Model
from uqcli.inference.preparation import PreparedData, list_label_names
from uqcli.pretrained.library import wrap_model_errors
from uqcli.pretrained.model import PretrainedModel
from uqcli.pretrained.preprocessors import ImagePreprocessor, TextPreprocessor
from uqcli.pretrained.pruning import prune_last_layers
from uqcli.sources.metadata import TextMetadata

_PROBE_TEXT = np.array([["a b c d"]], object)


def load_classifier(model: PretrainedModel, context: int | None) -> Model:
    """Load the preprocessing and the weights."""
    is_text = model.task == "text classifier"
    preprocessor = TextPreprocessor(model, context) if is_text else ImagePreprocessor(model)
    network = model.load_network()
    if is_text and model.device == "cpu":
        with wrap_model_errors(f"run {model.name}", "Check that its tokenizer belongs to it."):
            _, x, named_inputs = next(preprocessor.iterate_batches(_PROBE_TEXT, 1))
            prune_last_layers(network, lambda: network(x, **named_inputs).logits, x.shape[1])
    return Model(
        model.name,
        network,
        model.device,
        size=model.files.compute_size(),
        class_names=model.class_names,
        preprocessor=preprocessor,
    )


def prepare_texts(models: Sequence[Model], config: DatasetConfig) -> PreparedData:
    """Open the texts, and count those that any of `models` truncates."""
    form, dataset, _ = open_text_data(config)
    if form != "texts":
        raise InputError(
            f"{models[0].name} classifies texts, but {dataset.name} holds lists of "
            f"{'messages' if form == 'chats' else form}.",
            "Select a column of texts with --columns.",
        )
    label_names, dataset = list_label_names(dataset), dataset.select_rows(slice(config.limit))
    preprocessors = (cast(TextPreprocessor, model.preprocessor) for model in models)
    count = int(np.any([p.find_truncated_rows(dataset.x) for p in preprocessors], axis=0).sum())

    def describe_row(record: Mapping[str, Any]) -> dict[str, str]:
        return dict(zip(("text", "text_pair"), dataset.x[record["row"]], strict=False))

    text = TextMetadata(describe_row, count)
    return PreparedData(models, dataset, label_names, notes=describe_truncation(count), text=text)


def prepare_images(models: Sequence[Model], config: DatasetConfig) -> PreparedData:
    """Open the images, which each model's image processor resizes and normalizes."""
    dataset = open_dataset(config)
    if not (dataset.is_image_files or (dataset.has_images and dataset.x.dtype == np.uint8)):
        raise InputError(
            f"{models[0].name} classifies images, but {dataset.name} holds {dataset.x.dtype} rows "
            f"of shape {dataset.row_shape}.",
            "Give image files, or an array of uint8 pixels that are not normalized.",
        )
    return PreparedData(models, dataset.select_rows(slice(config.limit)), list_label_names(dataset))
