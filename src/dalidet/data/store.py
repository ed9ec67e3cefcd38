"""From what the user typed to a list of shards, and from a shard to a plain tar file that can be read anywhere."""

import glob
import gzip
import http.client
import re
import shutil
import tempfile
import urllib.request
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from braceexpand import UnbalancedBracesError, braceexpand

from dalidet.errors import InputError

Shards = str | Path | Iterable[str | Path]

_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_GZIP = b"\x1f\x8b"
_HTTP_TIMEOUT_S = 60


def find_shards(patterns: Shards) -> list[str]:
    """Files, folders, brace patterns, globs and HTTP URLs, in the order given. A name is never run as a command."""
    typed = [patterns] if isinstance(patterns, str | Path) else patterns
    shards = [shard for pattern in typed for shard in _expand(str(pattern))]
    if not shards:
        raise InputError("no shards were given")
    seen = set()
    for shard in shards:
        if shard in seen:
            raise InputError(f"{shown(shard)} is given twice, which would count its samples twice")
        seen.add(shard)
    return shards


def is_url(shard: str) -> bool:
    return shard.startswith(("http://", "https://"))


def shards_in(folder: Path) -> list[str]:
    return sorted(
        str(file)
        for file in folder.iterdir()
        if file.name.lower().endswith(_SUFFIXES) and not file.name.startswith(".")
    )


def shown(shard: str) -> str:
    """The name for messages and results: a URL loses its password and its query, which may be a signature."""
    return re.sub(r"//[^/]*@", "//", shard).partition("?")[0] if is_url(shard) else shard


def is_plain_tar(shard: str) -> bool:
    """Whether its members can be read where they lie, by any process of this machine."""
    if is_url(shard):
        return False
    with Path(shard).open("rb") as file:
        return file.read(len(_GZIP)) != _GZIP


def open_plain_tar(shard: str) -> IO[bytes]:
    """A remote or compressed shard is first copied to a temporary file, so that members can be read in any order."""
    try:
        if is_url(shard):
            file = _spool(urllib.request.urlopen(shard, timeout=_HTTP_TIMEOUT_S))
        else:
            file = Path(shard).open("rb")  # noqa: SIM115
        compressed = file.read(len(_GZIP)) == _GZIP
        file.seek(0)
        if not compressed:
            return file
        with file:
            return _spool(gzip.open(file))
    except (EOFError, zlib.error, gzip.BadGzipFile, http.client.IncompleteRead) as error:
        raise InputError(f"{shown(shard)} is cut short or damaged: {error}") from None
    except (http.client.InvalidURL, UnicodeError):
        raise InputError(f"{shown(shard)} is not a valid URL; percent-encode it, and use no user:password@") from None
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f"cannot read {shown(shard)}: {getattr(error, 'strerror', None) or error}") from None


def _spool(stream: IO[bytes] | gzip.GzipFile) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        with stream:
            shutil.copyfileobj(stream, file, 1 << 20)
        file.seek(0)
    except BaseException:
        file.close()
        raise
    return file


def _expand(pattern: str) -> list[str]:
    if not is_url(pattern) and Path(pattern).exists():
        return _shards_at(pattern)
    try:
        names = list(braceexpand(pattern, escape=False))
    except UnbalancedBracesError:
        names = [pattern]
    if is_url(pattern):
        return names
    if re.match(r"pipe:|\w+://", pattern):
        raise InputError(f"{pattern.partition(':')[0]}: sources are not read; give files, folders or HTTP URLs")
    shards = []
    for name in map(str, (Path(name).expanduser() for name in names)):
        matches = [name] if Path(name).exists() else sorted(glob.glob(name))  # noqa: PTH207
        if not matches:
            raise InputError(f"there is no shard at {name}")
        shards += [shard for match in matches for shard in _shards_at(match)]
    return shards


def _shards_at(name: str) -> list[str]:
    path = Path(name).resolve()
    if not path.is_dir():
        return [str(Path(name).absolute().parent.resolve() / Path(name).name)]
    if not (shards := shards_in(path)):
        raise InputError(f"{name} holds no .tar, .tar.gz or .tgz file; dalidet pack makes them")
    return shards
