"""CVAT for images: one XML file for a task or a project. FiftyOne writes it too."""

import math
import re
from xml.etree.ElementTree import Element

from dalidet.data.datasets.dataset import ODD_BOX, Box, Dataset, RowRuns, corners, enclosing, image_ids, rotated
from dalidet.data.datasets.formats import Format
from dalidet.data.datasets.source import PackSource, read_xml
from dalidet.data.datasets.splits import choose_split
from dalidet.errors import InputError

_ELLIPSE_CORNERS = 72


def read_cvat(source: PackSource) -> Dataset:
    root, dataset = read_xml(source.path), Dataset()
    if root.find("track") is not None:
        raise InputError(f"{source.path} is CVAT for video; export the task as CVAT for images")
    images = root.findall("image")
    labels = [(_text(one, "parent"), _text(one, "name")) for one in root.iterfind("meta//labels/label")]
    listed = [name for parent, name in labels if not parent]  # the others are a skeleton's points
    skeletons = _skeletons(root, labels)
    used = sorted({shape.get("label", "") for image in images for shape in image if shape.tag != "tag"})
    numbers = {name: number for number, name in enumerate(dict.fromkeys(filter(None, listed + used)))}
    dataset.name_classes(numbers)
    subsets = list(dict.fromkeys(image.get("subset") or "default" for image in images))
    if subsets in ([], [subset := "default"]) and source.split != subset:
        source.check_is_one_split()
    else:
        subset = choose_split(subsets, source.split, source.path, dataset.remarks)
    images = [image for image in images if (image.get("subset") or "default") == subset]
    names = [image.get("name", "") for image in images]
    found = source.finder([f"images/{subset}", "images", "data", ""]).find(names)
    for image, name, number in zip(images, names, image_ids([one.get("id", "") for one in images]), strict=True):
        boxes, where = [], f"{source.path}, image {name}"
        for shape in (one for one in image if one.tag != "tag"):  # a tag is about the whole image
            with dataset.leaving_out(ODD_BOX, where, boxes=1):
                if not shape.get("label"):
                    raise ValueError(f"a <{shape.tag}> has no label")
                boxes.append(_box(shape, numbers[shape.attrib["label"]], skeletons))
        dataset.add(found[name], number, boxes, where, (image.get("height"), image.get("width")))
    return dataset


def _text(element: Element, tag: str) -> str:
    return (element.findtext(tag) or "").strip()


def _skeletons(root: Element, labels: list[tuple[str, str]]) -> dict[str, list[str]]:
    """The names of each class's points, in the order of the task's `labels` or else of their first use."""
    used = [(one.get("label", ""), point.get("label", "")) for one in root.iter("skeleton") for point in one]
    skeletons: dict[str, list[str]] = {}
    for parent, name in dict.fromkeys(labels + used):
        if name:
            skeletons.setdefault(parent, []).append(name)
    return skeletons


def _box(shape: Element, category: int, skeletons: dict[str, list[str]]) -> Box:
    def numbers(*names: str) -> list[float]:
        return [float(shape.get(name, "nan")) for name in names]

    degrees = float(shape.get("rotation") or 0)
    if shape.tag == "box":
        box = corners(numbers("xtl", "ytl", "xbr", "ybr"))
        turned = rotated(box, degrees)
        return Box(enclosing(turned) if turned else box, category, turned=turned)
    if shape.tag == "polygon":
        return Box(enclosing(polygon := _points(shape)), category, mask=[polygon])
    if shape.tag == "mask":
        box = corners(place := numbers("left", "top", "width", "height"), "xywh")
        runs = [int(one) for one in re.findall(r"-?\d+", shape.get("rle", ""))]
        return Box(box, category, mask=RowRuns(list(map(int, place)), runs) if runs else None)
    if shape.tag == "ellipse":
        return _ellipse(numbers("cx", "cy", "rx", "ry"), math.radians(degrees), category)
    if shape.tag == "skeleton":
        return _skeleton(shape, skeletons.get(shape.attrib["label"], []), category)
    raise ValueError(f"the <{shape.tag}> of a {shape.get('label')} has no area")


def _points(shape: Element) -> list[float]:
    return [float(value) for value in re.split("[,;]", shape.get("points", ""))]


def _ellipse(values: list[float], radians: float, category: int) -> Box:
    (x, y, across, down), cos, sin = values, math.cos(radians), math.sin(radians)
    size = 2 * math.hypot(across * cos, down * sin), 2 * math.hypot(across * sin, down * cos)
    steps = (math.tau * step / _ELLIPSE_CORNERS for step in range(_ELLIPSE_CORNERS))
    outline = (complex(x, y) + complex(across * math.cos(at), down * math.sin(at)) * complex(cos, sin) for at in steps)
    polygon = [value for point in outline for value in (point.real, point.imag)]
    return Box(corners([x, y, *size], "cxcywh"), category, mask=[polygon])


def _skeleton(shape: Element, names: list[str], category: int) -> Box:
    """Its box is that around its points. One that is `outside` is not labelled."""
    shown = {
        point.get("label"): [*_points(point), 1 if point.get("occluded") == "1" else 2]
        for point in shape.iterfind("points")
        if point.get("outside") != "1"
    }
    if not shown or any(len(point) != 3 for point in shown.values()):
        raise ValueError(f"the <skeleton> of a {shape.get('label')} needs a point, and one x and y for each")
    x_values, y_values, _ = zip(*shown.values(), strict=True)
    box = corners([min(x_values), min(y_values), max(x_values), max(y_values)])
    return Box(box, category, keypoints=[value for name in names for value in shown.get(name, (0, 0, 0))])


FORMAT = Format(
    "CVAT XML",
    read_cvat,
    lambda source: source.path.suffix.lower() == ".xml" and b"<annotations" in source.start.replace(b"\0", b""),
    has_splits=True,
)
