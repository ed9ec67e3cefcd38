"""How often `verify`'s decision passes a simulated change, and how often its interval of AP holds the true one.

`python -m tests.support.programs.interval_coverage [TRIALS [IMAGES...]]` prints it.
A simulated population is scored whole for the truth, and each trial judges a random draw of its images.
"""

import dataclasses
import sys
from typing import NamedTuple

import numpy as np

from dalidet.client import Detections
from dalidet.client.metrics.scoring import score
from dalidet.client.metrics.tables import Found, Tables, Truth
from dalidet.client.metrics.verdicts.gates import judge_answers, judge_ap
from dalidet.client.metrics.verdicts.twins import Pair

POPULATION = 20_000
CLASSES = 6
SIZE_HW = (400, 400)


def population(random):
    """Objects cluster in images and classes are uneven. A better score goes with a better box, and some are false."""
    where = np.repeat(np.arange(POPULATION), random.geometric(1 / 5, POPULATION) - 1)
    count, shares = len(where), 1 / np.arange(1, CLASSES + 1)
    boxes, classes = random.uniform(20, 200, (count, 4)), random.choice(CLASSES, count, p=shares / shares.sum())
    truth = Truth(where, boxes, classes, boxes[:, 2] * boxes[:, 3], np.zeros(count, bool))
    scores = random.random((count, 2)) * [1, 0.6]
    errors = random.normal(0, 1, (count, 2, 4)) * np.stack([0.14 - 0.1 * scores[:, :1], np.full((count, 1), 0.5)], 1)
    guesses = np.abs(boxes[:, None] + errors * np.tile(boxes[:, None, 2:], 2))
    found = Found(where.repeat(2), guesses.reshape(-1, 4), classes.repeat(2), scores.ravel())
    return Tables(POPULATION, {number: str(number) for number in range(CLASSES)}, frozenset(), truth, found)


def jittered(found, random, share):
    boxes = found.boxes_xywh + random.normal(0, share, (len(found), 4)) * np.tile(found.boxes_xywh[:, 2:], 2)
    scores = found.scores + random.normal(0, share, len(found))
    return dataclasses.replace(found, boxes_xywh=np.abs(boxes), scores=scores.clip(0, 1))


def shifted(found, pixels):
    return dataclasses.replace(found, boxes_xywh=found.boxes_xywh + np.outer(pixels, [1, 1, 0, 0]))


def in_some_images(found, random):
    return (random.random(POPULATION) < 0.05)[found.images]


# Each comes on top of rounding.
CHANGES = {
    "rounding": lambda found, _: found,
    "looser boxes": lambda found, random: jittered(found, random, 0.012),
    "boxes 1 pixel off": lambda found, _: shifted(found, np.ones(len(found))),
    "scores under 0.1 lost": lambda found, _: found[found.scores >= 0.1],
    "the rarest class lost": lambda found, _: found[found.categories != CLASSES - 1],
    "1 detection in 20 lost": lambda found, random: found[random.random(len(found)) > 0.05],
    "1 image in 20 lost": lambda found, random: found[~in_some_images(found, random)],
    "1 image in 20 shifted": lambda found, random: shifted(found, 20 * in_some_images(found, random)),
}


class Shares(NamedTuple):
    """Of the trials."""

    covered: float  # the interval holds the true change
    passed: float  # with labels
    passed_unlabelled: float
    struck: float  # the change touches a drawn image
    passed_if_struck: float  # either way


def drawn(tables, images):
    def subset(rows):
        rows = rows[np.isin(rows.images, images)]
        return dataclasses.replace(rows, images=images.searchsorted(rows.images))

    return dataclasses.replace(tables, images=len(images), truth=subset(tables.truth), found=subset(tables.found))


def answers_in(tables):
    for found in tables.found.by_image(tables.images):
        columns = found.boxes_xyxy.astype(np.float32), found.scores.astype(np.float32), found.categories
        yield Detections(*columns)[np.argsort(-found.scores)]


def simulate(change, sizes, trials, seed=0):
    """The true change as a share of the AP, and the `Shares` for each size."""
    random = np.random.default_rng(seed)
    reference = population(random)
    rounded = dataclasses.replace(reference, found=jittered(reference.found, random, 0.003))
    served = dataclasses.replace(reference, found=CHANGES[change](rounded.found, random))
    served_ap, reference_ap = (score(tables).accuracy.ap for tables in (served, reference))

    def trial(size):
        images = np.sort(random.choice(POPULATION, size, replace=False))
        ours, sound, theirs = (drawn(tables, images) for tables in (served, rounded, reference))
        pairs = [Pair(*answers, SIZE_HW) for answers in zip(answers_in(ours), answers_in(theirs), strict=True)]
        with_labels = judge_answers(pairs, [], judge_ap(ours, theirs, 0.99))
        without = judge_answers([], pairs, None)
        low, high = with_labels.ap.difference_interval
        struck = not np.array_equal(ours.found.boxes_xywh, sound.found.boxes_xywh)
        passed = with_labels.outcome == "passed", without.outcome == "passed"
        return low <= served_ap - reference_ap <= high, *passed, struck, struck and any(passed)

    def shares(size):
        *first, struck, both = np.mean([trial(size) for _ in range(trials)], axis=0)
        return Shares(*first, struck, both / struck if struck else 0.0)

    return served_ap / reference_ap - 1, [shares(size) for size in sizes]


if __name__ == "__main__":
    TRIALS, *SIZES = map(int, sys.argv[1:] or [100])
    SIZES = SIZES or [23, 40, 80]
    for name in CHANGES:
        true, rows = simulate(name, SIZES, TRIALS)
        for size, row in zip(SIZES, rows, strict=True):
            figures = ", ".join(f"{key} {share:.1%}" for key, share in row._asdict().items())
            print(f"{name} ({true:+.1%} of AP), {size} images: {figures}", flush=True)
