"""A folder of images without labels, read as a shard is."""

import functools
from pathlib import Path

from dalidet.data.listing import Role, search
from dalidet.data.shards.keys import extension, is_image
from dalidet.data.shards.sample import Sample
from dalidet.data.store import Shards, check_pack_finished, find_shards, shards_in
from dalidet.errors import InputError
from dalidet.interfaces import Resource


class ImageFolder(Resource):
    """The images in a folder and its subfolders, in order of their paths. A sample's key is its path in the folder."""

    categories = None

    def __init__(self, location: str) -> None:
        self.name = location
        self.paths = _images_under(location)
        if not self.paths:
            raise InputError(f"{location} holds neither images nor a .tar, .tar.gz or .tgz file")

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, position: int) -> Sample:
        path = self.paths[position]
        return Sample(path.relative_to(self.name).as_posix(), [extension(path.name)], functools.partial(_read, path))

    def portable(self, position: int) -> Sample:
        return self[position]

    def close(self) -> None:
        """A file is open only while it is read."""


def find_shards_or_images(patterns: Shards) -> list[str]:
    """As `find_shards`, except that a folder with no shard in it stands for itself, to be read as an `ImageFolder`."""
    return find_shards(patterns, _expand)


def _expand(pattern: str) -> list[str]:
    folder = Path(pattern).expanduser() if pattern.startswith("~/") else Path(pattern)
    if folder.is_dir():
        check_pack_finished(folder)
    return [str(folder.resolve())] if folder.is_dir() and not shards_in(folder) else find_shards(pattern)


def _images_under(folder: str) -> list[Path]:
    """A file that links give several names is there once, under its own if that is in the folder."""
    paths: dict[str, Path] = {}
    for node in sorted(search(folder, deep=True), key=lambda node: (node.is_link, node.path)):
        if node.role is Role.UNLISTED:
            raise InputError(f"cannot list {node.path}")
        if node.role is Role.FILE and "." in node.name and is_image(node.name):
            paths.setdefault(node.real, Path(node.path))
    return sorted(paths.values())


def _read(path: Path, _member: str, max_bytes: int) -> bytes:
    try:
        if (size := path.stat().st_size) > max_bytes:
            raise InputError(f"{path.name} has {size:,} bytes and the limit (max_file_bytes) is {max_bytes:,}")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
