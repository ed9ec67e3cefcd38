"""How often the 95% interval of an AP difference holds the true one.

`python -m tests.support.programs.interval_coverage` prints it.
A simulated population is scored whole for the truth, and each trial judges a random draw of its images.
"""

import dataclasses
import sys

import numpy as np

from dalidet.client.metrics.scoring import score
from dalidet.client.metrics.tables import Found, Tables, Truth
from dalidet.client.metrics.verdicts.gates import judge_ap

POPULATION = 20_000
CLASSES = 6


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


def jittered(share):
    def change(found, random):
        boxes = found.boxes_xywh + random.normal(0, share, (len(found), 4)) * np.tile(found.boxes_xywh[:, 2:], 2)
        scores = found.scores + random.normal(0, share, len(found))
        return dataclasses.replace(found, boxes_xywh=np.abs(boxes), scores=scores)

    return change


CHANGES = {
    "rounding": jittered(0.003),
    "looser boxes": jittered(0.02),
    "1 detection in 20 lost": lambda found, random: found[random.random(len(found)) > 0.05],
    "1 image in 20 lost": lambda found, random: found[(random.random(POPULATION) > 0.05)[found.images]],
}


def drawn(tables, images):
    def subset(rows):
        rows = rows[np.isin(rows.images, images)]
        return dataclasses.replace(rows, images=images.searchsorted(rows.images))

    return dataclasses.replace(tables, images=len(images), truth=subset(tables.truth), found=subset(tables.found))


def simulate(change, sizes, trials, seed=0):
    """The true change as a share of the AP, and for each size the shares of trials that hold it, pass and fail."""
    random = np.random.default_rng(seed)
    reference = population(random)
    served = dataclasses.replace(reference, found=CHANGES[change](reference.found, random))
    served_ap, reference_ap = (score(tables).accuracy.ap for tables in (served, reference))

    def trial(size):
        images = np.sort(random.choice(POPULATION, size, replace=False))
        gate = judge_ap(drawn(served, images), drawn(reference, images), 0.99)
        low, high = gate.difference_interval
        return low <= served_ap - reference_ap <= high, gate.outcome == "passed", gate.outcome == "failed"

    return served_ap / reference_ap - 1, [np.mean([trial(size) for _ in range(trials)], axis=0) for size in sizes]


if __name__ == "__main__":
    SIZES, TRIALS = (10, 30, 100), int(sys.argv[1]) if sys.argv[1:] else 300
    for name in CHANGES:
        true, rows = simulate(name, SIZES, TRIALS)
        for size, (held, passed, failed) in zip(SIZES, rows, strict=True):
            figures = f"{held:.1%} hold the truth, {passed:.1%} pass, {failed:.1%} fail"
            print(f"{name} ({true:+.1%} of AP), {size} images: {figures}", flush=True)
