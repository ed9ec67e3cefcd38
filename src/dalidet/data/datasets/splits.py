"""The many names of a data set's splits, and the choice of one."""

import logging
import re
from collections.abc import Collection
from pathlib import Path

from dalidet.errors import InputError

log = logging.getLogger(__name__)

_KINDS = {"val": r"val|valid|validation|minival", "test": r"test|testing", "train": r"train|training|trainval"}
_FILLERS = {"annotations", "data", "dev", "images", "instances", "labels", "obj", "set", "split"}


def kind_of(name: str, *, loosely: bool = False) -> str | None:
    """val, test or train, for a name such as `Validation` or `train2017`. Only loosely for `train_station`."""
    words = [word for word in re.findall(r"[a-z]+", name.lower()) if word not in _FILLERS]
    kinds = [next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, word)), None) for word in words]
    return next(filter(None, kinds[::-1]), None) if loosely or all(kinds) else None


def kind_of_path(segments: Collection[str]) -> str | None:
    """By the last segment that has one."""
    return next(filter(None, map(kind_of, list(segments)[::-1])), None)


def matching(wanted: str, names: Collection[str]) -> list[str]:
    """The names that `wanted` may mean, by the strictest rule that finds any."""
    word = re.compile(rf"(?<![a-z]){re.escape(wanted)}(?![a-z])", re.IGNORECASE)
    is_plain = kind_of(wanted) and wanted.isalpha() and wanted.lower() not in ("trainval", "minival")
    return (
        [name for name in names if name == wanted]
        or [name for name in names if word.search(name)]
        or [name for name in names if is_plain and kind_of(name, loosely=True) == kind_of(wanted)]
    )


def choose_split(names: Collection[str], wanted: str | None, holder: Path, remarks: list[str]) -> str:
    """By default the one for validation, else that for testing, else for training, else the only one."""
    if wanted:
        chosen = matching(wanted, names)
    else:
        chosen = next(filter(None, (matching(kind, names) for kind in _KINDS)), list(names))
    if not chosen:
        raise InputError(f"{holder} has no split {wanted or 'val'}; it has {', '.join(names) or 'none'}")
    if len(chosen) > 1:
        advice = "give one of these names in full" if wanted else "choose one with --split"
        raise InputError(f"{holder} has the splits {', '.join(chosen)}; {advice}")
    others = ", ".join(name for name in names if name != chosen[0])
    if not wanted and kind_of(chosen[0], loosely=True) in ("test", "train"):
        log.warning("%s has no split for validation; packing %s", holder, chosen[0])
    if others:
        remarks.append(f"This is the split {chosen[0]}, without {others}")
    return chosen[0]


def in_split(files: list[Path], folder: Path, wanted: str | None, remarks: list[str]) -> list[Path] | None:
    """Those of one split, where every file lies in a subfolder that is named as a split; else None."""
    tops = {file: file.relative_to(folder).parts[0] for file in files}
    if not files or any(file.parent == folder or not kind_of(top) for file, top in tops.items()):
        return None
    chosen = choose_split(sorted(set(tops.values())), wanted, folder, remarks)
    return [file for file, top in tops.items() if top == chosen]


def sibling_splits(path: Path) -> list[Path]:
    """What stands in the place of `path` in the other splits: `train/labels` for `val/labels`."""
    path = path.absolute()
    for place in (path, path.parent):
        if kind_of(place.stem if place.is_file() else place.name):
            others = (one / path.relative_to(place) for one in sorted(place.parent.iterdir()) if kind_of(one.name))
            return [one for one in others if one != path and one.suffix == path.suffix and one.exists()]
    return []
