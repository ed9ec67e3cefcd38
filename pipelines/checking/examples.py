"""The labelled images that a check runs on."""

import itertools
import logging
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dalidet.admit import Refusal
from dalidet.admit.images import AdmittedImage, admit_image
from dalidet.admit.labels import admit_labels
from dalidet.boxes import Boxes, corners_of
from dalidet.data.classes import Names, match_classes
from dalidet.data.shards.objects import Convention
from dalidet.data.shards.sample import Sample
from dalidet.data.shards.shard import SharedClasses
from dalidet.data.shards.shard_set import ShardSet
from dalidet.data.store import Shards
from dalidet.errors import InputError
from dalidet.pipelines.recipe import Recipe

log = logging.getLogger(__name__)

_MOST_READ = 2000  # samples, in search of those that have objects


@dataclass(frozen=True)
class Example:
    image: AdmittedImage
    boxes_xyxy: Boxes  # (n, 4), without crowds
    category_ids: NDArray[np.int64]  # (n,)


@dataclass(frozen=True)
class Examples:
    """Each has an object of a class that the model knows, and no others."""

    images: list[Example]
    category_by_class: dict[int, int]


def read_examples(shards: Shards, recipe: Recipe, model: Names, numbering: Names | None, *, limit: int) -> Examples:
    """The first `limit` that can be used. `numbering` says what bare class numbers mean, if not the model's own."""
    classes, found, faults = SharedClasses(), list[Example](), list[str]()
    known: set[int] = set()
    with ShardSet.of(shards) as shard_set, closing(_samples(shard_set, recipe, classes)) as samples:
        for sample in itertools.islice(samples, _MOST_READ):
            known = known or _known_categories(model, classes.categories or numbering or model)
            try:
                example = _example(sample, recipe, known)
            except (InputError, Refusal) as fault:
                faults.append(f"{sample.key}: {fault}")
                continue
            found += [example] if len(example.category_ids) else []
            if len(found) == limit:
                break
    if faults:
        log.warning(
            "the check leaves out %d of the samples, which cannot be read; the first is %s", len(faults), faults[0]
        )
    if not found:
        raise InputError("the shards of the check hold no labelled object of the model's classes")
    matching = match_classes(model, classes.categories or numbering or model, labelled=known)
    merged = np.vectorize(lambda category: matching.merged.get(category, category))
    return Examples(
        [Example(one.image, one.boxes_xyxy, merged(one.category_ids)) for one in found], matching.category_by_class
    )


def _samples(shard_set: ShardSet, recipe: Recipe, classes: SharedClasses) -> Generator[Sample, None, None]:
    for location in shard_set.locations:
        with shard_set.open(location) as shard:
            shard.settle_labels(Convention(recipe.label_format, "label_format" in recipe.model_fields_set))
            classes.add(shard.name, shard.categories)
            yield from (shard[position] for position in range(len(shard)))


def _known_categories(model: Names, data: Names) -> set[int]:
    matching = match_classes(model, data, labelled=set(data))
    if not matching.category_by_class:
        ours, theirs = (", ".join(itertools.islice(names.values(), 5)) for names in (model, data))
        raise InputError(f"the model's classes ({ours}) and the labels' ({theirs}) share no name")
    return {*matching.category_by_class.values(), *matching.merged}


def _example(sample: Sample, recipe: Recipe, known: set[int]) -> Example:
    limit, label_format = recipe.max_file_bytes, "xyxy" if sample.packed else recipe.label_format
    image = admit_image(sample.key_image(limit, recipe.sample), max_file_bytes=limit, max_pixels=recipe.max_pixels)
    rows = admit_labels(
        sample.labels(limit), image.size_hw, label_format=label_format, max_boxes=recipe.max_boxes, max_file_bytes=limit
    )
    is_used = np.isin(rows[:, 4], list(known))
    if len(crowds := sample.notes().get("iscrowd", [])) == len(rows):
        is_used &= np.logical_not(crowds)
    return Example(image, corners_of(rows[is_used, :4], label_format, image.size_hw), rows[is_used, 4].astype(np.int64))
