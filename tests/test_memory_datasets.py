"""In-memory datasets, row ids and multi-hot labels."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils import data as torch_data

from uqcli.config.dataset import DatasetConfig
from uqcli.datasets.opening import open_dataset
from uqcli.errors import InputError

pytestmark = pytest.mark.usefixtures("uq")


def open_data(data=None, name="the dataset", **options):
    return open_dataset(DatasetConfig(name=name, data=data, **options))


class Stream(torch_data.IterableDataset):
    def __iter__(self):
        return iter(torch.ones(3, 4))


def test_all_in_memory_forms_give_the_same_dataset(blobs):
    x, y = blobs
    pairs = torch_data.TensorDataset(torch.tensor(x), torch.tensor(y))
    frame = pd.DataFrame(x, columns=list("abcd"))
    for dataset in (
        open_data(x, labels=y.tolist()),
        open_data(torch.tensor(x, requires_grad=True), labels=torch.tensor(y)),
        open_data((x, y)),
        open_data({"features": x, "truth": y}, labels="truth"),
        open_data(pairs),
        open_data(torch_data.DataLoader(pairs, batch_size=7, shuffle=True)),
        open_data(torch_data.StackDataset(inputs=x, label=y)),
        open_data(frame.assign(label=y)),
        open_data((frame, pd.Series(y))),
    ):
        np.testing.assert_array_equal(dataset.x, x)
        np.testing.assert_array_equal(dataset.labels, y)
        assert (dataset.name, dataset.files, dataset.ids) == ("the dataset", (), None)


def test_text_labels_and_bfloat16_inputs_are_converted():
    dataset = open_data((torch.full((2, 3), 1.5).bfloat16(), pd.Series(["cat", "dog"])))
    assert (dataset.x.tolist(), dataset.labels.tolist()) == ([[1.5] * 3] * 2, ["cat", "dog"])


def test_loader_subset_sampler_and_collate_function_are_applied():
    loader = torch_data.DataLoader(
        range(10),
        sampler=torch_data.SubsetRandomSampler([7, 2, 5]),
        collate_fn=lambda items: 2.0 * torch.tensor(items),
    )
    assert open_data(loader).x.ravel().tolist() == [4, 10, 14]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (Stream(), "not a map-style dataset"),
        (torch_data.DataLoader(range(4), batch_sampler=[[0, 1]]), "custom sampler"),
        (torch_data.DataLoader([torch.ones(2), torch.ones(3)]), "Cannot read the items"),
        (torch_data.TensorDataset(*torch.ones(3, 4)), "an item has 3 elements"),
        ((np.ones((2, 3)), ["cat", None]), "missing values"),
        ([[1, 2], [3]], "Cannot convert"),
        (np.array([[1, np.nan]]), "nan in row 0"),
    ],
)
def test_invalid_in_memory_data_is_rejected(data, message):
    with pytest.raises(InputError, match=message):
        open_data(data)


@pytest.mark.parametrize(
    ("header", "values", "option", "expected_ids", "expected_features"),
    [
        ("id", [5, 5, 3], None, [5, 5, 3], ["a"]),
        ("customer_id", ["007", "008", "x"], None, ["007", "008", "x"], ["a"]),
        ("shop_id", [5, 5, 3], None, None, ["a"]),
        ("name", ["x", "y", "z"], None, ["x", "y", "z"], ["a"]),
        ("index", [0, 1, 2], None, None, ["a"]),
        ("Account", [9, 4, 6], "account", [9, 4, 6], ["a"]),
        ("Account", [9, 4, 6], "ids.txt", None, ["Account", "a"]),
        ("id", [9, 4, 6], "none", None, ["a"]),
    ],
)
def test_table_ids_are_not_features(header, values, option, expected_ids, expected_features):
    Path("t.csv").write_text(f"{header},a\n" + "".join(f"{value},0.5\n" for value in values))
    dataset = open_data(name="t.csv", ids=option)
    assert (None if dataset.ids is None else dataset.ids.tolist()) == expected_ids
    assert (dataset.feature_names, dataset.is_image_files) == (expected_features, False)


def test_tensor_file_ids(save_arrays):
    save_arrays("d.npz", x=np.eye(2), ID=[7, 3], Serial=["p", "q"])
    assert open_data(name="d.npz").ids.tolist() == [7, 3]
    assert open_data(name="d.npz", ids="serial").ids.tolist() == ["p", "q"]
    assert open_data(name="d.npz", ids="ids.txt").ids is None


def test_label_file_is_joined_on_ids():
    Path("t.csv").write_text("id,a\n7,0.5\n3,1.5\n")
    Path("y.csv").write_text("id,label\n3,dog\n7,cat\n")
    assert open_data(name="t.csv", labels="y.csv").labels.tolist() == ["cat", "dog"]


@pytest.mark.parametrize("labels", [[[1, 1, 0], [0, 0, 0]], [[1, 0, 0], [0, 0, 1]]])
def test_multi_hot_labels_keep_their_shape(save_arrays, labels):
    x = np.eye(2)
    pd.DataFrame({"a": [0.5, 1.5], "labels": labels}).to_json(
        "t.jsonl", orient="records", lines=True
    )
    for options in (
        {"data": (x, labels)},
        {"name": "t.jsonl"},
        {"name": save_arrays("d.npz", x=x, y=labels)},
        {"name": save_arrays("x.npy", x), "labels": save_arrays("y.npy", labels)},
    ):
        assert open_data(**options, multilabel=True).labels.tolist() == labels
    with pytest.raises(InputError, match="multi-hot"):
        open_data((x, 2 * np.array(labels)), multilabel=True)
