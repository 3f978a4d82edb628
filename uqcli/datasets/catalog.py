"""The named datasets, with their mirrors, checksums and class names."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from uqcli.config.types import Split


class CatalogEntry(NamedTuple):
    """A dataset to download."""

    class_names: Sequence[str]
    mirrors: Sequence[str]
    files: Mapping[Split, Mapping[str, str]]
    """Each split's files, with their SHA-256."""
    torchvision_directory: str


def _map_idx_checksums(*checksums: str) -> dict[Split, dict[str, str]]:
    names = ("images-idx3-ubyte.gz", "labels-idx1-ubyte.gz")
    files = [f"{prefix}-{name}" for prefix in ("train", "t10k") for name in names]
    pairs = list(zip(files, checksums, strict=True))
    return {"train": dict(pairs[:2]), "test": dict(pairs[2:])}


CIFAR_ARCHIVE = "cifar-10-binary.tar.gz"
_CIFAR_FILES = {CIFAR_ARCHIVE: "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"}

CATALOG = {
    "mnist": CatalogEntry(
        list("0123456789"),
        [
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
        ],
        _map_idx_checksums(
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
        "MNIST/raw",
    ),
    "fashion-mnist": CatalogEntry(
        "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot".split(","),  # noqa: SIM905
        ["http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"],
        _map_idx_checksums(
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ),
        "FashionMNIST/raw",
    ),
    "kmnist": CatalogEntry(
        ["o", "ki", "su", "tsu", "na", "ha", "ma", "ya", "re", "wo"],
        ["http://codh.rois.ac.jp/kmnist/dataset/kmnist/"],
        _map_idx_checksums(
            "51467d22d8cc72929e2a028a0428f2086b092bb31cfb79c69cc0a90ce135fde4",
            "e38f9ebcd0f3ebcdec7fc8eabdcdaef93bb0df8ea12bee65224341c8183d8e17",
            "edd7a857845ad6bb1d0ba43fe7e794d164fe2dce499a1694695a792adfac43c5",
            "20bb9a0ef54c7db3efc55a92eef5582c109615df22683c380526788f98e42a1c",
        ),
        "KMNIST/raw",
    ),
    "cifar10": CatalogEntry(
        ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"],
        ["https://www.cs.toronto.edu/~kriz/"],
        {"train": _CIFAR_FILES, "test": _CIFAR_FILES},
        ".",
    ),
}
DATASET_NAMES = (*CATALOG, "digits")
