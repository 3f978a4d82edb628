"""The datasets of `--dataset`, as arrays."""

import numpy as np

from uqcli.api.arguments import build_dataset_config
from uqcli.config.options import StrPath, validate_option
from uqcli.config.types import Split
from uqcli.datasets.geometry import parse_geometry
from uqcli.datasets.images import attach_pixels, resize_images
from uqcli.datasets.opening import open_dataset
from uqcli.io.staging import manage_temporary_files


@manage_temporary_files()
def load_dataset(
    name: StrPath,
    *,
    split: Split = "test",
    labels: str | None = None,
    data_dir: str | None = None,
    resize: int | None = None,
    crop: int | None = None,
    limit: int | None = None,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Load a dataset into memory, in the order in which `uq` scores it.

    Parameters
    ----------
    name : str or PathLike
        A named dataset such as ``"mnist"``, or a file or directory.
    split : {"test", "train"}, default="test"
        Data without splits is returned whole.
    labels : str, optional
        The file, tensor or column that holds the labels.
    data_dir : str, optional
        Where named datasets are stored. By default, ``UQ_DATA_DIR`` or ``~/.cache/uq``.
    resize, crop : int, optional
        The shorter side to scale images to, and then the side of their center to keep.
    limit : int, optional
        The maximum number of rows.

    Returns
    -------
    x : ndarray of shape (rows, features) or (rows, channels, height, width)
        In the stored dtype, which for most images is uint8.
    y : ndarray of shape (rows,), or None

    Examples
    --------
    >>> x, y = load_dataset("digits", limit=5)
    >>> x.shape, y.shape
    ((5, 1, 8, 8), (5,))
    """
    options = {"split": validate_option("split", split, Split), "data_dir": data_dir}
    dataset = open_dataset(build_dataset_config(name, "dataset", labels, options))
    dataset, geometry = dataset.select_rows(slice(limit)), parse_geometry(resize, crop)
    if dataset.is_image_files:
        dataset = attach_pixels(dataset, geometry, None)
    return np.array(resize_images(dataset, geometry).x[:]), dataset.labels
