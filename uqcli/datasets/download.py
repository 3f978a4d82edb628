"""Downloading a file with a known SHA-256 from the first mirror that serves it."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

import pooch  # type: ignore[import-untyped, unused-ignore]

from uqcli.errors import InputError, format_reason
from uqcli.runtime.progress import track_progress

MAX_DOWNLOAD_BYTES = 1 << 30
_CONNECT_TIMEOUT_SECONDS, _READ_TIMEOUT_SECONDS = 5, 30
_CHUNK_BYTES = 1 << 16


class DownloadError(Exception):
    """A mirror did not serve the file."""


def download_file(urls: Sequence[str], sha256: str, path: Path) -> None:
    """Create `path`, which must not exist, once its download has the expected checksum."""
    pooch.get_logger().setLevel("WARNING")
    for url in urls:
        try:
            with _open_url(url) as response:
                downloader = partial(_copy_response, response, path.name)
                pooch.retrieve(url, sha256, path.name, path.parent, downloader=downloader)
            return
        except DownloadError as error:
            failure = f"{url}: {error}"
        except ValueError:
            failure = f"{url}: the response has the wrong checksum"
        except OSError as error:
            fix = "Free some space, or pass another --data-dir."
            raise InputError(f"Cannot write {path}: {format_reason(error)}.", fix) from None
    raise DownloadError(failure)


def _open_url(url: str) -> HTTPResponse:
    """Connect on a thread: a socket timeout excludes name resolution, and restarts per address."""
    future: Future[HTTPResponse] = Future()

    def send_request() -> None:
        try:
            future.set_result(urlopen(url, timeout=_READ_TIMEOUT_SECONDS))
        except Exception as error:
            if isinstance(error, HTTPError):
                error.close()
            future.set_exception(DownloadError(format_reason(getattr(error, "reason", error))))

    threading.Thread(target=send_request, daemon=True).start()
    try:
        return future.result(_CONNECT_TIMEOUT_SECONDS)
    except TimeoutError:
        raise DownloadError(f"no response in {_CONNECT_TIMEOUT_SECONDS} s") from None


def _copy_response(response: HTTPResponse, name: str, url: str, path: str, _: object) -> None:
    size = int(response.headers.get("Content-Length", 0)) or None
    # Pooch's temporary file is private, which would keep other users out of a shared cache.
    Path(path).unlink()
    with open(path, "xb") as file, track_progress(f"Downloading {name}", size) as report_progress:
        while chunk := _read_chunk(response):
            file.write(chunk)
            if file.tell() > MAX_DOWNLOAD_BYTES:
                raise DownloadError(f"the response exceeds {MAX_DOWNLOAD_BYTES:,} bytes")
            report_progress(file.tell())


def _read_chunk(response: HTTPResponse) -> bytes:
    try:
        return response.read(_CHUNK_BYTES)
    except (OSError, HTTPException) as error:
        raise DownloadError(format_reason(error)) from None
