"""DOTA: a text file for each picture, with a row of four corners in pixels, a class name and a difficulty."""

import re
from collections.abc import Iterator
from pathlib import Path

from dalidet.data.datasets.dataset import NO_LABELS, ODD_BOX, ODD_LABELS, Box, Dataset, enclosing, image_ids, numbered
from dalidet.data.datasets.finder import Finder, files_under
from dalidet.data.datasets.formats import Format
from dalidet.data.datasets.source import PackSource
from dalidet.data.datasets.splits import choose_split, kind_of
from dalidet.errors import InputError
from dalidet.files import read_text

_FOLDER = re.compile(r"labeltxt.*|annfiles", re.IGNORECASE)  # the second is MMRotate's name
_HEADER = re.compile(r"\w+\s*:.*")  # such as gsd:0.25
_ROW = re.compile(r"((?:[-+.\de]+\s+){8})(\S.*?)(?:\s+([012]))?")


def read_dota(source: PackSource) -> Dataset:
    folders, dataset = _label_folders(source.path), Dataset()
    if len(folders) > 1:
        raise InputError(f"{source.path} holds {', '.join(one.name for one in folders)}; name the one to pack")
    folder = folders[0].absolute()
    home = folder.parent
    others = (one / folder.name for one in home.parent.glob("*") if kind_of(home.name) and kind_of(one.name))
    numbers = numbered(name for one in {folder, *others} for name in _class_names(one))
    dataset.name_classes(numbers)
    root, split = source.images or home / "images", None
    if splits := [one.name for one in sorted(folder.iterdir()) if one.is_dir() and kind_of(one.name)]:
        folder /= (split := choose_split(splits, source.split, folder, dataset.remarks))
    elif folder.name != source.path.absolute().name:
        source.check_is_one_split()
    else:
        PackSource(home, split=source.split).check_is_one_split()
    finder = Finder(root if root.is_dir() else home, split=split or kind_of(home.name))
    files = _text_files(folder)
    found = finder.find([f"{file.stem}.png" for file in files], any_extension=True)
    for file, number in zip(files, image_ids([file.stem for file in files]), strict=True):
        with dataset.leaving_out(ODD_LABELS, file, images=1):
            dataset.add(found[f"{file.stem}.png"], number, _boxes(file, numbers, dataset), file)
    used = {picture.path.parent for picture in dataset.pictures}
    for image in (one for one in finder.unclaimed() if one.parent in used):
        dataset.leave_out(NO_LABELS, f"{image} has no label file in {folder}", images=1)
    return dataset


def _boxes(file: Path, numbers: dict[str, int], dataset: Dataset) -> list[Box]:
    boxes = []
    for number, line in _rows(file):
        with dataset.leaving_out(ODD_BOX, f"{file}, line {number}", boxes=1):
            if not (row := _ROW.fullmatch(line)):
                raise ValueError("expected the x and y of four corners, a class name and a difficulty")
            corners = [float(value) for value in row[1].split()]
            boxes.append(Box(enclosing(corners), numbers[row[2]], row[3] in ("1", "2"), turned=corners))
    return boxes


def _rows(file: Path) -> Iterator[tuple[int, str]]:
    lines = enumerate(map(str.strip, read_text(file).split("\n")), 1)
    return ((number, line) for number, line in lines if line and not _HEADER.fullmatch(line))


def _class_names(folder: Path) -> Iterator[str]:
    for file in _text_files(folder):
        try:
            yield from (row[2] for _, line in _rows(file) if (row := _ROW.fullmatch(line)))
        except InputError:
            continue  # it is left out when its turn comes


def _text_files(folder: Path) -> list[Path]:
    return [file for file in files_under(folder) if file.suffix.lower() == ".txt"]


def _label_folders(path: Path) -> list[Path]:
    """`path` itself, or those in it."""
    if path.is_dir() and _FOLDER.fullmatch(path.absolute().name):
        return [path]
    return [one for one in sorted(path.glob("*")) if _FOLDER.fullmatch(one.name) and one.is_dir()]


FORMAT = Format("DOTA", read_dota, lambda source: bool(_label_folders(source.path)), has_splits=True)
