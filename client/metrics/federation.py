"""LVIS's federated labels: each image was checked for only some of the classes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

_IMAGE_STEP = 1 << 32


def pair_keys(images: Integers, categories: Integers) -> Integers:
    """One number for each pair of an image and a category."""
    return images.astype(np.int64) * _IMAGE_STEP + categories


def is_among(keys: Integers, known: Integers) -> NDArray[np.bool_]:
    """As `np.isin`, which needs several times the memory of millions of keys."""
    known = np.unique(known)
    if not len(known):
        return np.zeros(len(keys), bool)
    return np.asarray(known.take(known.searchsorted(keys), mode="clip") == keys)


def _keys_of(lists: Mapping[int, frozenset[int]]) -> Integers:
    pairs = ((image, one) for image, ids in lists.items() for one in ids)
    return np.fromiter((image * _IMAGE_STEP + one for image, one in pairs), np.int64)


@dataclass(frozen=True)
class Federation:
    """Category ids by the image's place. An image without an entry was checked for every class, as in COCO."""

    absent: dict[int, frozenset[int]]
    partial: dict[int, frozenset[int]]  # present, but not every one has a box

    @classmethod
    def of(cls, notes: Sequence[Mapping[str, Any]], merged: Mapping[int, int]) -> Self | None:
        """None for ordinary labels. `merged` gives the category that another is scored as."""

        def ids(numbers: Iterable[int]) -> frozenset[int]:
            return frozenset(merged.get(number, number) for number in numbers)

        listed = {image: one for image, one in enumerate(notes) if "neg_category_ids" in one}
        absent = {image: ids(one["neg_category_ids"]) for image, one in listed.items()}
        partial = {image: ids(one.get("not_exhaustive_category_ids", ())) for image, one in listed.items()}
        return cls(absent, partial) if listed else None

    def are_checked(self, found: Integers, truth: Integers) -> NDArray[np.bool_]:
        """Whether each detection's class was looked for in its image. Both are `pair_keys`."""
        known = np.concatenate([truth, _keys_of(self.absent)])
        return is_among(found, known) | ~is_among(found // _IMAGE_STEP, np.fromiter(self.absent, np.int64))

    def are_partial(self, found: Integers) -> NDArray[np.bool_]:
        """Whether each detection's class may have objects without a box in its image."""
        return is_among(found, _keys_of(self.partial))

    def lists_of(self, image: int, categories: Iterable[int], present: set[int]) -> dict[str, list[int]]:
        """As an image of an LVIS annotation file has them."""
        absent = {number for number in self.absent.get(image, categories) if number >= 0} - present
        partial = (number for number in self.partial.get(image, ()) if number >= 0)
        return {"neg_category_ids": sorted(absent), "not_exhaustive_category_ids": sorted(partial)}
