"""YOLO labels with a plain list of classes: from Label Studio, labelImg, FiftyOne's YOLOv4 and Roboflow's Darknet."""

from pathlib import Path

from pydantic import BaseModel

from dalidet.data.classes import Names, read_numbering
from dalidet.data.datasets.dataset import Dataset
from dalidet.data.datasets.finder import Finder, images_under
from dalidet.data.datasets.formats import Format
from dalidet.data.datasets.source import PackSource, read_json
from dalidet.data.datasets.splits import choose_split, in_split, kind_of
from dalidet.data.datasets.yolo_labels import Labelled
from dalidet.errors import InputError, validating

_LISTS = ("classes.txt", "*.names", "_darknet.labels", "labels/classes.txt", "images/classes.txt")


class _NotedCategory(BaseModel, coerce_numbers_to_str=True):
    id: int
    name: str


class _Notes(BaseModel):
    categories: list[_NotedCategory]


def read_folder(source: PackSource) -> Dataset:
    folder = source.path if source.path.is_dir() else source.path.parent
    dataset = Dataset(_class_names(folder, source.path))
    labelled, own = Labelled(dataset), folder / "images"
    images = source.images or next((one for one in (own, folder / "JPEGImages") if one.is_dir()), folder)
    if lists := {file.stem: file for file in sorted(folder.glob("*.txt")) if _is_list(file)}:
        listing = lists[choose_split(list(lists), source.split, folder, dataset.remarks)]
        finder = Finder(source.images or folder, split=listing.stem, only_root=bool(source.images))
        labelled.add_list(listing, finder)
    elif some := in_split(images_under(images), images, source.split, dataset.remarks):
        split = some[0].relative_to(images).parts[0]
        labelled.add_folder(images / split, own / split)
    else:
        source.check_is_one_split()
        labelled.add_folder(images, own if (folder / "labels").is_dir() else folder)
    return labelled.finish()


def _is_list(file: Path) -> bool:
    return bool(kind_of(file.stem)) and file.stem.isalpha() and not PackSource(file).start[:2].strip().isdigit()


def _class_names(folder: Path, given: Path) -> Names:
    """Label Studio's notes.json has the numbers, which may have gaps that its classes.txt does not show."""
    if (notes := folder / "notes.json").is_file():
        with validating(f"{notes} is not Label Studio's list of classes"):
            return {one.id: one.name for one in _Notes.model_validate(read_json(notes)).categories}
    lists = [given] if given.is_file() else _class_lists(folder)
    if not lists:
        raise InputError(f"{folder} has YOLO labels but no class names; pack its data.yaml, or add a classes.txt")
    if len({tuple(read_numbering(one).items()) for one in lists}) > 1:
        raise InputError(f"{lists[0]} and {lists[1]} name the classes differently; pack one of the two files")
    return read_numbering(lists[0])


def _class_lists(folder: Path) -> list[Path]:
    return [file for pattern in _LISTS for file in sorted(folder.glob(pattern)) if not file.name.startswith(".")]


def _has_labels(source: PackSource) -> bool:
    return bool(_class_lists(source.path)) or any((source.path / "labels").glob("*.txt"))


def _is_class_list(source: PackSource) -> bool:
    return source.path in _class_lists(source.path.parent) or source.path.name == "notes.json"


FORMAT = Format("YOLO labels with a classes.txt", read_folder, _is_class_list, _has_labels, has_splits=True)
