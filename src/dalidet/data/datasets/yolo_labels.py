"""YOLO's label files, which Ultralytics, Darknet and Label Studio share: a row of fractions for each object."""

import functools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from dalidet.data.datasets.dataset import NO_PICTURE, ODD_LABELS, REPEATED, Box, Dataset, corners, enclosing, image_ids
from dalidet.data.datasets.finder import Finder, as_path, files_under, images_under
from dalidet.errors import InputError
from dalidet.files import read_text

_SLACK = 0.01  # past the image's edge, as Ultralytics allows
_TELLING_ROWS = 10  # a few polygons may look like keypoints by chance
_KEYPOINTS = "the rows look like a box and keypoints; pack a data.yaml that gives their kpt_shape"


@dataclass
class Labelled:
    """Gathers a split's images into `dataset`, whose categories are known."""

    dataset: Dataset
    keypoint_shape: tuple[int, int] | None = None  # of the values that follow the box in a row
    _labels: dict[Path, list[Path]] = field(default_factory=dict)  # for each image, its label files
    _label_folders: list[Path] = field(default_factory=list)

    def add_folder(self, folder: Path, written: Path | None = None, images: Sequence[Path] | None = None) -> None:
        """`written` is where the data set has this folder, if its images lie elsewhere."""
        places = [folder, folder.resolve(), written or folder]
        self._label_folders += [label for place in places for label in _label_folders(place)] or [folder]
        for image in images_under(folder) if images is None else images:
            self._add(image, [place / image.relative_to(folder) for place in places])

    def add_list(self, listing: Path, finder: Finder) -> None:
        self.add_named(list(filter(None, map(str.strip, read_text(listing).split("\n")))), listing, finder)

    def add_named(self, lines: Sequence[str], listing: Path, finder: Finder) -> None:
        """The images that the file `listing` names."""
        found = finder.find(lines)
        for line in lines:
            if isinstance(image := found[line], str):
                self.dataset.leave_out(NO_PICTURE, f"{listing}: {image}", images=1)
            else:
                self._add(image, [image, listing.parent / as_path(line)])

    def finish(self) -> Dataset:
        dataset, images = self.dataset, list(self._labels)
        if images and not any(self._labels.values()):
            raise InputError(f"no image in {images[0].parent} has a label file, beside it or under labels/")
        long_rows: list[list[float]] = []
        for image, number in zip(images, image_ids([image.stem for image in images]), strict=True):
            files = self._labels[image]
            with dataset.leaving_out(ODD_LABELS, files[0] if files else image, images=1, boxes=_row_count(files[:1])):
                if len({read_text(file) for file in files}) > 1:
                    raise ValueError(f"{files[1]} gives other labels for {image}")
                boxes = self._boxes(files[0], long_rows) if files else []
                dataset.add(image, number, boxes, normalised=True)
        if len(long_rows) >= _TELLING_ROWS and len(set(map(len, long_rows))) == 1 and all(map(_in_box, long_rows)):
            raise InputError(f"{images[0].parent}: {_KEYPOINTS}")
        self._account_for_the_rest()
        return dataset

    def _add(self, image: Path, places: list[Path]) -> None:
        """Labels in a folder of their own come before those beside the image."""
        if image in self._labels:
            self.dataset.leave_out(REPEATED, f"{image} is listed twice", images=1)
            return
        apart = (self._listing(folder).get(image.stem) for one in places for folder in _label_folders(one.parent))
        beside = (self._listing(one.parent).get(image.stem) for one in places)
        self._labels[image] = list(dict.fromkeys(filter(None, apart))) or list(filter(None, beside))[:1]

    @functools.cached_property
    def _listing(self) -> "functools._lru_cache_wrapper[dict[str, Path]]":
        return functools.cache(lambda folder: {file.stem: file for file in folder.glob("[!.]*.[tT][xX][tT]")})

    def _boxes(self, path: Path, long_rows: list[list[float]]) -> list[Box]:
        rows: dict[tuple[float, ...], Box] = {}
        repeats = 0
        for number, line in enumerate(read_text(path).split("\n"), 1):
            try:
                if row := [float(value) for value in line.split()]:
                    repeats += tuple(row) in rows
                    rows[tuple(row)] = self._pose(row) or self._box(row)
            except ValueError as error:
                raise InputError(f"{path}, line {number}: {error}") from None
        if repeats:
            self.dataset.leave_out(REPEATED, f"{path} repeats a row, which Ultralytics counts once", boxes=repeats)
        long_rows += [list(row) for row, box in rows.items() if box.mask]
        return list(rows.values())

    def _pose(self, row: list[float]) -> Box | None:
        """Without a visibility, a point is labelled unless it is below 0, as in Ultralytics."""
        if not self.keypoint_shape or len(row) - 5 != math.prod(self.keypoint_shape):
            return None
        points = row[5:]
        if self.keypoint_shape[1] == 2:
            pairs = zip(points[::2], points[1::2], strict=True)
            points = [value for x, y in pairs for value in (x, y, 2 * (min(x, y) >= 0))]
        return replace(self._box(row[:5]), keypoints=points)

    def _box(self, row: list[float]) -> Box:
        category, *values = row
        flags = values[6::3]
        if len(values) == 5:
            raise ValueError("expected a class and 4 box values, not 6 values; remove the confidence or track id")
        if len(values) % 3 == 1 and flags and set(flags) <= {0, 1, 2} and min(values[2:4]) > 0:
            raise ValueError(_KEYPOINTS if self.keypoint_shape is None else "its keypoints do not fit kpt_shape")
        if len(values) != 4 and (len(values) < 6 or len(values) % 2):
            raise ValueError(f"expected a class and 4 box values or a polygon's points, not {len(row)} values")
        if category not in self.dataset.categories:
            raise ValueError(f"class {category:g} is not among the names")
        if not all(abs(value) <= 2 for value in values):
            raise ValueError("coordinates must be fractions of the image, from 0 to 1")
        x1, y1, x2, y2 = box = corners(values, "cxcywh") if len(values) == 4 else enclosing(values)
        if not all(-_SLACK <= value <= 1 + _SLACK for value in ((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1)):
            raise ValueError("coordinates must be fractions of the image, from 0 to 1")
        return Box(box, int(category), mask=[values] if len(values) > 4 else None)

    def _account_for_the_rest(self) -> None:
        if bare := [image for image, files in self._labels.items() if not files]:
            self.dataset.doubts.append(f"images without a label file have no objects: {len(bare)}, as {bare[0]}")
        uses = Counter(files[0] for files in self._labels.values() if files)
        if shared := [file for file, count in uses.items() if count > 1]:
            self.dataset.doubts.append(f"label files that serve two images of one name: {len(shared)}, as {shared[0]}")
        used = {file.resolve() for files in self._labels.values() for file in files}
        for folder in {folder.resolve(): folder for folder in self._label_folders}.values():
            for file in files_under(folder):
                if file.suffix.lower() == ".txt" and file.resolve() not in used and (rows := _row_count([file])):
                    used.add(file.resolve())
                    self.dataset.leave_out(NO_PICTURE, f"{file} belongs to no image of a known type", boxes=rows)


def _label_folders(folder: Path) -> list[Path]:
    """By Ultralytics' rule and by Darknet's. Those that exist."""
    text = f"{folder.absolute()}/"
    cuts = (text.rpartition(f"/{name}/") for name in ("images", "JPEGImages"))
    return [place for before, found, after in cuts if found and (place := Path(f"{before}/labels/{after}")).is_dir()]


def _row_count(files: Sequence[Path]) -> int:
    """Lines that start with two numbers, which a list of classes or of images has none of."""
    rows = re.compile(rb"(?m)^(?:\xef\xbb\xbf)?[ \t]*-?[\d.]+[ \t,]+-?[\d.]")
    return sum(len(rows.findall(file.read_bytes())) for file in files if file.is_file())


def _in_box(row: list[float]) -> bool:
    """Whether its first four values are a box in the image that holds the other points, or those are unset."""
    _, x, y, width, height, *rest = row
    points = [point for point in zip(rest[::2], rest[1::2], strict=True) if max(point) > 0]
    fits = abs(x - 0.5) + width / 2 <= 0.5 + _SLACK and abs(y - 0.5) + height / 2 <= 0.5 + _SLACK
    return fits and all(abs(px - x) <= 0.6 * width and abs(py - y) <= 0.6 * height for px, py in points)
