"""Ultralytics' `data.yaml`, also as Roboflow, CVAT and FiftyOne write it. Its `download` is never run."""

import os
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from dalidet.data.classes import Names
from dalidet.data.datasets.dataset import Dataset
from dalidet.data.datasets.finder import Finder, as_path, images_under, tails
from dalidet.data.datasets.formats import Format
from dalidet.data.datasets.source import PackSource, read_json
from dalidet.data.datasets.splits import choose_split, in_split, kind_of, kind_of_path
from dalidet.data.datasets.yolo_labels import Labelled
from dalidet.data.shards.keys import is_image
from dalidet.errors import InputError
from dalidet.files import read_text

_NULLS = ("", "~", "null", "Null", "NULL")


def read_yolo(source: PackSource) -> Dataset:
    path, settings = source.path, _settings(source.path)
    dataset = Dataset(_class_names(path, settings))
    if isinstance(info := settings.get("info"), dict) and info.get("model_labelled") == "true":
        dataset.model_labelled = True
    labelled = Labelled(dataset, _keypoint_shape(path, settings))
    dataset.sigmas = sigmas if isinstance(sigmas := settings.get("kpt_oks_sigmas", []), list) else [sigmas]
    splits = [key for key, value in settings.items() if _is_split(key, value) or key == source.split]
    if source.images and not splits:
        splits, settings = [source.split or "images"], {source.split or "images": "."}
    split = choose_split(splits, source.split, path, dataset.remarks)
    root = as_path(str(settings.get("path", "")))
    here, entries = path.absolute().parent, _entries(settings[split])
    images = [one for one in entries if _names_an_image(one) and not os.path.isdir(here / root / one)]  # noqa: PTH112
    if images:
        first = _locate(path, root, as_path(images[0]))
        home = first.parents[: len(as_path(images[0]).parts)][-1:] if first else ()
        bases = [] if source.images else [*home, here / root, here]
        labelled.add_named(images, path, Finder(source.images or here, bases, split, only_root=bool(source.images)))
    named = set(images)
    for entry in (as_path(one) for one in entries if one not in named):
        found = _locate(path, root, entry)
        if found and found.is_file():
            bases = [] if source.images else [found.parent, here / root, here, Path.cwd()]
            top = source.images or (here if found.is_relative_to(here) else found.parent)
            labelled.add_list(found, Finder(top, bases, split, only_root=bool(source.images)))
        elif source.images and entry.suffix != ".txt":
            folder = _folder_in(source.images, entry, split, dataset.remarks)
            labelled.add_folder(folder, found or path.parent / entry)
        elif found:
            labelled.add_folder(found)
        else:
            advice = "" if entry.suffix == ".txt" else "; correct it, or name the folder with --images"
            raise InputError(f"{path} names {path.parent / root / entry}, which does not exist{advice}")
    return labelled.finish()


def _settings(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.load(read_text(path), yaml.BaseLoader)  # every value stays text, a class called no too
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} is not a YOLO data.yaml: it has no names and no splits")
    return {key: value for key, value in settings.items() if value and value not in _NULLS}


def _is_split(key: str, value: Any) -> bool:
    """CVAT lets its users name them."""
    if key == "names" or not isinstance(value, str | list):
        return False
    is_listing = all(map(_names_an_image, _entries(value))) if isinstance(value, list) else value.endswith(".txt")
    return bool(kind_of(key)) or is_listing


def _entries(split: Any) -> list[str]:
    """Each a folder, a file that lists images, or an image."""
    return list(map(str, split if isinstance(split, list) else [split]))


def _names_an_image(entry: str) -> bool:
    return "." in entry and is_image(entry)


def _class_names(path: Path, settings: dict[str, Any]) -> Names:
    try:
        count = float(settings.get("nc", "nan"))
    except (ValueError, TypeError):
        count = -1
    if "nc" in settings and not (count.is_integer() and 0 < count <= 2**20):
        raise InputError(f"{path}: nc must be the number of classes, not {settings['nc']}")
    names = settings.get("names") or ("nc" in settings and [f"class_{number}" for number in range(int(count))])
    by_number = dict(enumerate(names)) if isinstance(names, list) else names
    if not by_number or not isinstance(by_number, dict):
        raise InputError(f"{path} has no names; list the classes, as in names: [cat, dog]")
    for number, name in by_number.items():
        if not (str(number).isdecimal() and int(number) <= 2**24 and isinstance(name, str)):
            raise InputError(f"{path}: names must map class numbers to text, and has {number}: {name}")
    if "nc" in settings and count != len(by_number):
        raise InputError(f"{path} has {len(by_number)} names, but nc is {count:g}")
    return {int(number): name for number, name in by_number.items()}


def _keypoint_shape(path: Path, settings: dict[str, Any]) -> tuple[int, int] | None:
    shape = settings.get("kpt_shape")
    if not shape:
        return None
    if not (isinstance(shape, list) and shape[1:] in (["2"], ["3"]) and str(shape[0]).isdecimal()):
        raise InputError(f"{path}: kpt_shape must be two whole numbers, the second 2 or 3, such as [17, 3]")
    return int(shape[0]), int(shape[1])


def _locate(path: Path, root: PurePosixPath, entry: PurePosixPath) -> Path | None:
    """Ultralytics counts `path:` from the working folder, else from its folder of data sets.

    Exports count it from the file or name a folder of another machine, and Roboflow writes a needless `../`.
    """
    here = path.absolute().parent

    def under(base: Path) -> Path | None:
        places = [base / entry, *([base / tails(entry)[0]] if entry.parts[:1] == ("..",) and tails(entry) else [])]
        return next((one.resolve() if ".." in one.parts else one for one in places if os.path.exists(one)), None)  # noqa: PTH110

    theirs = next(filter(None, (under(base / root) for base in (Path.cwd(), *_data_folders()))), None)
    own = under(here / root)
    if own and theirs and root.parts and own.resolve() != theirs.resolve():
        raise InputError(f"{path} names {root / entry}, which may be {own} or {theirs}; make its path: absolute")
    others = [here / "datasets" / root, here.parent / "datasets" / root, here.parent / root] if root.parts else []
    found = own or (theirs if root.parts else None) or next(filter(None, map(under, [here, *others])), None)
    return found or next((here / tail for tail in _sure_tails(entry) if (here / tail).exists()), None)


def _data_folders() -> list[Path]:
    home = os.environ.get("YOLO_CONFIG_DIR") or os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    with suppress(OSError, InputError, LookupError, TypeError):
        return [Path(read_json(Path(home, "Ultralytics", "settings.json"))["datasets_dir"])]
    return []


def _sure_tails(entry: PurePosixPath) -> list[PurePosixPath]:
    """Those that still name the split: `images` alone may hold them all."""
    return [tail for tail in tails(entry) if kind_of_path(tail.parts) == kind_of_path(entry.parts[-2:])]


def _folder_in(images: Path, entry: PurePosixPath, split: str, remarks: list[str]) -> Path:
    """The split's own folder, where --images names that or one above it."""
    for tail in [*([] if entry.is_absolute() or ".." in entry.parts else [entry]), *_sure_tails(entry)]:
        if tail.parts and (images / tail).is_dir():
            return images / tail
    files = images_under(images)
    if some := in_split(files, images, split if kind_of(split) else None, remarks):
        return images / some[0].relative_to(images).parts[0]
    kinds = {kind_of_path((*images.absolute().parts[-2:], *file.parent.relative_to(images).parts)) for file in files}
    if kind_of(split) and (others := kinds - {None, kind_of(split), kind_of_path(entry.parts)}):
        raise InputError(f"{images} holds images for {min(map(str, others))}, and no folder like {entry} for {split}")
    return images


FORMAT = Format(
    "YOLO data.yaml", read_yolo, lambda source: source.path.suffix.lower() in (".yaml", ".yml"), has_splits=True
)
