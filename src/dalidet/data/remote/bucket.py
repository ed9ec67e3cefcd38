"""Objects at s3:// and gs:// URLs: finding them, and reading ranges of one version."""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, Self, TypeVar

from braceexpand import UnbalancedBracesError, braceexpand

from dalidet.data.addresses import shown
from dalidet.data.remote.object_stores import CONNECTIONS, SCHEMES, ObjectStore, Replaced, store_for
from dalidet.data.remote.retries import cause_of, with_retries
from dalidet.data.stamp import DataChanged
from dalidet.errors import InputError
from dalidet.interfaces import Returned

Task = TypeVar("Task")


class NoSuchObject(InputError):
    """The store answered that there is nothing at the URL."""


class NoSuchBucket(NoSuchObject):
    pass


class StoredObject(NamedTuple):
    """One version of an object. It holds nothing open, so it survives a fork."""

    url: str
    size: int
    version: str

    @classmethod
    def at(cls, url: str) -> Self:
        facts = _ask(url, lambda store, path: store.files.info(path))
        if facts["type"] != "file":
            raise NoSuchObject(f"{shown(url)} is a prefix, not an object")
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


class Listed(NamedTuple):
    """An object, or a prefix of other objects, which is taken as a folder."""

    url: str  # without a final slash
    is_prefix: bool = False
    version: str = ""


def is_in_bucket(location: str) -> bool:
    return location.startswith(SCHEMES)


def expand_braces(pattern: str) -> list[str]:
    try:
        return list(braceexpand(pattern, escape=False))
    except UnbalancedBracesError:
        return [pattern]


def stored_at(url: str) -> Listed | None:
    """A URL that ends in a slash is taken as a prefix without asking. So is an empty object with others under it."""
    if url.endswith("/"):
        return Listed(url.rstrip("/"), is_prefix=True)
    try:
        facts = _ask(url, lambda store, path: store.files.info(path))
    except NoSuchBucket:
        raise
    except NoSuchObject:
        return None
    if facts["type"] != "file" or (not int(facts["size"]) and contents_of(url, deep=False)):
        return Listed(url, is_prefix=True)
    return Listed(url, version=str(facts[store_for(url).version_field]))


def contents_of(prefix: str, *, deep: bool) -> list[Listed]:
    """The objects and prefixes directly under `prefix` or, if `deep`, the objects at any depth.

    The empty objects with which consoles, Hadoop and others mark a folder are left out.
    """

    def listed(store: ObjectStore, path: str) -> Any:
        return store.files.find(path, detail=True).values() if deep else store.files.ls(path, detail=True)

    try:
        answer = _ask(f"{prefix}/", listed)
    except NoSuchBucket:
        raise
    except NoSuchObject:
        return []
    scheme, field = prefix.partition(":")[0], store_for(prefix).version_field
    found, empty, folders = [], set(), set()
    for facts in answer:
        url, is_prefix = f"{scheme}://{facts['name']}", facts["type"] != "file"
        if not url.startswith(f"{prefix}/") or url == f"{prefix}/":
            continue
        folder = url.rstrip("/") if is_prefix else url.rpartition("/")[0]
        while len(folder) > len(prefix) and folder not in folders:
            folders.add(folder)
            folder = folder.rpartition("/")[0]
        if is_prefix:
            found.append(Listed(url.rstrip("/"), is_prefix=True))
        elif not url.endswith(("/", "_$folder$")):
            found.append(Listed(url, version=str(facts.get(field, ""))))
            if not int(facts["size"]):
                empty.add(url)
    markers = empty & folders
    return [one for one in found if one.is_prefix or one.url not in markers]


def side_by_side(request: Callable[[Task], Returned], tasks: Sequence[Task]) -> list[Returned]:
    """As `map`, with the requests' delays overlapping. The first goes alone, and makes the connection."""
    values = list(map(request, tasks[:1]))
    if len(tasks) > 1:
        with ThreadPoolExecutor(CONNECTIONS, "dalidet-request") as pool:
            values += pool.map(request, tasks[1:])
    return values


def _ask(url: str, request: Callable[[ObjectStore, str], Returned]) -> Returned:
    path = url.partition("://")[2]
    if not re.match(r"[\w.-]+(/|$)", path):
        raise InputError(f"{shown(url)} does not start with a bucket's name alone, as s3://bucket/key does")
    store = store_for(url)
    try:
        return with_retries(lambda: request(store, path), store.may_pass, shown(url))
    except Replaced:
        raise
    except FileNotFoundError:
        raise _what_is_missing(store, url) from None
    except Exception as error:  # the libraries under fsspec share no base class
        advice = f"; {store.credentials_advice}" if store.is_refusal(error) else ""
        raise InputError(f"cannot read {shown(url)}: {cause_of(error)}{advice}") from None


def _what_is_missing(store: ObjectStore, url: str) -> NoSuchObject:
    bucket = url.split("/")[2]
    try:
        store.files.info(bucket)
    except FileNotFoundError:
        return NoSuchBucket(f"cannot read {shown(url)}: there is no bucket called {bucket}")
    except Exception:  # the right to read objects does not include that to see their bucket
        pass
    return NoSuchObject(f"there is no object at {shown(url)}")
