"""From a shard, wherever it lies and however it is stored, to a plain tar file that can be read in any order."""

import contextlib
import http.client
import logging
import lzma
import shutil
import tempfile
import time
import urllib.error
import urllib.request
import zlib
from pathlib import Path
from typing import IO

from dalidet.data.compression import START_BYTES, Opener, opener_for
from dalidet.data.store import is_url, shown
from dalidet.errors import InputError

log = logging.getLogger(__name__)

_HTTP_TIMEOUT_S = 60
_RETRY_DELAYS_S = (0.25, 1, 2, 4, 8, 15, 30)
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}


def is_plain_tar(shard: str) -> bool:
    """Whether its members can be read where they lie, by any process of this machine."""
    if is_url(shard):
        return False
    with Path(shard).open("rb") as file:
        return not _opener(file, shard)


def check_compression(shard: str) -> None:
    """Raises `InputError` for a local file of a kind that is not read. Other faults show when it is opened."""
    with contextlib.suppress(OSError):
        if not is_url(shard) and Path(shard).is_file():
            is_plain_tar(shard)


def open_plain_tar(shard: str) -> IO[bytes]:
    """A remote or compressed shard is first copied to a temporary file that has no name."""
    try:
        file = _download(shard) if is_url(shard) else Path(shard).open("rb")  # noqa: SIM115
        return _decompressed(file, shard)
    except (EOFError, zlib.error, lzma.LZMAError, http.client.IncompleteRead) as error:
        raise InputError(f"{shown(shard)} is cut short or damaged: {error}") from None
    except (http.client.InvalidURL, UnicodeError):
        raise InputError(f"{shown(shard)} is not a valid URL; percent-encode it, and use no user:password@") from None
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f"cannot read {shown(shard)}: {getattr(error, 'strerror', None) or error}") from None


def _opener(file: IO[bytes], shard: str) -> Opener | None:
    start = file.read(START_BYTES)
    file.seek(0)
    return opener_for(start, shown(shard))


def _decompressed(file: IO[bytes], shard: str) -> IO[bytes]:
    """Closes `file` unless it returns it."""
    with contextlib.ExitStack() as stack:
        if not (opener := _opener(stack.enter_context(file), shard)):
            stack.pop_all()
            return file
        try:
            return _spool(opener(file))
        except OSError as error:
            if error.errno:  # the system's, such as a full disk; those of gzip and bz2 have no number
                raise
            raise EOFError(error) from None


def _download(url: str) -> IO[bytes]:
    for delay_s in _RETRY_DELAYS_S:
        try:
            return _download_once(url)
        except (OSError, http.client.IncompleteRead) as error:
            if not _may_pass(error):
                raise
            log.warning("cannot read %s (%s); trying again in %g s", shown(url), error, delay_s)
        time.sleep(delay_s)
    return _download_once(url)


def _download_once(url: str) -> IO[bytes]:
    response = urllib.request.urlopen(url, timeout=_HTTP_TIMEOUT_S)
    file = _spool(response)
    if response.length:  # a connection that closes early looks like the end
        file.close()
        raise ConnectionError(f"the connection closed with {response.length:,} bytes to go")
    return file


def _may_pass(error: Exception) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code in _PASSING_STATUSES
    cause = error.reason if isinstance(error, urllib.error.URLError) else error
    return isinstance(cause, ConnectionError | TimeoutError | http.client.IncompleteRead)


def _spool(stream: IO[bytes]) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        with stream:
            shutil.copyfileobj(stream, file, 1 << 20)
        file.seek(0)
    except BaseException:
        file.close()
        raise
    return file
