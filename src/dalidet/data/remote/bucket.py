"""Objects at s3:// and gs:// URLs: finding them, and reading ranges of one version."""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, Self, TypeVar

from braceexpand import UnbalancedBracesError, braceexpand

from dalidet.data.remote.object_stores import CONNECTIONS, SCHEMES, ObjectStore, Replaced, store_for
from dalidet.data.remote.retries import with_retries
from dalidet.data.stamp import DataChanged
from dalidet.errors import InputError
from dalidet.interfaces import Returned

Task = TypeVar("Task")


class NoSuchObject(InputError):
    """The store answered that there is nothing at the URL."""


class StoredObject(NamedTuple):
    """One version of an object. It holds nothing open, so it survives a fork."""

    url: str
    size: int
    version: str

    @classmethod
    def at(cls, url: str) -> Self:
        facts = _ask(url, lambda store, path: store.files.info(path))
        if facts["type"] != "file":
            raise NoSuchObject(f"{url} is a prefix, not an object")
        return cls(url, int(facts["size"]), str(facts[store_for(url).version_field]))

    def read(self, start: int, end: int) -> bytes:
        """In one request. Raises `DataChanged` if the object has been replaced or removed."""
        if (end := min(end, self.size)) <= start:
            return b""
        try:
            data = _ask(self.url, lambda store, path: store.read(path, self.version, start, end))
        except (NoSuchObject, Replaced):
            raise DataChanged.at(self.url) from None
        if len(data) != end - start:
            raise InputError(f"cannot read {self.url}: asked for {end - start:,} bytes, the store sent {len(data):,}")
        return data

    def check(self) -> None:
        """Raises `DataChanged` as `read` does."""
        with suppress(NoSuchObject):
            if self.at(self.url) == self:
                return
        raise DataChanged.at(self.url)


class Listing(NamedTuple):
    urls: list[str]  # sorted, and never empty
    is_prefix: bool = False  # rather than objects that were named or matched


def is_in_bucket(location: str) -> bool:
    return location.startswith(SCHEMES)


def expand_braces(pattern: str) -> list[str]:
    try:
        return list(braceexpand(pattern, escape=False))
    except UnbalancedBracesError:
        return [pattern]


def is_glob(pattern: str) -> bool:
    return bool(re.search(r"[*?[]", pattern))


def list_objects(url: str, *, deep: bool) -> Listing:
    """Of an object, a glob or a prefix, which is taken as a folder; `deep` adds the folders in it."""
    if is_glob(url):
        return Listing(_matches(url))
    if not url.endswith("/") and _ask(url, lambda store, path: store.files.info(path))["type"] == "file":
        return Listing([url])
    if not (urls := _under(url, deep=deep)):
        raise NoSuchObject(f"there are no objects {'under' if deep else 'directly under'} {url}")
    return Listing(urls, is_prefix=True)


def side_by_side(request: Callable[[Task], Returned], tasks: Sequence[Task]) -> list[Returned]:
    """As `map`, with the requests' delays overlapping. The first goes alone, and makes the connection."""
    values = list(map(request, tasks[:1]))
    if len(tasks) > 1:
        with ThreadPoolExecutor(CONNECTIONS, "dalidet-request") as pool:
            values += pool.map(request, tasks[1:])
    return values


def _matches(pattern: str) -> list[str]:
    """fsspec's own glob passes over a folder that it fails to list."""
    folder = re.split(r"[*?[]", pattern)[0].rpartition("/")[0] + "/"
    if folder in SCHEMES:
        raise InputError(f"{_without_password(pattern)} has a wildcard in its bucket; name the bucket, or use braces")
    rest = pattern.removeprefix(folder)
    urls = _under(folder, deep="/" in rest or "**" in rest)

    from fsspec.utils import glob_translate

    try:
        wanted = re.compile(glob_translate(rest.rstrip("/") + "/**" if rest.endswith("/") else rest))
    except ValueError as error:
        raise InputError(f"{pattern} is not a valid glob: {error}") from None
    if pattern in urls:
        return [pattern]
    if not (urls := [url for url in urls if wanted.match(url.removeprefix(folder))]):
        raise NoSuchObject(f"no object matches {pattern}")
    return urls


def _under(folder: str, *, deep: bool) -> list[str]:
    def listed(store: ObjectStore, path: str) -> Any:
        return store.files.find(path, detail=True).values() if deep else store.files.ls(path, detail=True)

    scheme = folder.partition(":")[0]
    names = (facts["name"] for facts in _ask(folder, listed) if facts["type"] == "file")
    return sorted(f"{scheme}://{name}" for name in names if not name.endswith("/"))  # consoles mark folders so


def _ask(url: str, request: Callable[[ObjectStore, str], Returned]) -> Returned:
    path = url.partition("://")[2]
    if not re.match(r"[\w.-]+(/|$)", path):
        raise InputError(f"{_without_password(url)} does not start with a bucket's name alone, as s3://bucket/key does")
    store = store_for(url)
    try:
        return with_retries(lambda: request(store, path), store.may_pass, url)
    except Replaced:
        raise
    except FileNotFoundError:
        raise NoSuchObject(_what_is_missing(store, url)) from None
    except Exception as error:  # the libraries under fsspec share no base class
        cause = " ".join(str(getattr(error, "strerror", None) or error).split()) or type(error).__name__
        advice = f"; {store.credentials_advice}" if store.is_refusal(error) else ""
        raise InputError(f"cannot read {url}: {_without_password(cause)}{advice}") from None


def _what_is_missing(store: ObjectStore, url: str) -> str:
    bucket = url.split("/")[2]
    try:
        store.files.info(bucket)
    except FileNotFoundError:
        return f"cannot read {url}: there is no bucket called {bucket}"
    except Exception:  # the right to read objects does not include that to see their bucket
        pass
    return f"there is no object at {url}"


def _without_password(text: str) -> str:
    return re.sub(r"//\S*@", "//", text)
