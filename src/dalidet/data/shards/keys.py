"""Groups a tar's files into samples, wherever in the tar they lie."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dalidet.data.shards.tar import Member

IMAGE_EXTENSIONS = frozenset(
    {
        *("jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "webp", "tif", "tiff", "bmp", "dib", "gif"),
        *("avif", "heic", "heif", "hif", "jp2", "j2k", "jpf", "jpx", "ppm", "pgm", "pbm", "pnm", "pfm", "ras"),
        "dng",  # so that a raw photo is refused by name, and not overlooked
    }
)

# Hidden files, which include the ._ files of macOS, and WebDataset's __metadata__.
_SKIPPED = re.compile(r"(^|/)(\.[^/]*$|__MACOSX/)|^__[^/]*__($|/)")


class SampleEntry(NamedTuple):
    key: str
    members: dict[str, Member]  # by what follows the key, such as label.npy, with the extension in lower case
    repeated: str | None  # a member that is there twice


def extension(name: str) -> str:
    return name.rpartition(".")[2].lower()


def is_image(name: str) -> bool:
    return extension(name) in IMAGE_EXTENSIONS


def group(members: Iterable[Member]) -> list[SampleEntry]:
    """In order of first appearance. Files that belong to no image and no `.npy`, such as a README, are left out."""
    families: dict[str, list[Member]] = defaultdict(list)
    for member in members:
        folder, slash, base = member.name.rpartition("/")
        if "." in base and not _SKIPPED.search(member.name):
            families[folder + slash + base.partition(".")[0]].append(member)
    return [
        _entry(key, files)
        for root, family in families.items()
        for key, files in _split_dotted(root, family)
        if any(is_image(file.name) or extension(file.name) == "npy" for file in files)
    ]


def _split_dotted(root: str, family: list[Member]) -> Iterator[tuple[str, list[Member]]]:
    """WebDataset ends a key at its first dot, which would merge `cam.1.jpg` and `cam.2.jpg` into one sample.

    Where a `.npy` has a dot in common with an image beyond that, the dots are part of the keys.
    """
    if len(family) <= 3 and any(file.name.rpartition(".")[0] == root for file in family if is_image(file.name)):
        yield root, family  # the usual sample
        return
    shared = _prefixes(file for file in family if is_image(file.name))
    shared &= _prefixes(file for file in family if extension(file.name) == "npy")
    stems = {file.name.rpartition(".")[0] for file in family if is_image(file.name)}
    by_key: dict[str, list[Member]] = defaultdict(list)
    for file in family:
        by_key[max(_prefixes([file]) & shared, key=len, default=root)].append(file)
    if len(by_key) > 1 and root not in stems and not any(extension(file.name) == "npy" for file in by_key[root]):
        for file in by_key.pop(root):  # images whose labels are missing, each a sample of its own
            by_key[file.name.rpartition(".")[0]].append(file)
    yield from by_key.items()


def _prefixes(files: Iterable[Member]) -> set[str]:
    """Each name up to each dot in its last segment."""
    return {
        file.name[:index]
        for file in files
        for index in range(file.name.rfind("/") + 1, len(file.name))
        if file.name[index] == "."
    }


def _entry(key: str, files: list[Member]) -> SampleEntry:
    members: dict[str, Member] = {}
    repeated = None
    for file in files:
        stem, dot, last = file.name[len(key) + 1 :].rpartition(".")
        if (suffix := stem + dot + last.lower()) in members:
            repeated = file.name
        members[suffix] = file
    return SampleEntry(key, members, repeated)
