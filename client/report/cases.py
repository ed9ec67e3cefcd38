"""Chooses the images that a page shows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dalidet.client.metrics.tables import Integers, rows_by_value
from dalidet.client.report.figures import Figure, Gallery

_OVERALL = 8
_OF_A_CLASS = 6
_FOR_CLASSES = 240  # pictures to share among the classes, though each gets one
_MAX_CLASSES = 1500  # those with the most wrong


@dataclass(frozen=True)
class Cases:
    """Images by their places in the run, the worst first."""

    overall: list[int]
    by_class: dict[int, list[int]]
    for_crops: dict[int, set[int]] = field(default_factory=dict)  # with the classes that each is there for

    @property
    def images(self) -> set[int]:
        return {*self.overall, *self.for_crops, *(image for some in self.by_class.values() for image in some)}

    def gallery(self, heading: str, figure_of: Callable[[int, set[int]], Figure], **more: Any) -> Gallery:
        """`figure_of` takes an image and the classes that it stands for."""
        classes = {image: set(self.for_crops.get(image, ())) for image in self.images}
        for number, images in self.by_class.items():
            for image in images:
                classes[image].add(number)
        figure = cache(lambda image: figure_of(image, classes[image]))
        by_class = {number: list(map(figure, images)) for number, images in self.by_class.items()}
        for_crops = list(map(figure, self.for_crops))
        return Gallery(heading, list(map(figure, self.overall)), by_class=by_class, for_crops=for_crops, **more)


def worst_cases(
    images: Integers, categories: Integers, weights: NDArray[Any], among: Integers, *, galleries: int = 1
) -> Cases:
    """The first three describe boxes, and how bad each is. Images are chosen `among` these; ties go to the earlier.

    The page has as many `galleries` with pictures for each class, and they share its room.
    """
    usable = np.flatnonzero(np.isin(images, among))
    totals = np.bincount(images[usable], weights[usable], among.max(initial=0) + 1)
    overall = among[np.argsort(-totals[among], kind="stable")[:_OVERALL]].tolist()
    classes = sorted(rows_by_value(categories, usable).items(), key=lambda entry: -weights[entry[1]].sum())
    ranked = {number: _ranked(images[rows], weights[rows]) for number, rows in classes[:_MAX_CLASSES]}
    each = min(_OF_A_CLASS, max(1, _FOR_CLASSES // max(1, galleries * len(ranked))))
    chosen = {*overall, *(image for order in ranked.values() for image in order[:each])}
    return Cases(overall, _among(ranked, chosen))


def _ranked(images: Integers, weights: NDArray[Any]) -> list[int]:
    """Those with something wrong or, if there is none, all."""
    each, which = np.unique(images, return_inverse=True)
    totals = np.bincount(which, weights)
    return list(each[np.argsort(-totals, kind="stable")[: np.count_nonzero(totals) or None]].tolist())


def _among(ranked: Mapping[int, list[int]], chosen: set[int]) -> dict[int, list[int]]:
    """A class also shows its mistakes in the pictures that are there for others."""
    return {number: [image for image in order if image in chosen][:_OF_A_CLASS] for number, order in ranked.items()}
