"""Where a Pascal VOC file starts to count pixels. The tools that write the format disagree, and none says so."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from dalidet.data.datasets.dataset import Corners


@dataclass(frozen=True)
class Origin:
    name: str
    near: int  # what xmin and ymin are for a box at the picture's top left corner
    far: int  # how much xmax exceeds the width, for a box at its right edge

    def from_zero(self, box: Corners) -> Corners:
        x1, y1, x2, y2 = box
        x1, y1 = max(0, x1 - self.near), max(0, y1 - self.near)
        return x1, y1, max(x1, x2 - self.far), max(y1, y2 - self.far)


FROM_ZERO = Origin("from 0", 0, 0)
_VOC = Origin("from 1, as in VOC's own sets", 1, 0)
_ALL_FROM_ONE = Origin("from 1 at all four edges", 1, 1)


def origins(files: Mapping[str, Element]) -> dict[str, Origin]:
    """For each file. A set may be put together from several tools, so each header's files are judged together."""
    groups = defaultdict(list)
    for name, root in files.items():
        groups[_origin_of_tool(root)].append(name)
    found: dict[str, Origin] = {}
    for known, names in groups.items():
        found |= dict.fromkeys(names, _origin_in_numbers([files[name] for name in names], known))
    return found


def _origin_of_tool(root: Element) -> Origin | None:
    database = root.findtext("source/database", "absent").strip()
    if database.startswith("roboflow.") and root.find("path") is not None:  # supervision's files have no path
        return _ALL_FROM_ONE
    is_label_img = database == "Unknown" and root.find("source/annotation") is None  # with it, they are CVAT's
    is_fiftyone = not database and root.find("path") is not None
    is_label_studio = root.findtext("owner/name", "").strip() == "Label Studio"
    return FROM_ZERO if is_label_img or is_fiftyone or is_label_studio else None


def _origin_in_numbers(roots: list[Element], known: Origin | None) -> Origin:
    """Objects that the picture cuts off show where its edges lie."""
    if known == FROM_ZERO:
        return FROM_ZERO
    near = [text for root in roots for edge in ("xmin", "ymin") for text in _texts(root, edge)]
    if sum(_number(text) == 0 for text in near) > sum(_number(text) == 1 for text in near):
        return FROM_ZERO
    if known:
        return known
    if 2 * sum("." in text for text in near) > len(near):  # no pixels' numbers, but places, as CVAT writes them
        return FROM_ZERO
    beyond = [
        _number(text) - _number(root.findtext(f"size/{side}", ""))
        for root in roots
        for edge, side in (("xmax", "width"), ("ymax", "height"))
        for text in _texts(root, edge)
    ]
    return _ALL_FROM_ONE if beyond.count(1) > beyond.count(0) else _VOC


def _texts(root: Element, edge: str) -> list[str]:
    return [element.text or "" for element in root.findall(f"object/bndbox/{edge}")]


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:  # the reader of boxes names it
        return float("nan")
