"""Annotation formats. A module here that defines `FORMAT` adds one."""

import dataclasses
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dalidet.data.datasets.dataset import Dataset
from dalidet.data.datasets.source import PackSource
from dalidet.data.datasets.splits import choose_split, kind_of
from dalidet.errors import InputError
from dalidet.plugins import definitions

_ANNOTATION_FILE = re.compile(r"[^.].*\.(json|ya?ml|data|xml)", re.IGNORECASE)
_ARCHIVES = (b"PK\x03\x04", b"\x1f\x8b", b"7z\xbc\xaf", b"Rar!", b"\xfd7zXZ")
_DEPTH = 3  # of the folders around a data set


@dataclass(frozen=True)
class Format:
    name: str
    read: Callable[[PackSource], Dataset]
    takes: Callable[[PackSource], bool]  # a file or a folder
    last_resort: Callable[[PackSource], bool] = lambda _: False  # a folder in which no format has found anything
    has_splits: bool = False
    takes_box_format: bool = False


def read_dataset(source: PackSource) -> Dataset:
    """`source` is an annotation file, or a folder that holds one data set or its splits."""
    if not source.path.exists():
        raise InputError(f"there is no file or folder at {source.path}")
    if source.images and not source.images.is_dir():
        raise InputError(f"--images names {source.images}, which is not a folder")
    if source.path.is_file() and not source.path.stat().st_size:
        raise InputError(f"{source.path} is empty")
    remarks: list[str] = []
    if not (found := _in_folder(source, remarks, _DEPTH) if source.path.is_dir() else _taken(source)):
        if source.start.startswith(_ARCHIVES) or source.start[257:262] == b"ustar":
            raise InputError(f"{source.path} is an archive; unpack it, and pack the folder")
        names = ", ".join(one.name for one in _formats())
        raise InputError(f"{source.path} holds no annotations in a format that dalidet reads: {names}")
    reader, source = found
    if source.box_format and not reader.takes_box_format:
        raise InputError(f"{source.path} is {reader.name}, which fixes how a box is written; leave out --box-format")
    if not reader.has_splits:
        source.check_is_one_split()
    dataset = reader.read(source)
    dataset.remarks[:0] = remarks
    return dataset


def _formats() -> list[Format]:
    return list(definitions(__name__, "FORMAT").values())


def _taken(source: PackSource) -> tuple[Format, PackSource] | None:
    return next(((one, source) for one in _formats() if one.takes(source)), None)


def _in_folder(source: PackSource, remarks: list[str], depth: int) -> tuple[Format, PackSource] | None:
    own, below = _annotation_files(source.path), _annotation_files(source.path / "annotations")
    if found := _taken(source):
        unread = [file for file in own + below if file.suffix.lower() != ".xml"]
    else:
        found = _among_files(source, own, remarks)
        unread, found = below if found else [], found or _among_files(source, below, remarks)
    if found:
        remarks += [f"This is the folder's {found[0].name}; {file} was not read" for file in unread[:5]]
        return found
    folders = {path.name: path for path in sorted(source.path.glob("[!._]*")) if path.is_dir()}
    inner = []
    if (splits := [name for name in folders if kind_of(name)]) and depth:
        choice: list[str] = []
        path = folders[choose_split(splits, source.split, source.path, choice)]
        if found := _in_folder(dataclasses.replace(source, path=path, split=None), choice, depth - 1):
            others = ", ".join(name for name in folders if name not in splits)
            remarks += choice + ([f"These folders are not splits, and were not read: {others}"] if others else [])
            return found
    elif last := next((one for one in _formats() if one.last_resort(source)), None):
        return last, source
    elif depth:
        inner = [_in_folder(dataclasses.replace(source, path=path), remarks, depth - 1) for path in folders.values()]
    return _only(source, list(filter(None, inner))) or next(
        ((one, source) for one in _formats() if one.last_resort(source)), None
    )


def _annotation_files(folder: Path) -> list[Path]:
    files = sorted(path for path in folder.glob("*") if _ANNOTATION_FILE.fullmatch(path.name))
    return [file for file in files if file.name.startswith("instances_")] or files  # not COCO's captions


def _among_files(source: PackSource, files: list[Path], remarks: list[str]) -> tuple[Format, PackSource] | None:
    splits = {file.stem: file for file in files if file.suffix in (".json", ".xml")}
    if len(splits) == len(files) > 1 and all(
        kind_of(stem, loosely=True) or stem.startswith("instances_") for stem in splits
    ):
        chosen = splits[choose_split(list(splits), source.split, source.path, remarks)]
        return _taken(dataclasses.replace(source, path=chosen, split=None))
    return _only(source, list(filter(None, (_taken(dataclasses.replace(source, path=file)) for file in files))))


def _only(source: PackSource, found: list[tuple[Format, PackSource]]) -> tuple[Format, PackSource] | None:
    if len(found) > 1:
        held = ", ".join(str(one.path.relative_to(source.path)) for _, one in found[:5])
        raise InputError(f"{source.path} holds {held}; name the one to pack")
    return found[0] if found else None
