"""How well each setting finds the labelled objects, worked out on as few images as will tell them apart."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from dalidet.boxes import box_iou, corners_of, suppress
from dalidet.builds.card import Preprocessing
from dalidet.errors import InputError
from dalidet.pipelines.checking.examples import Example, Examples
from dalidet.pipelines.checking.pixels import Preparer
from dalidet.pipelines.checking.questions import Setting
from dalidet.pipelines.models.onnx.heads import Array
from dalidet.pipelines.models.onnx.heads.in_numpy import compute_candidates
from dalidet.pipelines.models.onnx.heads.reading import Reading
from dalidet.pipelines.models.onnx.session import SessionRunner

ROUNDS = (4, 16, 32, 64)  # the images after which the settings that lag far behind are dropped
LEAST_SCORE = 0.03  # any less is no sign that a model sees the objects

_FAR_BEHIND = 3.5  # standard errors
_MOST_BOXES, _MIN_SCORE = 100, 0.01


class Scoreboard:
    """A score runs from 0 to 1. AP is too coarse for a few images: it changes only when two boxes change places."""

    def __init__(self, run: SessionRunner, examples: Examples, usual: Reading) -> None:
        self._run, self._examples, self._usual = run, examples, usual
        self._weights = np.sqrt([len(one.category_ids) for one in examples.images])  # its objects are not independent
        self._scores: dict[tuple[Preprocessing, Reading], list[float]] = defaultdict(list)
        self._preparer = Preparer()

    def preprocessing(self, setting: Setting) -> Preprocessing:
        unpadded = {"centred": False, "pad_level": None}
        return self._usual.preprocessing(setting.resize).model_copy(update=unpadded | setting.pixel_keys())

    def best_of(self, settings: Sequence[Setting]) -> Setting:
        """Of equals, the first."""
        best, left = settings[0], list(settings)
        for images in ROUNDS:
            self._fill(left, images)
            best = max(left, key=lambda setting: self._weighted(setting)[:images].sum())
            left = [setting for setting in left if not self.beats(best, setting, _FAR_BEHIND)]
            if len(left) == 1:
                break
        return best

    def score(self, setting: Setting, beside: Setting | None = None) -> float:
        """On the images that both have been tried on."""
        scores = self._weighted(setting)[: len(self._weighted(beside or setting))]
        return float(scores.sum() / self._weights[: len(scores)].sum())

    def beats(self, first: Setting, second: Setting, lead: float) -> bool:
        """Whether `first` scores twice as much, or leads by `lead` standard errors of the images' differences."""
        if self.score(first, second) > 2 * max(self.score(second, first), LEAST_SCORE):
            return True
        gains = np.array([one - other for one, other in zip(*map(self._weighted, (first, second)), strict=False)])
        if len(gains) < ROUNDS[0] or self.score(first, second) < LEAST_SCORE:
            return False
        widened = lead * (1 + (lead**2 + 1) / (4 * (len(gains) - 1)))  # Student's t, to first order
        is_sizeable = self.score(first, second) > 1.01 * self.score(second, first)
        return is_sizeable and bool(gains.mean() > widened * gains.std(ddof=1) / math.sqrt(len(gains)))

    def _weighted(self, setting: Setting) -> Array:
        scores = self._scores[self.preprocessing(setting), setting.reading]
        return np.asarray(scores * self._weights[: len(scores)])

    def differ(self, first: Setting, second: Setting) -> bool:
        """The padding of a stretched image makes no difference."""
        return (self.preprocessing(first), first.reading) != (self.preprocessing(second), second.reading)

    def _fill(self, settings: Sequence[Setting], images: int) -> None:
        """The readings of the same pixels share each run of the file."""
        readings: dict[Preprocessing, list[Reading]] = defaultdict(list)
        for setting in settings:
            readings[self.preprocessing(setting)].append(setting.reading)
        for pixel_settings, own in readings.items():
            start = min(len(self._scores[pixel_settings, reading]) for reading in own)
            examples = self._examples.images[start:images]
            inputs = self._preparer.prepared([one.image for one in examples], pixel_settings)
            for index, example, (pixels, geometry) in zip(itertools.count(start), examples, inputs):
                arrays = self._outputs(pixels)
                for reading in own:
                    if len(scores := self._scores[pixel_settings, reading]) == index:
                        scores.append(self._score(reading, arrays, geometry, example) if arrays else 0.0)

    def _outputs(self, pixels: Array) -> Mapping[str, Array]:
        try:
            return self._run(np.stack([pixels] * (self._usual.outputs.inputs.fixed_batch or 1)))
        except InputError:  # some exports fail where they find nothing
            return {}

    def _score(self, reading: Reading, arrays: Mapping[str, Array], geometry: Array, example: Example) -> float:
        boxes, scores, classes, _ = compute_candidates(reading.layout, arrays)
        with np.errstate(all="ignore"):
            boxes = corners_of(boxes, reading.layout.box_format, reading.outputs.canvas_hw)
            boxes = ((boxes - np.tile(geometry[4:], 2)) / np.tile(geometry[2:4], 2)).clip(
                0, np.tile(geometry[1::-1], 2)
            )
        categories = self._examples.category_by_class
        usable = np.flatnonzero(
            (scores > _MIN_SCORE) & np.isfinite(boxes).all(axis=1) & np.isin(classes, [*categories])
        )
        order = usable[np.argsort(-scores[usable], kind="stable")][: 10 * _MOST_BOXES]
        kept = suppress(boxes, classes, order, reading.settings.iou, _MOST_BOXES) if reading.needs_nms else order
        kept = kept[:_MOST_BOXES]
        category_ids = np.array([categories[int(number)] for number in classes[kept]], int)
        return image_score(boxes[kept], scores[kept].clip(0, 1), category_ids, example)


def image_score(boxes_xyxy: Array, scores: Array, category_ids: Array, example: Example) -> float:
    """The mean over the objects of their best score times overlap, lowered by confident boxes that are near none."""
    overlaps = box_iou(boxes_xyxy, example.boxes_xyxy) * (category_ids[:, None] == example.category_ids)
    found = (scores[:, None] * overlaps).max(axis=0, initial=0)
    strays = np.square(scores[overlaps.max(axis=1) < 0.3]).sum()
    return float(found.sum() / (len(found) + strays / 4))
