"""Matches the model's classes with the data's, by name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dalidet.errors import InputError
from dalidet.files import read_text

Names = dict[int, str]

_COCO = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,,stop sign,"
    "parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,,backpack,umbrella,,,handbag,tie,"
    "suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,"
    "tennis racket,bottle,,wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,"
    "hot dog,pizza,donut,cake,chair,couch,potted plant,bed,,dining table,,,toilet,,tv,laptop,mouse,remote,keyboard,"
    "cell phone,microwave,oven,toaster,sink,refrigerator,,book,clock,vase,scissors,teddy bear,hair drier,toothbrush"
)
COCO_91 = {number: name for number, name in enumerate(_COCO.split(","), 1) if name}
COCO_80 = dict(enumerate(COCO_91.values()))

# Pascal VOC's names for COCO's classes, which many COCO checkpoints use too.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}


def read_numbering(numbering: str | Path) -> Names:
    """`coco80`, `coco91`, or a text file with the name of class 0 on its first line."""
    if numbering in ("coco80", "coco91"):
        return COCO_80 if numbering == "coco80" else COCO_91
    path = Path(numbering)
    if not path.is_file():
        raise InputError(f"--classes takes coco80, coco91 or a text file of names, and there is no file {path}")
    names = [line.strip() for line in read_text(path).rstrip().split("\n")]
    if "" in names:
        raise InputError(f"{path}: line {names.index('') + 1} is blank, which makes the later numbers ambiguous")
    return dict(enumerate(names))


@dataclass(frozen=True)
class Matching:
    """Twins are categories whose names are the same, or differ only as a loose match allows."""

    category_by_class: dict[int, int] = field(default_factory=dict)
    merged: dict[int, int] = field(default_factory=dict)  # a twin with objects, and the one that it is scored as
    apart: list[list[int]] = field(default_factory=list)  # twins of one exact name that the model tells apart by id


def category_by_class(model: Names, data: Names) -> dict[int, int]:
    """The data's id for each model class that the data has. An exact name beats a loose match."""
    return match_classes(model, data).category_by_class


def match_classes(
    model: Names, data: Names, *, labelled: Collection[int] = (), score_sums: Mapping[int, float] | None = None
) -> Matching:
    """Among twins, the categories that are `labelled`, which hold objects, are the ones that count.

    Twins stay apart where each labelled one has a class of its own in the model, and the model's busiest class of
    that exact name, by `score_sums`, belongs to a labelled one. Otherwise they become one.
    """
    matching, categories_by_name, sums = Matching(), _by_plain_name(data), score_sums or {}
    for name, classes in _by_plain_name(model).items():
        if not (twins := categories_by_name.get(name)):
            continue
        used = [number for number in twins if number in labelled]
        partners = _partners({one: model[one] for one in classes}, {one: data[one] for one in used + twins})
        busiest = max(classes, key=lambda one: (sums.get(one, 0), partners[one] in used))
        is_astray = partners[busiest] not in used and model[busiest] in (data[number] for number in used)
        if is_astray or not set(used) <= set(partners.values()):
            kept = partners[busiest] if partners[busiest] in used and len(classes) == 1 else used[0]
            partners = dict.fromkeys(classes, kept)
            matching.merged.update({number: kept for number in used if number != kept})
        elif len({data[number] for number in used}) < len(used):
            matching.apart.append(used)
        matching.category_by_class.update(partners)
    return matching


def _partners(classes: Names, twins: Names) -> dict[int, int]:
    """By id where the data has all the classes under the model's ids; else the first of the exact name, or any."""
    if len(classes) > 1 and classes.items() <= twins.items():
        return {number: number for number in classes}
    first = {name: number for number, name in reversed(twins.items())}
    return {number: first.get(name, next(iter(twins))) for number, name in classes.items()}


def _by_plain_name(names: Names) -> dict[str, list[int]]:
    groups = defaultdict(list)
    for number in sorted(names):
        groups[_plain(names[number])].append(number)
    return groups


def folded(name: str) -> str:
    """A name without its case, its separators and the choice among Unicode's ways to write a letter."""
    return re.sub(r"[\s_/-]+", "", unicodedata.normalize("NFKC", name).casefold())


def _plain(name: str) -> str:
    plain = folded(name)
    return _SYNONYMS.get(plain, plain)
