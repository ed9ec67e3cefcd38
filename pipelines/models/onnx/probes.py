"""Tries a file on a few pictures: what it answers, and whether it can take a batch."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from dalidet.boxes import corners_of
from dalidet.builds.card import Preprocessing
from dalidet.errors import InputError
from dalidet.pipelines.models.onnx.heads import Array, Candidates, Layout
from dalidet.pipelines.models.onnx.heads.in_numpy import compute_candidates
from dalidet.pipelines.models.onnx.photos import drawing_pixels, photo_pixels
from dalidet.pipelines.models.onnx.session import SessionRunner

_COMPARED = 20  # the best candidates of a photo
_SCORE_TOLERANCE, _EDGE_TOLERANCE = 0.02, 0.005  # the edge's as a share of the canvas; enough for an fp16 file
_MIN_SHARE = 0.75  # that must agree, since near ties may fall either way in a top-k


class Answers:
    """The file's outputs for each picture alone, in one choice of colours and scale."""

    def __init__(self, run: SessionRunner, colours: Preprocessing, fixed_batch: int | None) -> None:
        self.run, self.photos = run, photo_pixels(colours)
        self._pictures, self._batch = [*self.photos, *drawing_pixels(colours)], fixed_batch or 1

    @functools.cached_property
    def plain(self) -> list[Mapping[str, Array]]:
        """For the two photos, and then the drawing."""
        return [*map(self._alone, self.photos), *self._while_it_runs(self._pictures[len(self.photos) :])]

    @functools.cached_property
    def mirrored(self) -> list[Mapping[str, Array]]:
        return self._while_it_runs([picture[..., ::-1] for picture in self._pictures])

    def _alone(self, picture: Array) -> Mapping[str, Array]:
        return self.run(np.stack([picture] * self._batch))

    def _while_it_runs(self, pictures: Sequence[Array]) -> list[Mapping[str, Array]]:
        runs = []
        with suppress(InputError):  # some exports fail where they find nothing
            for picture in pictures:
                runs.append(self._alone(picture))
        return runs


class Probe:
    """What the two photos show of a file that is read with `layout`."""

    def __init__(self, answers: Answers, layout: Layout) -> None:
        self._run, self._layout, self._photos = answers.run, layout, answers.photos
        self._canvas_hw = (self._photos.shape[2], self._photos.shape[3])
        self._alone = [compute_candidates(layout, arrays) for arrays in answers.plain[: len(self._photos)]]

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(rows).all() for found in self._alone for rows in found[:3])

    @property
    def rows(self) -> int:
        """The most candidates that a photo has."""
        return max(len(found.scores) for found in self._alone)

    @property
    def sees_something(self) -> bool:
        """If not, a batch cannot be checked: a slot that is left empty looks right."""
        return any((found.scores > 0).any() for found in self._alone)

    def batch_fault(self, size: int) -> str | None:
        """How the answers in the slots of a batch depart from those for each photo alone."""
        both_seen = all((found.scores > 0).any() for found in self._alone)
        for first in range(1 if both_seen else 2):
            photos = [(first + slot) % 2 for slot in range(size)]
            try:
                answers = self._candidates(photos)
            except (InputError, IndexError, ValueError):  # the last two for outputs that do not grow with the batch
                return f"it does not run on a batch of {size}"
            for slot, (photo, found) in enumerate(zip(photos, answers, strict=True), 1):
                if not (self._holds(found, self._alone[photo]) and self._holds(self._alone[photo], found)):
                    return f"image {slot} of a batch of {size} gets other boxes than it gets alone"
        return None

    def _candidates(self, photos: Sequence[int]) -> list[Candidates[Array]]:
        arrays = self._run(self._photos[photos])
        slots = [{name: np.atleast_1d(rows)[slot:] for name, rows in arrays.items()} for slot in range(len(photos))]
        return [compute_candidates(self._layout, slot) for slot in slots]

    def _holds(self, found: Candidates[Array], expected: Candidates[Array]) -> bool:
        boxes, wanted = (corners_of(one.boxes, self._layout.box_format, self._canvas_hw) for one in (found, expected))
        best = np.argsort(-expected.scores, kind="stable")[:_COMPARED]
        best = best[expected.scores[best] > 0]
        twins = np.isclose(boxes, wanted[best, None], rtol=0, atol=_EDGE_TOLERANCE * max(self._canvas_hw)).all(axis=2)
        twins &= np.isclose(found.scores, expected.scores[best, None], rtol=0, atol=_SCORE_TOLERANCE)
        return not len(best) or twins.any(axis=1).mean() >= _MIN_SHARE
