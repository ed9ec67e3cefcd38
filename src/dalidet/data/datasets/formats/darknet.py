"""Darknet's `obj.data`, which CVAT calls YOLO 1.1."""

import re
from pathlib import Path

from dalidet.data.classes import read_numbering
from dalidet.data.datasets.dataset import Dataset
from dalidet.data.datasets.finder import Finder, as_path, tails
from dalidet.data.datasets.formats import Format
from dalidet.data.datasets.source import PackSource
from dalidet.data.datasets.splits import choose_split
from dalidet.data.datasets.yolo_labels import Labelled
from dalidet.errors import InputError
from dalidet.files import read_text


def read_darknet(source: PackSource) -> Dataset:
    path, here = source.path, source.path.absolute().parent
    settings = dict(re.findall(r"(?m)^\s*([^#;=\s][^=\n]*?)\s*=[ \t]*(.*?)\s*$", read_text(path)))
    if "names" not in settings:
        raise InputError(f"{path} is not a Darknet data file: it has no line such as names = obj.names")
    dataset = Dataset(read_numbering(_locate(path, settings["names"])))
    if settings.get("classes", count := str(len(dataset.categories))) != count:
        raise InputError(f"{path} says classes = {settings['classes']}, but {settings['names']} has {count}")
    splits = [key for key, value in settings.items() if key != "names" and value.lower().endswith((".txt", ".list"))]
    split = choose_split(splits, source.split, path, dataset.remarks)
    listing, labelled = _locate(path, settings[split]), Labelled(dataset)
    bases = [] if source.images else [listing.parent, here, here.parent]
    labelled.add_list(listing, Finder(source.images or here, bases, only_root=bool(source.images)))
    return labelled.finish()


def _locate(path: Path, written: str) -> Path:
    """Its paths count from the folder where Darknet runs, which is usually the one above."""
    here, name = path.absolute().parent, as_path(written)
    places = [here / name, *(here / tail for tail in tails(name)), here.parent / name]
    if not (found := next((place for place in places if place.is_file()), None)):
        raise InputError(f"{path} names {written}, which is not in {here}")
    return found


FORMAT = Format("Darknet obj.data", read_darknet, lambda source: source.path.suffix == ".data", has_splits=True)
