"""What the page shows of where the server departs from the reference."""

from collections.abc import Mapping

import numpy as np
from PIL import Image

from dalidet.client.report.figures import Figure, Gallery, Panel
from dalidet.client.report.pairs import Pairing, ShownAnswer, pair_answers
from dalidet.client.runs.records import Place, Record
from dalidet.client.runs.thumbnails import Thumbnail, thumbnail_of
from dalidet.client.verification.references.reference import Pixels
from dalidet.thresholds import CONFIDENT

_SHOWN = 6
_FAINT_BOXES = 5  # shown of an image in which neither side is confident
_PIXELS_PER_SCORE = 100  # a pixel counts as much as 0.01 of score, or of the shapes' overlap


class Differences:
    def __init__(self) -> None:
        self._widest: list[tuple[Record, Pairing]] = []
        self._pixels: dict[str, Figure] = {}  # by stage

    def note_boxes(self, record: Record, served: ShownAnswer, expected: ShownAnswer) -> None:
        scores = np.concatenate([one.found.scores[:_FAINT_BOXES] for one in (served, expected)])
        faint = len(scores) and scores.max() < CONFIDENT
        least = float(np.sort(scores)[-min(len(scores), 2 * _FAINT_BOXES - 1)]) if faint else CONFIDENT
        first, second = (one._replace(found=one.found.above(least / 2)) for one in (served, expected))
        pairing = pair_answers(first, second, least)
        if any(pairing.marks):
            self._widest = sorted([*self._widest, (record, pairing)], key=_width, reverse=True)[:_SHOWN]

    def note_pixels(self, stage: str, name: str, served: Pixels, expected: Pixels) -> None:
        """Both are CHW, in levels of 255. It replaces an earlier picture of that stage."""
        _, height, width = np.minimum(served.shape, expected.shape)
        apart = np.nan_to_num(np.abs(served[:, :height, :width] - expected[:, :height, :width]), nan=255, posinf=255)
        white = max(1.0, float(np.percentile(apart, 99)))
        titles = ("The server's input", "The reference's", f"The difference; white is {white:.0f} levels")
        pictures = map(_picture, (served, expected, apart * (255 / white)))
        panels = [Panel(picture, title=title) for picture, title in zip(pictures, titles, strict=True)]
        note = f"at fault in {stage}; the pixels differ by {apart.mean():.1f} levels of 255 on average"
        self._pixels[stage] = Figure(name, panels, note)

    def places(self) -> list[Place]:
        return [record.place for record, _ in self._widest]

    def galleries(self, pictures: Mapping[Place, Thumbnail]) -> dict[str, Gallery]:
        pairs = [pairing.figure(record.name, pictures.get(record.place)) for record, pairing in self._widest]
        galleries = {
            "pixels": Gallery("The pixels at fault", list(self._pixels.values())),
            "differences": Gallery("Where the two differ most", pairs),
        }
        return {name: gallery for name, gallery in galleries.items() if gallery.figures}


def _width(entry: tuple[Record, Pairing]) -> tuple[int, float]:
    pairing = entry[1]
    return pairing.unmatched, pairing.pixels_apart + _PIXELS_PER_SCORE * (pairing.scores_apart + pairing.shapes_apart)


def _picture(levels: Pixels) -> Thumbnail:
    return thumbnail_of(Image.fromarray(np.nan_to_num(levels).clip(0, 255).round().astype(np.uint8).transpose(1, 2, 0)))
