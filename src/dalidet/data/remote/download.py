"""Files from web servers, and the nameless temporary files that hold them."""

import contextlib
import http.client
import shutil
import tempfile
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import IO

import xxhash

from dalidet.data.addresses import shown
from dalidet.data.remote.cameras import is_multipart
from dalidet.data.remote.retries import PASSING_STATUSES, cause_of, with_retries
from dalidet.errors import InputError
from dalidet.interfaces import Returned

_TIMEOUT_S = 60
_VERSION_BYTES = 64 << 10


def download(url: str) -> IO[bytes]:
    """A copy in a temporary file."""
    return _get(url, _whole)


def download_start(url: str, size: int) -> bytes:
    """The first `size` bytes, or all that there are."""

    def start(response: http.client.HTTPResponse) -> bytes:
        if len(data := response.read(size)) < size:
            _check_ended(response)
        return data

    return _get(url, start)


def web_version(url: str) -> str:
    """From the file's length, tag, time and first bytes, since a server need not tell the first three."""

    def version(response: http.client.HTTPResponse) -> str:
        told = [response.getheader(name, "") for name in ("Content-Length", "ETag", "Last-Modified")]
        return " ".join([*told, xxhash.xxh3_64_hexdigest(response.read(_VERSION_BYTES))])

    return _get(url, version)


def spool(stream: IO[bytes]) -> IO[bytes]:
    """Copies and closes `stream`."""
    with contextlib.ExitStack() as stack, stream:
        file = stack.enter_context(tempfile.TemporaryFile())
        shutil.copyfileobj(stream, file, 1 << 20)
        file.seek(0)
        stack.pop_all()
        return file


def _get(url: str, take: Callable[[http.client.HTTPResponse], Returned]) -> Returned:
    def attempt() -> Returned:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_S) as response:
            if is_multipart(response):
                raise InputError(f"{name} is a live camera, not a file; give it to predict as the only source")
            return take(response)

    name = shown(url)
    try:
        if "@" in url.split("/")[2]:  # urllib would look the password up as part of the host's name
            raise http.client.InvalidURL
        return with_retries(attempt, _may_pass, name)
    except http.client.IncompleteRead as error:
        raise InputError(f"{name} is cut short or damaged: {error}") from None
    except (http.client.InvalidURL, ValueError):
        raise InputError(f"{name} is not a valid URL; percent-encode it, and use no user:password@") from None
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f"cannot read {name}: {cause_of(error)}") from None


def _whole(response: http.client.HTTPResponse) -> IO[bytes]:
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(spool(response))
        _check_ended(response)
        stack.pop_all()
        return file


def _check_ended(response: http.client.HTTPResponse) -> None:
    if response.length:  # a connection that closes early looks like the end
        raise ConnectionError(f"the connection closed with {response.length:,} bytes to go")


def _may_pass(error: Exception) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code in PASSING_STATUSES
    cause = error.reason if isinstance(error, urllib.error.URLError) else error
    return isinstance(cause, ConnectionError | TimeoutError | http.client.IncompleteRead)
