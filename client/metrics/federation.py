"""LVIS's federated labels: each image was checked for only some of the classes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dalidet.data.sample import Notes

Integers = NDArray[np.int64]

_IMAGE_STEP = 1 << 32


def pair_keys(images: Integers, categories: Integers) -> Integers:
    """One number for each pair of an image and a category."""
    return images.astype(np.int64) * _IMAGE_STEP + categories


@dataclass(frozen=True)
class Federation:
    """Category ids by the image's place. An image without an entry was checked for every class, as in COCO."""

    absent: dict[int, frozenset[int]]
    partial: dict[int, frozenset[int]]  # present, but not every one has a box

    @classmethod
    def of(cls, notes: Sequence[Notes], merged: Mapping[int, int]) -> Self | None:
        """None for ordinary labels. `merged` gives the category that another is scored as."""

        def ids(numbers: Iterable[int]) -> frozenset[int]:
            return frozenset(merged.get(number, number) for number in numbers)

        listed = {image: one for image, one in enumerate(notes) if "neg_category_ids" in one}
        absent = {image: ids(one["neg_category_ids"]) for image, one in listed.items()}
        partial = {image: ids(one.get("not_exhaustive_category_ids", ())) for image, one in listed.items()}
        return cls(absent, partial) if listed else None

    def are_checked(self, found: Integers, truth: Integers) -> NDArray[np.bool_]:
        """Whether each detection's class was looked for in its image. Both are `pair_keys`."""
        absent = np.array([(image, one) for image, ids in self.absent.items() for one in ids], np.int64).reshape(-1, 2)
        known = np.concatenate([truth, pair_keys(absent[:, 0], absent[:, 1])])
        return np.isin(found, known) | ~np.isin(found // _IMAGE_STEP, list(self.absent))

    def lists_of(self, image: int, categories: Iterable[int], present: set[int]) -> dict[str, list[int]]:
        """As an image of an LVIS annotation file has them."""
        absent = {number for number in self.absent.get(image, categories) if number >= 0} - present
        partial = (number for number in self.partial.get(image, ()) if number >= 0)
        return {"neg_category_ids": sorted(absent), "not_exhaustive_category_ids": sorted(partial)}
