"""CIFAR-10-C and ImageNet-C, in the layouts of their official archives."""

from pathlib import Path

from uqcli.datasets.catalog import CATALOG
from uqcli.datasets.dataset import Dataset, validate_inputs
from uqcli.errors import InputError, format_list
from uqcli.io.tensors import open_tensor_file
from uqcli.io.tensors.lookup import load_tensor
from uqcli.sources.labels import validate_labels

CIFAR, IMAGENET = "cifar10-c", "imagenet-c"
_SEVERITIES = ("1", "2", "3", "4", "5")


def open_cifar_c(name: str, root: str) -> Dataset:
    """Open one severity of a corruption, whose file holds the five severities in equal blocks."""
    corruption, severity = _parse_name(name)
    candidates = (Path(root, child) for child in (CIFAR, "CIFAR-10-C", f"{CIFAR}/CIFAR-10-C"))
    directory = next((path for path in candidates if (path / "labels.npy").is_file()), None)
    if directory is None:
        raise InputError(
            f"CIFAR-10-C is not in {root}.",
            "Extract https://zenodo.org/records/2535967/files/CIFAR-10-C.tar (2.9 GB) there, or "
            "pass its parent directory as --data-dir.",
        )
    corruptions = sorted({path.stem for path in directory.glob("*.npy")} - {"labels"})
    if corruption not in corruptions:
        raise InputError(
            f"{directory} has no {corruption}.npy.", f"Use one of: {format_list(corruptions)}."
        )
    files = [str(directory / f"{stem}.npy") for stem in (corruption, "labels")]
    images, labels = (load_tensor(path, open_tensor_file(path), "") for path in files)
    x = validate_inputs(images, files[0])
    labels = validate_labels(labels, x.shape[:1], files[0])
    block_size, remainder = divmod(len(x), len(_SEVERITIES))
    if remainder:
        raise InputError(f"{files[0]} does not hold five equal blocks.", "Download it again.")
    dataset = Dataset(name, x, labels, CATALOG["cifar10"].class_names, files=files)
    return dataset.select_rows(slice((severity - 1) * block_size, severity * block_size))


def find_imagenet_c_directory(name: str, root: str) -> str:
    """Return the directory of one corruption and severity, which has a subdirectory per class."""
    corruption, severity = _parse_name(name)
    paths = [Path(root, child, corruption, str(severity)) for child in (IMAGENET, "ImageNet-C")]
    for path in filter(Path.is_dir, paths):
        return str(path)
    raise InputError(f"{paths[0]} does not exist.", "Extract ImageNet-C there, or pass its path.")


def _parse_name(name: str) -> tuple[str, int]:
    family, *parts = name.lower().strip("/").split("/")
    if len(parts) != 2 or parts[1] not in _SEVERITIES:
        raise InputError(
            f"--dataset {name} needs a corruption, and a severity from 1 to 5.",
            f"Write it as in {family}/fog/5.",
        )
    return parts[0], int(parts[1])
