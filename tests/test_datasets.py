"""User datasets in every supported file format."""

import gzip
import os
import struct
from pathlib import Path

import duckdb
import numpy as np
import pytest
from PIL import Image

from uqcli.config.dataset import DatasetConfig
from uqcli.datasets.geometry import Geometry
from uqcli.datasets.images import decode_for_training
from uqcli.datasets.opening import open_dataset
from uqcli.datasets.training import open_training_data
from uqcli.errors import InputError
from uqcli.io.staging import manage_temporary_files

pytestmark = pytest.mark.usefixtures("uq")
CLASS_NAMES = np.array(["ant", "bee", "cat"])


@manage_temporary_files()
def read_dataset(name, split="test", **options):
    dataset = open_dataset(DatasetConfig(name=str(name), split=split, **options))
    return decode_for_training(dataset, Geometry()) if dataset.is_image_files else dataset


def read_training_data(name, test=None, test_labels=None, limit=None, **options):
    return open_training_data(
        DatasetConfig(name=name, split="train", limit=limit, **options),
        test and DatasetConfig(name=test),
        test_labels,
        Geometry(),
    )


def write_idx(path, values):
    content = struct.pack(f">2xBB{values.ndim}I", 8, values.ndim, *values.shape)
    content += values.astype(np.uint8).tobytes()
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(gzip.compress(content) if str(path).endswith(".gz") else content)


def write_images(directory, x, y):
    for row, (pixels, label) in enumerate(zip(x, CLASS_NAMES[y], strict=True)):
        Path(directory, label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(Path(directory, label, f"{row:02}.png"))


def format_csv(blobs):
    lines = [
        [*map(str, row), name] for row, name in zip(blobs[0], CLASS_NAMES[blobs[1]], strict=True)
    ]
    return "".join(",".join(line) + "\n" for line in [["a", "b", "c", "d", "label"], *lines])


def test_all_array_formats_give_the_same_dataset(save_arrays, images):
    x, y = images
    write_idx("idx/t10k-images-idx3-ubyte.gz", x), write_idx("idx/t10k-labels-idx1-ubyte", y)
    for dataset in (
        read_dataset(save_arrays("a.npz", x=x, y=y)),
        read_dataset(save_arrays("b.npz", X=x[..., None], Labels=np.eye(3)[y])),
        read_dataset(
            save_arrays("c.npz", x_train=x[:3], y_train=y[:3], x_test=x, y_test=y[:, None] * 1.0)
        ),
        read_dataset(save_arrays("d.safetensors", x=x[:, None], y=y)),
        read_dataset(save_arrays("e.pt", images=x, truth=y), labels="truth"),
        read_dataset(save_arrays("x.npy", x), labels=save_arrays("y.npy", y.astype("S1"))),
        read_dataset("x.npy", labels="idx/t10k-labels-idx1-ubyte"),
        read_dataset("idx"),
        read_dataset("idx/t10k-images-idx3-ubyte.gz"),
    ):
        np.testing.assert_array_equal(dataset.x, x[:, None])
        np.testing.assert_array_equal(dataset.labels, y)


CSV_VARIANTS = {
    "clean": lambda text: text,
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "BOM and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "title": lambda text: "Insects and a cat\n\n" + text,
    "title from a spreadsheet": lambda text: "Insects,,,,\n,,,,\n" + text,
    "savetxt": lambda text: "# " + text,
    "trailing commas": lambda text: text.replace("\n", ",\n"),
    "blank lines": lambda text: text.replace("cat\n", "cat\n\n"),
    "spaces and capitals": lambda text: text.replace(",", " , ").replace("label", "LABEL"),
    "pandas index": lambda text: "".join(
        f"{row - 1 if row else ''},{line}\n" for row, line in enumerate(text.splitlines())
    ),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_irregular_csv_equals_the_regular_one(blobs, variant):
    Path("t[1].csv").write_bytes(CSV_VARIANTS[variant](format_csv(blobs)).encode())
    dataset = read_dataset("t[1].csv")
    np.testing.assert_array_equal(dataset.x, blobs[0])
    np.testing.assert_array_equal(dataset.labels, CLASS_NAMES[blobs[1]])
    assert dataset.feature_names == list("abcd")


@pytest.mark.parametrize("name", ["t.parquet", "t.jsonl", "t.csv.gz"])
def test_other_table_formats_and_list_columns_are_read(blobs, name):
    Path("t.csv").write_text(format_csv(blobs))
    fields = "a, b, c, d" if "csv" in name else "a, [b, c, d] AS rest"
    duckdb.sql(f"COPY (SELECT {fields}, label AS kind FROM 't.csv') TO '{name}'")
    np.testing.assert_array_equal(read_dataset(name, labels="Kind").x, blobs[0])


def test_feature_columns_are_matched_by_name(uq, blobs):
    Path("t.csv").write_text(format_csv(blobs))
    duckdb.sql("COPY (SELECT d, 'text' AS note, c AS C, b, a FROM 't.csv') TO 'new.csv'")
    uq.get_report("edl-train --dataset t.csv --epochs 9 --columns a,[bc]")
    line = "edl-predict t-edl.safetensors --dataset"
    expected = uq.get_rows(line, "t.csv")
    assert (expected["class"] == CLASS_NAMES[blobs[1]]).mean() > 0.9
    np.testing.assert_array_equal(uq.get_rows(line, "new.csv")["evidence"], expected["evidence"])
    assert "columns a, b, c" in uq.get_error(line, "new.csv", "--columns", "c,b,a")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,y\n1,2,0\n3,,1\n", "row 1, column 'b'"),
        ("a,b,y\n1,2,0\n3,oops,1\n", "'oops' in row 1"),
        ("a,b,y\n1,2,0\n3,nan,1\n", "nan in row 1"),
        ("a,b,y\n1,2,0\n3,4,0.5\n", "0.5, which is not a class"),
        ("a,y,label\n1,2,0\n", "y, label"),
        ("a,b,y\n", "no rows"),
        ("a,b,c\n1,2,0\n", "no labels"),
        ("a,y\n1,0\n2,0\n3,0\n", "1 class"),
        ("a,y\n1,0\n2,1\n3,2\n", "no class with three rows"),
        ("a,b,y\n1,2,0\n3,4,1\n5,6,1,7,8\n1,2,0\n3,4,1\n", "Row 2 of t.csv has a cell in column 4"),
        ("a,b,y\n1,2,0\n3,4,1\n5,6\n1,2,0\n", "empty cell in row 2"),
        ("a,b,y\n1,2,0\n#N/A,4,1\n5,6,1\n1,2,0\n", "'#N/A' in row 1"),
        ("1.5,0\n2.5,1\n3.5,4,1\n5.5,6,1\n1.5,2,0\n", "empty cell in row 0"),
        ("a,b,y\n1,2,0\n,,\n3,4,1\n", "empty cell in row 1"),
        ("a,a,y\n1,2,0\n", "two columns called 'a'"),
    ],
)
def test_invalid_table_is_rejected(uq, text, message):
    Path("t.csv").write_text(text)
    assert message in uq.get_error("edl-train --dataset t.csv")


def test_invalid_array_is_rejected(uq, save_arrays, blobs):
    x, y = blobs
    for name, message in {
        "absent.npz": "neither a known name nor a path",
        save_arrays("a.npz", x=x, y=y[:9]): "150 rows, but its labels have shape (9,)",
        save_arrays("b.npz", p=x, q=y): "no 'x' or 'x_train' among p, q",
        save_arrays("c.npz", x=x, y=y.astype(object)): "could run code",
        save_arrays("d.npz", x=x[:0], y=y[:0]): "no rows",
        save_arrays("e.npz", x=x, y=x): "not one-hot",
        save_arrays("f.npz", x=x.astype(str), y=y): "as numbers",
    }.items():
        assert message in uq.get_error("edl-train --dataset", name)


def test_corrupt_idx_file_is_rejected(uq, images):
    write_idx("a-idx3-ubyte", images[0])
    original = Path("a-idx3-ubyte").read_bytes()
    for content in (original[:-1], original + b"0", b"text", original[:4] + b"\xff" * 12):
        Path("a-idx3-ubyte").write_bytes(content)
        with pytest.raises(InputError, match=r"damaged|past the limit"):
            read_dataset("a-idx3-ubyte")


def test_hold_out_is_a_stratified_disjoint_fifth(save_arrays):
    y = np.repeat([0, 1, 2, -100], [50, 25, 10, 5])
    train, test = read_training_data(save_arrays("d.npz", x=np.arange(90), y=y))
    assert np.bincount(test.labels).tolist() == [10, 5, 2]
    assert sorted([*train.x.flat, *test.x.flat]) == list(range(85))
    limited, same_test = read_training_data("d.npz", limit=30)
    assert (limited.row_count, set(limited.labels)) == (30, {0, 1, 2})
    np.testing.assert_array_equal(same_test.x, test.x)


@pytest.mark.parametrize(
    ("values", "names"),
    [([1, 2, 3], list("0123")), ([-1, 1, 1], ["-1", "1"]), ([9, 2024, 10], ["9", "10", "2024"])],
)
def test_integer_labels_keep_their_class_names(save_arrays, blobs, values, names):
    labels = np.array(values)[blobs[1]]
    _, test = read_training_data(save_arrays("d.npz", x=np.eye(3)[blobs[1]], y=labels))
    assert test.class_names == names
    assert [int(names[index]) for index in test.labels] == [values[k] for k in test.x.argmax(-1)]


def test_training_label_file_is_not_reused_for_test_data(save_arrays, blobs):
    x, y = blobs
    arguments = {
        "name": save_arrays("x.npy", x),
        "test": save_arrays("t.npy", x[::-1]),
        "labels": save_arrays("y.npy", y),
    }
    with pytest.raises(InputError, match="test_labels"):
        read_training_data(**arguments)
    test = read_training_data(**arguments, test_labels=save_arrays("u.npy", y[::-1])).test
    np.testing.assert_array_equal(test.labels, y[::-1])


def test_image_directory_supports_training_and_prediction(uq, images):
    x, y = images
    write_images("set/train", x[:45], y[:45]), write_images("set/val", x[46:48], y[46:48])
    Path("set/train/ant/notes.txt").touch(), Path("set/train/ant/._00.png").touch()
    report = uq.get_report("edl-train --dataset set --epochs 40 --model-arg width=4")
    assert (report["training"]["rows"], report["metrics"]["accuracy"]) == (45, 1)
    rows = uq.get_rows("edl-predict set-edl.safetensors --dataset set --plot p.png")
    assert rows["id"].tolist() == ["bee/00.png", "cat/01.png"]
    assert rows["class"].tolist() == ["bee", "cat"]
    line = "edl-predict set-edl.safetensors --dataset set/val/bee"
    assert "accuracy" not in uq.get_report(line)["metrics"]
    assert "is an input" in uq.get_error(f"{line} --plot set/val/bee/00.png")
    Path("set/val/bee/broken.jpg").write_text("no image")
    assert "broken.jpg" in uq.get_error(line)


def test_mixed_image_sizes_are_resized_in_training_and_prediction(uq, images):
    write_images("set", *images)
    Image.new("RGB", (200, 90), "red").save("set/cat/wide.jpg")
    assert read_training_data("set").train.row_shape == (3, 64, 64)
    uq.get_report("edl-train --dataset set --epochs 1 --resize 12")
    assert uq.get_report("edl-predict set-edl.safetensors --dataset set/ant")["input"]["rows"] == 20


def test_images_are_converted_to_upright_opaque_8_bit_pixels():
    Path("set").mkdir()
    gray = np.array([[0, 100], [200, 255]], np.uint8)
    Image.fromarray(gray.astype(np.uint16) * 257).save("set/deep.png")
    Image.fromarray(np.dstack([0 * gray, 255 - gray])).save("set/ink.png")
    Image.fromarray(gray).convert("CMYK").save("set/print.tif")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(gray)).save("set/turned.png", exif=exif)
    np.testing.assert_array_equal(read_dataset("set").x, np.broadcast_to(gray, (4, 1, 2, 2)))


@pytest.mark.parametrize(
    ("header", "has_index"), [("", False), ("0,1,2,3\n", False), (",0,1,2,3\n", True), ("", True)]
)
def test_pandas_default_headers_and_indices_are_ignored(blobs, header, has_index):
    x, y = blobs
    lines = (f"{row}," * has_index + ",".join(map(str, cells)) for row, cells in enumerate(x))
    Path("x.csv").write_text(header + "\n".join(lines))
    Path("y.csv").write_text("0\n" * bool(header) + "\n".join(CLASS_NAMES[y]))
    dataset = read_dataset("x.csv", labels="y.csv")
    np.testing.assert_array_equal(dataset.x, x)
    np.testing.assert_array_equal(dataset.labels, CLASS_NAMES[y])


def test_selected_columns_are_reported_and_stored(uq, blobs):
    rows = (
        f"{7 * n},{a},{b},{c > 2},{'yes' if a > 2 else 'no'}"
        for n, (a, b, c, _) in enumerate(blobs[0])
    )
    Path("t.csv").write_text("sample_id,x,y,tall,sick\n" + "\n".join(rows))
    text = uq("edl-train --dataset t.csv --labels sick --epochs 20").stdout
    assert "Classes, from the column sick: no, yes\nFeatures: x, y, tall\n" in text
    line = "edl-predict t-edl.safetensors --dataset"
    assert uq.get_report(line, "t.csv")["metrics"]["accuracy"] > 0.9
    Path("new.csv").write_text("x,y,tall\n4.5,0.5,False\n")
    assert uq.get_rows(line, "new.csv")["class"].tolist() == ["yes"]


def test_splits_in_one_file_are_detected(save_arrays, blobs):
    x, y = blobs[0][:100], blobs[1][:100]
    test_arrays = {"x_test": blobs[0][100:], "y_test": blobs[1][100:]}
    assert read_training_data(save_arrays("a.npz", x=x, y=y, **test_arrays)).test.row_count == 50
    assert read_training_data(save_arrays("b.npz", x_train=x, y_train=y)).test.split == "held out"
    named = save_arrays("c.npz", x_train=x, truth=y, x_test=x[::-1])
    assert read_training_data(named, labels="truth").test.split == "held out"
    with pytest.raises(InputError, match="are the training rows"):
        read_training_data(save_arrays("d.npz", x=x, y=y), test="d.npz")


def test_label_table_is_joined_on_image_paths(images):
    x, y = images
    Path("set").mkdir()
    for row, pixels in enumerate(x):
        Image.fromarray(pixels).save(f"set/{row}.png")
    for variant in ("{}.png", "{}"):
        lines = [f"{variant.format(row)},{name}" for row, name in enumerate(CLASS_NAMES[y])]
        Path("y.csv").write_text("\n".join(["image,animal", *lines]))
        dataset = read_dataset("set", labels="y.csv")
        assert dataset.labels.tolist() == [CLASS_NAMES[y[int(name[:-4])]] for name in dataset.ids]
    Path("y.csv").write_text("\n".join(["image,animal", *lines[1:]]))
    with pytest.raises(InputError, match="No column"):
        read_dataset("set", labels="y.csv")
    assert read_dataset("set/7.png").ids.tolist() == ["7.png"]


@pytest.mark.parametrize(("directory_name", "split"), [("valid", "test"), ("extra", "held out")])
def test_split_directories_are_not_classes(images, directory_name, split):
    x, y = images
    (
        write_images("set/seg_train", x[:45], y[:45]),
        write_images(f"set/{directory_name}", x[45:], y[45:]),
    )
    _, test = read_training_data("set")
    assert (test.class_names, test.split) == (CLASS_NAMES.tolist(), split)
    Image.fromarray(x[0]).save("set/seg_train/preview.png")
    with pytest.raises(InputError, match=r"preview\.png"):
        read_training_data("set")


def test_images_are_listed_whatever_their_extension():
    Path("set").mkdir()
    formats = {"a.avif": "AVIF", "b.jfif": "JPEG", "c.jp2": "JPEG2000", "d.pnm": "PPM"}
    formats |= {"e": "PNG", "f.jpg_large": "JPEG"}
    for name, image_format in formats.items():
        Image.new("L", (8, 8), 100).save(f"set/{name}", image_format)
    Path("set/LICENSE").write_text("BM is not a bitmap here")
    dataset = read_dataset("set")
    assert dataset.ids.tolist() == list(formats)
    np.testing.assert_allclose(dataset.x, 100, atol=2)
    assert read_dataset("set/a.avif").row_count == 1


@pytest.mark.parametrize("name", ["b.HEIC", "b.jxl", "b.psd", "b.dcm", "b.svg"])
def test_unsupported_image_format_is_rejected(name):
    Path("set").mkdir()
    Image.new("L", (8, 8)).save("set/a.png")
    Path("set", name).touch()
    for path in ("set", f"set/{name}"):
        with pytest.raises(InputError, match=f"{name} is in an unsupported image format"):
            read_dataset(path)


def test_unreadable_class_directory_is_rejected(images, monkeypatch):
    write_images("set", *images)
    scan_directory = os.scandir

    def deny_one_directory(path):
        if str(path).rstrip("/").endswith("bee"):
            raise PermissionError(13, "Permission denied", str(path))
        return scan_directory(path)

    monkeypatch.setattr(os, "scandir", deny_one_directory)
    with pytest.raises(InputError, match="bee: Permission denied"):
        read_dataset("set")


@pytest.mark.parametrize("extension", ["jpg", "png", "tif", "webp", "avif"])
@pytest.mark.parametrize(("size", "expected_shape"), [((20, 10), (20, 20)), ((10, 20), (10, 20))])
def test_image_sizes_are_compared_after_exif_rotation(extension, size, expected_shape):
    Path("set").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (20, 10)).save("set/a.png")
    Image.new("RGB", size).save(f"set/b.{extension}", exif=exif)
    assert read_dataset("set").row_shape[1:] == expected_shape


@pytest.mark.parametrize("max_value", [65535, 4095])
def test_16_bit_pgm_is_scaled_by_its_maximum(max_value):
    pixels = (np.array([0, 0.2, 1]) * max_value).astype(">u2")
    Path("a.pgm").write_bytes(f"P5 3 1 {max_value}\n".encode() + pixels.tobytes())
    assert read_dataset("a.pgm").x.ravel().tolist() == [0, 51, 255]


def test_text_label_of_minus_100_is_not_a_class(blobs):
    Path("t.csv").write_text(format_csv(blobs).replace("cat", "-100"))
    assert read_training_data("t.csv").train.class_names == ["ant", "bee"]
