"""Two outputs of `predict`: how far they agree, and where they do not."""

import json
import os
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from dalidet.builds.card import Card
from dalidet.client.comparison.pictures import ItemName, item_pictures
from dalidet.client.comparison.result import Agreement, Contender, Result
from dalidet.client.comparison.sides import unshared
from dalidet.client.predicting.sink import FAILURES, PREDICTIONS, PREDICTIONS_VERSION, SUMMARY
from dalidet.client.report.cases import Cases, worst_cases
from dalidet.client.report.figures import Figure, Gallery
from dalidet.client.report.pairs import PAIR_TALLIES, Pairing, ShownAnswer, pair_answers
from dalidet.data.classes import category_by_class
from dalidet.detections import Detections
from dalidet.errors import InputError, check_version

_FRAMES_OF_A_SCENE = 50  # of which one is shown


@dataclass(frozen=True)
class Output:
    """Its items are named without the folder that all of them share, so that it does not matter how that was typed."""

    folder: Path
    summary: dict[str, Any]
    card: Card
    offsets: dict[ItemName, int]  # of each item's line
    failed: set[str]  # sources, whole or in part

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            summary = json.loads((folder / SUMMARY).read_bytes())
            check_version(folder / SUMMARY, summary["version"], PREDICTIONS_VERSION)
            if not summary["finished"]:
                raise InputError(f"the prediction in {folder} is unfinished; run it again, and it resumes")
            offsets, failed = (
                dict(_items_in(folder / PREDICTIONS)),
                [name for (name, *_), _ in _items_in(folder / FAILURES)],
            )
            card = Card.parse(json.dumps(summary["build"]))
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"the results in {folder} are damaged ({error!r:.200}); predict them again") from None
        shared = os.path.commonprefix([*(source for source, *_ in offsets), *failed])  # noqa: RUF071
        start = shared.partition("#")[0].rfind("/") + 1
        offsets = {(source[start:], frame, page): offset for (source, frame, page), offset in offsets.items()}
        return cls(folder, summary, card, offsets, {source[start:] for source in failed})

    def line(self, item: ItemName) -> dict[str, Any]:
        with (self.folder / PREDICTIONS).open("rb") as file:
            file.seek(self.offsets[item])
            return dict(json.loads(file.readline()))

    def contender(self) -> Contender:
        figures = {name: self.summary[name] for name in ("failed", "min_score")}
        return Contender.of(self.folder, self.card, images_per_s=self.summary["items_per_s"], **figures)


def _items_in(path: Path) -> Iterator[tuple[ItemName, int]]:
    offset = 0
    with path.open("rb") as file:
        for text in file:
            line = json.loads(text)
            yield (line["source"], line["frame"], line.get("page", 1)), offset
            offset += len(text)


def compare_predictions(base: Output, new: Output) -> tuple[Result, dict[str, Gallery]]:
    items, same_as = _shared_items(base, new), category_by_class(new.card.class_names, base.card.class_names)
    called = {new.card.class_names[number]: base.card.class_names[twin] for number, twin in same_as.items()}
    numbers: dict[str, int] = {}  # of every class that either detects, by the base's name for it if it has one
    unchecked: set[ItemName] = set()
    kinds = {(one.card.task, one.card.skeleton and one.card.skeleton.points) for one in (base, new)}
    scored_by = base.card.task if len(kinds) == 1 else "boxes"

    def pairing_of(item: ItemName) -> Pairing:
        lines = base.line(item), _at_dpi_of(base.line(item), new.line(item))
        if len(sizes := dict.fromkeys(f"{line['width']} x {line['height']}" for line in lines)) > 1:
            raise _different(base, new, f"{_shown(item)} has {' and '.join(sizes)} pixels")
        checksums = {line.get("checksum") for line in lines}
        if None in checksums:
            unchecked.add(item)
        elif len(checksums) > 1:
            raise _different(base, new, f"{_shown(item)} has one name and two contents")
        answers = []
        for title, line, synonyms in zip(("Base", "New"), lines, ({}, called), strict=True):
            names = [synonyms.get(one["class_name"], one["class_name"]) for one in line["detections"]]
            found = Detections.from_dicts(line["detections"])
            found.class_ids[:] = [numbers.setdefault(name, len(numbers)) for name in names]
            answers.append(ShownAnswer(title, found, names))
        return pair_answers(answers[0], answers[1], by_shapes=scored_by != "boxes")

    tally, events = Counter[tuple[str, int, str]](), array("q")
    for index, item in enumerate(items):
        for side, mark in ((side, mark) for side, marks in enumerate(pairing_of(item).marks) for mark in marks):
            tally[mark.class_name, side, mark.kind] += 1
            if mark.kind == "only":
                events.extend((index, numbers[mark.class_name], round(1000 * (mark.score or 0)) + 1))
    counts = {name: (tally[name, 0, "shared"], tally[name, 0, "only"], tally[name, 1, "only"]) for name in numbers}
    by_class = sorted(
        (Agreement.of(name, *one) for name, one in counts.items()), key=lambda one: -one.only_base - one.only_new
    )

    images, classes, weights = np.reshape(np.array(events, np.int64), (-1, 3)).T
    cases = worst_cases(images, classes, weights, _one_of_each_scene(items, np.bincount(images, weights)))
    typed = {
        image: [(one.line(items[image])["source"], *items[image][1:]) for one in (base, new)] for image in cases.images
    }
    dpi = base.summary.get("dpi")  # the boxes are shown in the base's pixels
    pictures = item_pictures([names[0] for names in typed.values()], base.card, dpi)
    pictures |= item_pictures([names[1] for names in typed.values() if names[0] not in pictures], base.card, dpi)
    shown = {image: pictures.get(names[0]) or pictures.get(names[1]) for image, names in typed.items()}

    def figure(image: int, _: set[int]) -> Figure:
        title = _shown(items[image], is_page="page" in base.line(items[image]))
        return pairing_of(items[image]).figure(title, shown[image])

    rows = {numbers[one.name]: row for row, one in enumerate(by_class)}
    cases = Cases(cases.overall, {rows[number]: some for number, some in cases.by_class.items()})
    result = Result(
        outcome=None,
        reasons=[],
        warnings=_warnings(base, new, len(unchecked), sum(picture is None for picture in shown.values())),
        samples=len(items),
        base=base.contender(),
        new=new.contender(),
        scored_by=scored_by,
        agreement=Agreement.of("all", *np.sum([(0, 0, 0), *counts.values()], axis=0).tolist()),
        agreement_by_class=by_class,
    )
    gallery = cases.gallery(
        "Where the two disagree most",
        figure,
        class_heading="Where the two disagree most on {name}",
        tallies=PAIR_TALLIES,
        skeleton=base.card.skeleton,
    )
    return result, {"cases": gallery}


def _at_dpi_of(base: dict[str, Any], line: dict[str, Any]) -> dict[str, Any]:
    """The line of a page, with its detections in the pixels that the base's line has."""
    if not (base.get("dpi") and line.get("dpi")) or base["dpi"] == line["dpi"]:
        return line
    scale_xy = base["width"] / line["width"], base["height"] / line["height"]
    found = (
        Detections.from_dicts(line["detections"]).moved((base["height"], base["width"]), scale_xy=scale_xy).to_dicts()
    )
    return line | {"width": base["width"], "height": base["height"], "detections": found}


def _shared_items(base: Output, new: Output) -> list[ItemName]:
    """One that failed on either side is left out."""
    names = (
        Counter(_shown(item) for item in one.offsets if item in other.offsets or item[0] not in other.failed)
        for one, other in ((base, new), (new, base))
    )
    if how := unshared(next(names), next(names), base.folder, new.folder, "items"):
        raise _different(base, new, how)
    if not (items := [item for item in base.offsets if item in new.offsets]):
        raise InputError(f"no item was answered in both {base.folder} and {new.folder}")
    return items


def _one_of_each_scene(items: list[ItemName], weights: Any) -> Any:
    """Of the items that differ, since neighbouring frames would show the same."""
    chosen: dict[ItemName, int] = {}
    for index in np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)].tolist():
        source, frame, page = items[index]
        chosen.setdefault((source, (frame or 0) // _FRAMES_OF_A_SCENE, page), index)
    return np.array(sorted(chosen.values()), np.int64)


def _warnings(base: Output, new: Output, unchecked: int, unpictured: int) -> list[str]:
    warnings = [
        f"{one.summary['failed']} items failed in {one.folder}, and are left out" for one in (base, new) if one.failed
    ]
    if any(base.summary.get(name) != new.summary.get(name) for name in ("min_score", "min_score_by_class")):
        warnings.append("the two were predicted with different thresholds, which lowers their agreement")
    if base.card.task != new.card.task:
        warnings.append("the two models are for different tasks, so only their boxes are compared")
    if unchecked:
        warnings.append(f"{unchecked} items lack a checksum, so only their names and sizes are known to be the same")
    if unpictured:
        warnings.append(
            f"{unpictured} pictures are missing from the report; run compare in the folder where predict ran"
        )
    return warnings


def _different(base: Output, new: Output, how: str) -> InputError:
    return InputError(f"{base.folder} and {new.folder} are predictions of different data: {how}")


def _shown(item: ItemName, *, is_page: bool = False) -> str:
    source, frame, page = item
    if frame is not None:
        return f"{source}, frame {frame}"
    return f"{source}, page {page}" if is_page or page > 1 else source
