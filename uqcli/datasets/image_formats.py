"""Recognizing image files, so that none is skipped silently."""

import os
from contextlib import suppress
from pathlib import Path

lazy from PIL import Image

from uqcli.errors import InputError
from uqcli.io.tensors.stored import wrap_read_errors

# An allowlist, because some of Pillow's other decoders run external programs.
IMAGE_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF", "JPEG2000")
_SUPPORTED_EXTENSIONS = {
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".bmp", ".gif", ".webp"),
    *(".tif", ".tiff", ".pbm", ".pgm", ".ppm", ".pnm", ".avif", ".jp2", ".j2k", ".jpx"),
}
_UNSUPPORTED_EXTENSIONS = {
    *(".heic", ".heif", ".hif", ".jxl", ".jxr", ".qoi", ".tga", ".pcx", ".dds", ".dib", ".pam"),
    *(".pfm", ".exr", ".hdr", ".sgi", ".ras", ".xbm", ".xpm", ".ico", ".icns", ".psd", ".xcf"),
    *(".svg", ".eps", ".wmf", ".emf", ".dcm", ".dicom", ".fits", ".fit"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
}
_SIDECAR_EXTENSIONS = {".txt", ".json", ".xml", ".csv"}


def has_image_extension(path: str) -> bool:
    """Return whether `path` is named as a supported image. Reject other image formats."""
    extension = os.path.splitext(path)[1].lower()
    if extension in _UNSUPPORTED_EXTENSIONS:
        raise InputError(
            f"{path} is in an unsupported image format.",
            "Convert it to PNG or JPEG, or move it out of the dataset.",
        )
    return extension in _SUPPORTED_EXTENSIONS


def is_image_file(path: str) -> bool:
    """Identify an image by its extension or, if that is unknown, by its header."""
    if has_image_extension(path):
        return True
    if Path(path).suffix.lower() not in _SIDECAR_EXTENSIONS and os.path.isfile(path):
        with wrap_read_errors(path), open(path, "rb") as file, suppress(OSError, ValueError):
            Image.open(file, formats=IMAGE_FORMATS)
            return True
    return False
