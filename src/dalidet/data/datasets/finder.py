"""Finds the pictures that annotations name, often by the paths of another machine."""

import functools
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

from dalidet.data.datasets.splits import kind_of, kind_of_path
from dalidet.data.shards.keys import is_image


def files_under(folder: Path, _above: frozenset[Path] = frozenset()) -> list[Path]:
    """In order, and through links. Hidden files and folders, such as the `._` files of macOS, are no part of a set."""
    if (real := folder.resolve()) in _above or not folder.is_dir():
        return []
    with os.scandir(folder) as listing:
        visible = (one for one in listing if not one.name.startswith((".", "__MACOSX")))
        entries = sorted((one.name, Path(one).is_dir() if one.is_symlink() else one.is_dir()) for one in visible)
    return [
        file
        for name, is_folder in entries
        for file in (files_under(folder / name, _above | {real}) if is_folder else [folder / name])
    ]


def images_under(folder: Path) -> list[Path]:
    return [file for file in files_under(folder) if file.suffix and is_image(file.name)]


def as_path(written: str) -> PurePosixPath:
    """From a path of any system, or a URL. Label Studio gives a local file as the parameter `d`."""
    written = written.replace("\\", "/")
    if re.match(r"\w\w+://|/data/local-files/", written):
        url = urlsplit(written)
        written = parse_qs(url.query).get("d", [unquote(url.path)])[0]
    return PurePosixPath(written)


def tails(path: PurePosixPath) -> list[PurePosixPath]:
    """Without its first segment, without its first two, and so on."""
    return [PurePosixPath(*path.parts[start:]) for start in range(1, len(path.parts))]


class Finder:
    """A name counts from the first of `bases` that holds any. Failing that, it is sought in all of `root`.

    There it gets the file whose path ends most like it, unless two are as like it, or that file is another name's or
    lies in another split than `split`.
    """

    def __init__(self, root: Path, bases: Sequence[Path] = (), split: str | None = None, *, only_root: bool = False):
        self._root, self._bases, self._split, self._only_root = root, [*bases, root], split, only_root
        self._taken: set[Path] = set()
        self._ranks = functools.cache(self._ranks_for)

    def find(self, names: Iterable[str], *, any_extension: bool = False) -> dict[str, Path | str]:
        """For each name its file, or why it has none."""
        paths = {name: as_path(name) for name in names}
        relative = [path for path in paths.values() if not path.is_absolute()]
        base = next((one for one in self._bases if any(self._is_free(one / path) for path in relative)), None)
        places = {name: (base or self._root) / path for name, path in paths.items()}
        found: dict[str, Path | str] = {name: place for name, place in places.items() if self._is_free(place)}
        self._taken.update(places[name] for name in found)
        settled = {paths[name].parent for name in found}  # a file that is missing from these is not somewhere else
        sought = {
            name: self._seek(path, places[name].parent if path.parent in settled else None, any_extension)
            for name, path in paths.items()
            if name not in found
        }
        best: dict[Path | str, int] = defaultdict(int)
        for file, likeness in sought.values():
            best[file] = max(best[file], likeness)
        claims = Counter(sought.values())
        for name, (file, likeness) in sought.items():
            is_shared = isinstance(file, Path) and (likeness < best[file] or claims[file, likeness] > 1)
            found[name] = f"{name} may be {file}, but so may another name" if is_shared else file
        self._taken.update(file for file in found.values() if isinstance(file, Path))
        return found

    def holds(self, path: PurePosixPath) -> bool:
        """Whether a free file lies at just this path from the root."""
        return not path.is_absolute() and self._is_free(self._root / path)

    def unclaimed(self) -> list[Path]:
        return [file for file in self._files if file not in self._taken]

    def _is_free(self, place: Path) -> bool:
        if self._only_root and not Path(os.path.normpath(place.absolute())).is_relative_to(self._absolute_root):
            return False
        return place not in self._taken and os.path.isfile(place)  # noqa: PTH113 - it takes any name, however odd

    def _seek(self, path: PurePosixPath, within: Path | None, any_extension: bool) -> tuple[Path | str, int]:
        folders, name = self._ranks(path.parent, within), _plain(path.name)
        ranks = {
            file: (*rank, file.name == path.name)
            for file, folder, its_name in self._by_stem[_plain(path.stem)]
            if (rank := folders(folder)) and (any_extension or its_name == name) and file not in self._taken
        }
        if not ranks:
            return f"{path} is not in {within or self._root}", 0
        best = max(ranks.values())
        first, *others = (file for file, rank in ranks.items() if rank == best)
        return f"{path} may be {first} or {others[0]}" if others else first, best[0]

    def _ranks_for(self, written: PurePosixPath, within: Path | None) -> Callable[[Path], tuple[int, ...]]:
        """How well each folder suits the names in `written`; empty for one that they cannot be in."""
        own = kind_of_path(written.parts[-2:])
        split, top = own or kind_of(self._split or ""), self._absolute_root.name if own else ""

        @functools.cache
        def rank(folder: Path) -> tuple[int, ...]:
            its_split = kind_of_path([top, *folder.relative_to(self._root).parts])
            if not folder.is_relative_to(within or self._root) or split not in (its_split or split, None):
                return ()
            likeness = _common_end(written.parts, folder.absolute().parts)
            return likeness, folder == self._root / written, its_split == split is not None

        return rank

    @functools.cached_property
    def _absolute_root(self) -> Path:
        return Path(os.path.normpath(self._root.absolute()))

    @functools.cached_property
    def _files(self) -> list[Path]:
        return images_under(self._root)

    @functools.cached_property
    def _by_stem(self) -> dict[str, list[tuple[Path, Path, str]]]:
        files, folders = defaultdict(list), dict[Path, Path]()
        for file in self._files:
            files[_plain(file.stem)].append((file, folders.setdefault(file.parent, file.parent), _plain(file.name)))
        return files


def _common_end(first: Sequence[str], second: Sequence[str]) -> int:
    pairs = list(zip(first[::-1], second[::-1], strict=False))
    return next((count for count, (one, other) in enumerate(pairs) if one != other), len(pairs))


def _plain(name: str) -> str:
    """Windows ignores case, and macOS takes accents apart."""
    return unicodedata.normalize("NFKC", name).casefold().strip()
