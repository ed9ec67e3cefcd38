"""CVAT for images: one XML file for a task or a project. FiftyOne writes it too."""

import math
import re
from xml.etree.ElementTree import Element

from dalidet.data.datasets.dataset import ODD_BOX, Box, Corners, Dataset, corners, enclosing, image_ids, rotated
from dalidet.data.datasets.formats import Format
from dalidet.data.datasets.source import PackSource, read_xml
from dalidet.data.datasets.splits import choose_split
from dalidet.errors import InputError


def read_cvat(source: PackSource) -> Dataset:
    root, dataset = read_xml(source.path), Dataset()
    if root.find("track") is not None:
        raise InputError(f"{source.path} is CVAT for video; export the task as CVAT for images")
    images = root.findall("image")
    listed = [(name.text or "").strip() for name in root.iterfind("meta//labels/label/name")]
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
                boxes.append(Box(_box(shape), numbers[shape.attrib["label"]]))
        dataset.add(found[name], number, boxes, where, (image.get("height"), image.get("width")))
    return dataset


def _box(shape: Element) -> Corners:
    def numbers(*names: str) -> list[float]:
        return [float(shape.get(name, "nan")) for name in names]

    degrees = float(shape.get("rotation") or 0)
    if shape.tag == "box":
        return rotated(corners(numbers("xtl", "ytl", "xbr", "ybr")), degrees)
    if shape.tag == "polygon":
        return enclosing([float(value) for value in re.split("[,;]", shape.get("points", ""))])
    if shape.tag == "mask":
        return corners(numbers("left", "top", "width", "height"), "xywh")
    if shape.tag == "ellipse":
        x, y, across, down = numbers("cx", "cy", "rx", "ry")
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        size = 2 * math.hypot(across * cos, down * sin), 2 * math.hypot(across * sin, down * cos)
        return corners([x, y, *size], "cxcywh")
    raise ValueError(f"the <{shape.tag}> of a {shape.get('label')} has no area")


FORMAT = Format(
    "CVAT XML",
    read_cvat,
    lambda source: source.path.suffix.lower() == ".xml" and b"<annotations" in source.start.replace(b"\0", b""),
    has_splits=True,
)
