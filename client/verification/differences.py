"""What the page shows of where the server departs from the reference."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image

from dalidet.client.report.figures import Figure, Gallery, Panel
from dalidet.client.report.pairs import PAIR_TALLIES, Pairing, ShownAnswer, pair_answers
from dalidet.client.runs.records import Place, Record
from dalidet.client.runs.thumbnails import Thumbnail, thumbnail_of
from dalidet.client.verification.references.reference import Pixels
from dalidet.thresholds import CONFIDENT

_SHOWN = 6
_FAINT_BOXES = 5  # shown of an image in which neither side is confident
_PIXELS_PER_SCORE = 100  # a pixel counts as much as 0.01 of score, or of the shapes' overlap


class _Case(NamedTuple):
    record: Record
    pairing: Pairing
    is_faint: bool  # neither side has a confident box


class Differences:
    def __init__(self) -> None:
        self._widest: list[_Case] = []
        self._pixels: dict[str, Figure] = {}  # by stage

    def note_boxes(self, record: Record, served: ShownAnswer, expected: ShownAnswer) -> None:
        scores = np.concatenate([one.found.scores[:_FAINT_BOXES] for one in (served, expected)])
        faint = len(scores) and scores.max() < CONFIDENT
        least = float(np.sort(scores)[-min(len(scores), 2 * _FAINT_BOXES - 1)]) if faint else CONFIDENT
        first, second = (one._replace(found=one.found.above(least / 2)) for one in (served, expected))
        pairing = pair_answers(first, second, least)
        if any(pairing.marks):
            self._widest = sorted([*self._widest, _Case(record, pairing, bool(faint))], key=_width, reverse=True)[
                :_SHOWN
            ]

    def note_pixels(self, stage: str, name: str, served: Pixels, expected: Pixels) -> None:
        """Both are CHW, in levels of 255. It replaces an earlier picture of that stage."""
        _, height, width = np.minimum(served.shape, expected.shape)
        apart = np.nan_to_num(np.abs(served[:, :height, :width] - expected[:, :height, :width]), nan=255, posinf=255)
        white = max(1.0, float(np.percentile(apart, 99)))
        titles = ("Served model", "Reference", "Their difference: the brighter, the larger")
        pictures = map(_picture, (served, expected, apart * (255 / white)))
        panels = [Panel(picture, title=title) for picture, title in zip(pictures, titles, strict=True)]
        note = f"the fault is in the stage {stage}; the pixels differ by {apart.mean():.1f} of 255 on average"
        self._pixels[stage] = Figure(name, panels, note)

    def places(self) -> list[Place]:
        return [record.place for record, *_ in self._widest]

    def galleries(self, pictures: Mapping[Place, Thumbnail]) -> dict[str, Gallery]:
        cases = [one for one in self._widest if not one.is_faint] or self._widest
        pairs = [one.pairing.figure(one.record.name, pictures.get(one.record.place)) for one in cases]
        shown = f"Boxes that score {CONFIDENT} or more are shown, with any match that scores {CONFIDENT / 2} or more."
        if cases and cases[0].is_faint:
            shown = f"No box scores {CONFIDENT} or more, so these are the best of the faint ones."
        galleries = {
            "pixels": Gallery("What each model is given", list(self._pixels.values())),
            "differences": Gallery("Where the two models differ most", pairs, shown, tallies=PAIR_TALLIES),
        }
        return {name: gallery for name, gallery in galleries.items() if gallery.figures}


def _width(case: _Case) -> tuple[bool, int, float]:
    """Faint boxes are unsteady and nobody sees them, so they come last."""
    pairing = case.pairing
    apart = pairing.pixels_apart + _PIXELS_PER_SCORE * (pairing.scores_apart + pairing.shapes_apart)
    return not case.is_faint, pairing.unmatched, apart


def _picture(levels: Pixels) -> Thumbnail:
    return thumbnail_of(Image.fromarray(np.nan_to_num(levels).clip(0, 255).round().astype(np.uint8).transpose(1, 2, 0)))
