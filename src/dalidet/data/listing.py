"""Finds the files behind a name or a glob, by one set of rules on disk and in buckets.

- A segment that exists as it is written is no glob. Otherwise `*`, `?` and `[]` match in one name, and `**` any depth.
- Hidden names are not searched, and only a pattern that begins with a dot matches them.
- Links are followed, but each folder is searched once, by the path with the fewest links.
"""

import fnmatch
import heapq
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from dalidet.data.addresses import shown
from dalidet.data.remote.bucket import contents_of, expand_braces, is_in_bucket, stored_at
from dalidet.errors import InputError

_HIDDEN = (".", "__MACOSX")
_ANY_DEPTH = "**"


class Role(Enum):
    FILE = auto()  # or whatever else is no folder
    FOLDER = auto()
    HIDDEN = auto()  # a file, or a folder with all that it holds
    REPEATED = auto()  # a folder that is searched under another name, or a link to a folder above itself
    UNLISTED = auto()  # a folder that cannot be listed


class Node(NamedTuple):
    path: str  # as typed, followed by the names below it
    real: str  # absolute and without links, or a URL
    role: Role
    is_link: bool = False
    version: str = ""  # of an object

    @property
    def name(self) -> str:
        return os.path.basename(self.path)  # noqa: PTH119


def is_glob(pattern: str) -> bool:
    return bool(re.search(r"[*?[]", pattern))


def alternatives(pattern: str) -> list[str]:
    """What its braces stand for, unless it exists as it is written."""
    names = expand_braces(pattern)
    with suppress(InputError):  # naming objects needs no right to list their bucket
        if len(names) > 1 and not pattern.startswith(("http://", "https://")) and _tree_of(pattern).at(pattern):
            return [pattern]
    return names


def search(pattern: str, *, deep: bool, is_barred: Callable[[str], bool] = lambda _: False) -> Iterator[Node]:
    """What `pattern` names or matches, in no order. With `deep` a folder gives all that lies under it, not itself.

    `is_barred` takes a real path, and keeps it out of the search.
    """
    return _Search(pattern, deep, is_barred).run()


def children(folder: Node) -> list[Node]:
    return list(_tree_of(folder.path).children(folder, deep=False))


class _Disk:
    def at(self, path: str) -> list[Node]:
        """Through `os.path`, which is several times as fast as `Path`, and does not raise at a loop of links."""
        if not os.path.lexists(path or "."):
            return []
        role = Role.FOLDER if os.path.isdir(path or ".") else Role.FILE  # noqa: PTH112
        return [Node(path, os.path.realpath(path), role, os.path.islink(path))]  # noqa: PTH114

    def named(self, folder: Node, name: str) -> list[Node]:
        return self.at(os.path.join(folder.path, name))  # noqa: PTH118

    def children(self, folder: Node, *, deep: bool) -> Iterator[Node]:
        typed, real = (os.path.join(path, "") for path in (folder.path, folder.real))  # noqa: PTH118
        with os.scandir(folder.real) as listing:
            for one in listing:
                if one.is_symlink():
                    yield from self.at(typed + one.name)
                else:
                    yield Node(typed + one.name, real + one.name, Role.FOLDER if one.is_dir() else Role.FILE)


class _Bucket:
    """A `deep` listing also learns the folders below, so that they cost no requests of their own."""

    def __init__(self) -> None:
        self._listed: dict[str, dict[str, list[Node]]] = {}  # a key may also be the name of a folder

    def at(self, path: str) -> list[Node]:
        one = stored_at(path)
        return [Node(one.url, one.url, Role.FOLDER if one.is_prefix else Role.FILE, version=one.version)] if one else []

    def named(self, folder: Node, name: str) -> list[Node]:
        if folder.path in self._listed:
            return self._listed[folder.path].get(name, [])
        return self.at(f"{folder.path}/{name}")

    def children(self, folder: Node, *, deep: bool) -> Iterator[Node]:
        if folder.path not in self._listed:
            self._list(folder.path, deep)
        return (node for nodes in self._listed[folder.path].values() for node in nodes)

    def _list(self, top: str, deep: bool) -> None:
        listed: dict[str, dict[str, list[Node]]] = defaultdict(dict, {top: {}})
        folders = {top}

        def add(node: Node) -> None:
            parent, _, name = node.path.rpartition("/")
            listed[parent].setdefault(name, []).append(node)

        for one in contents_of(top, deep=deep):
            if not one.is_prefix:
                add(Node(one.url, one.url, Role.FILE, version=one.version))
            folder = one.url if one.is_prefix else one.url.rpartition("/")[0]
            while folder not in folders:
                folders.add(folder)
                add(Node(folder, folder, Role.FOLDER))
                folder = folder.rpartition("/")[0]
        self._listed |= listed


def _tree_of(path: str) -> _Disk | _Bucket:
    return _Bucket() if is_in_bucket(path) else _Disk()


class _Search:
    def __init__(self, pattern: str, deep: bool, is_barred: Callable[[str], bool]) -> None:
        self._tree, self._deep, self._is_barred = _tree_of(pattern), deep, is_barred
        self._wants_folders = pattern.endswith("/")
        self._top, rest = _split(pattern)
        self._segments = [segment for segment in rest.split("/") if segment]
        if self._segments[-1:] == [_ANY_DEPTH]:
            self._segments, self._deep, self._wants_folders = self._segments[:-1], True, True
        # The links crossed, the path, the segments matched, and the folder. The first three are the order of the work.
        self._waiting: list[tuple[int, str, int, Node]] = []

    def run(self) -> Iterator[Node]:
        for node in self._tree.at(self._top):
            yield from self._reach(node, 0, 0)
        searched: dict[tuple[str, int], str] = {}
        while self._waiting:
            links, path, matched, folder = heapq.heappop(self._waiting)
            if (folder.real, matched) in searched:
                if searched[folder.real, matched] != path:
                    yield folder._replace(role=Role.REPEATED)
                continue
            searched[folder.real, matched] = path
            try:
                yield from self._search(folder, links, matched)
            except OSError:
                yield folder._replace(role=Role.UNLISTED)

    def _reach(self, node: Node, links: int, matched: int) -> Iterator[Node]:
        """Gives a node that matches the whole pattern, and queues a folder that is still to be searched."""
        is_whole = matched == len(self._segments)
        if self._is_barred(node.real):
            return
        if node.role is Role.FOLDER and (self._deep or not is_whole):
            heapq.heappush(self._waiting, (links + node.is_link, node.path, matched, node))
        elif is_whole and (node.role is Role.FOLDER or not self._wants_folders):
            yield node

    def _search(self, folder: Node, links: int, matched: int) -> Iterator[Node]:
        if matched == len(self._segments):
            yield from self._walk(folder, links, matched)
            return
        segment, is_last = self._segments[matched], matched + 1 == len(self._segments)
        named = [] if segment == _ANY_DEPTH else self._tree.named(folder, segment)
        if named or not is_glob(segment):
            for node in named:
                yield from self._reach(node, links, matched + 1)
            return
        inside: Iterable[Node] = self._tree.children(folder, deep=not is_last)
        if segment == _ANY_DEPTH:
            yield from self._reach(folder._replace(is_link=False), links, matched + 1)
            inside = (node for node in inside if node.role is Role.FOLDER)
        for node in inside:
            is_seen = segment.startswith(".") or not node.name.startswith(_HIDDEN)
            if is_seen and fnmatch.fnmatchcase(node.name, segment):
                yield from self._enter(folder, node, links, matched + (segment != _ANY_DEPTH))

    def _walk(self, folder: Node, links: int, matched: int) -> Iterator[Node]:
        for node in self._tree.children(folder, deep=True):
            if self._is_barred(node.real):
                continue
            if node.name.startswith(_HIDDEN):
                yield node._replace(role=Role.HIDDEN)
            elif node.role is Role.FILE:
                yield node
            else:
                yield from self._enter(folder, node, links, matched)

    def _enter(self, folder: Node, node: Node, links: int, matched: int) -> Iterator[Node]:
        if node.is_link and f"{folder.real}{os.sep}".startswith(node.real.rstrip(os.sep) + os.sep):
            yield node._replace(role=Role.REPEATED)
        else:
            yield from self._reach(node, links, matched)


def _split(pattern: str) -> tuple[str, str]:
    """Before the first segment that may be a glob."""
    if not is_glob(pattern):
        return pattern, ""
    pattern = pattern.replace(os.sep, "/")
    top = pattern[: re.split(r"[*?[]", pattern)[0].rfind("/") + 1]
    if is_in_bucket(pattern) and top.endswith("://"):
        raise InputError(f"{shown(pattern)} has a wildcard in its bucket; name the bucket, or use braces")
    return top, pattern.removeprefix(top)
