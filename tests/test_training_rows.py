"""Recognizing the rows that a checkpoint was trained on."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from uqcli.config.dataset import DatasetConfig
from uqcli.datasets.geometry import Geometry
from uqcli.datasets.opening import open_dataset
from uqcli.datasets.training import (
    compute_data_checksum,
    describe_training_data,
    find_training_rows,
    open_training_data,
    split_validation_set,
)
from uqcli.errors import InputError
from uqcli.models.checkpoint import open_checkpoint
from uqcli.models.preprocessing import fit_preprocessing

pytestmark = pytest.mark.usefixtures("uq")
STORED = Path(__file__).parent / "stored"
parametrize_mask = pytest.mark.parametrize("has_mask", [False, True])


def record_training(config, *, has_mask, recipe="default", test_config=None):
    """Return the training rows and their record, which older checkpoints store without a mask."""
    train = open_training_data(config, test_config, None, Geometry()).train
    _, train = split_validation_set(train, 0.1 if recipe == "paper" else 0)
    preprocessing = fit_preprocessing(train, standardize=False).to_dict()
    record = {
        "recipe": {"name": recipe, "data_checksum": compute_data_checksum(train)},
        "rows": train.row_count,
        **(describe_training_data(train) if has_mask else {"preprocessing": preprocessing}),
    }
    return train, json.loads(json.dumps(record))


def find_rows(train, record, name="data", **options):
    dataset = open_dataset(DatasetConfig(name=name, **options))
    return find_training_rows(dataset, train.class_names, record)


@parametrize_mask
@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("limit", [None, 59, 60])
@pytest.mark.parametrize("has_test_data", [False, True])
def test_every_selection_is_recognized(blobs, has_mask, recipe, limit, has_test_data):
    x, y = blobs[0], np.where(np.arange(150) % 17, blobs[1], -100)
    train, record = record_training(
        DatasetConfig(name="train", data=(x, y), limit=limit),
        has_mask=has_mask,
        recipe=recipe,
        test_config=DatasetConfig(name="test", data=(x + 1, y)) if has_test_data else None,
    )
    np.testing.assert_array_equal(x[find_rows(train, record, data=(x, y))], train.x)
    assert find_rows(train, record, data=(x + 1, y)) is None
    assert find_rows(train, record, data=(x[:9], y[:9])) is None
    assert find_rows(train, record, data=(x[:, :3], y)) is None


def test_mask_needs_neither_labels_nor_the_same_dtype_or_length(blobs):
    x = blobs[0]
    train, record = record_training(DatasetConfig(name="train", data=blobs), has_mask=True)
    expected = np.isin(np.arange(150), train.source_indices)
    np.testing.assert_array_equal(find_rows(train, record, data=x.astype("f4")), expected)
    extended = find_rows(train, record, data=np.concatenate([x, x + 1]))
    np.testing.assert_array_equal(extended, np.pad(expected, (0, 150)))
    assert find_rows(train, record, data=train.x).all()


@parametrize_mask
def test_renamed_table_with_text_labels_is_recognized(blobs, has_mask):
    lines = [f"{a},{b},class{label}" for (a, b, *_), label in zip(*blobs, strict=True)]
    Path("a.csv").write_text("\n".join(["a,b,label", *lines]))
    train, record = record_training(DatasetConfig(name="a.csv"), has_mask=has_mask)
    Path("a.csv").rename("b.csv")
    np.testing.assert_array_equal(blobs[0][find_rows(train, record, "b.csv"), :2], train.x)


@parametrize_mask
def test_resized_image_directory_is_recognized(images, has_mask, monkeypatch):
    for index, (pixels, label) in enumerate(zip(*images, strict=True)):
        Path(f"set/c{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[: 16 - index % 2]).save(f"set/c{label}/{index}.png")
    train, record = record_training(DatasetConfig(name="set"), has_mask=has_mask)
    ids = open_dataset(DatasetConfig(name="set")).ids
    np.testing.assert_array_equal(ids[find_rows(train, record, "set")], train.ids)
    Image.new("RGB", (16, 16), "red").save(f"set/{train.ids[-1]}")
    assert find_rows(train, record, "set") is None
    monkeypatch.setattr(Image, "open", lambda *_, **__: pytest.fail("an image was opened"))
    assert find_rows(train, record, "set/c0") is None


def test_training_rows_of_a_format_1_checkpoint_are_recognized():
    _, spec = open_checkpoint(str(STORED / "snapshot_1_final.safetensors"), None)
    mask = find_rows(spec, spec.training_record, str(STORED / "snapshot_1_data.npz"))
    assert mask.sum() == spec.training_record["rows"] < len(mask)


def test_explicit_test_split_of_unsplit_data_is_rejected(blobs):
    def open_split(split):
        config = DatasetConfig(name="data", data=blobs, split=split, is_split_explicit=True)
        return open_training_data(config, None, None, Geometry())

    assert open_split("train").train.row_count == 120
    with pytest.raises(InputError, match="has no splits"):
        open_split("test")
