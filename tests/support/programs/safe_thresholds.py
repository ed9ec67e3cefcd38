"""How often the thresholds written for a target hold on other images.

`python -m tests.support.programs.safe_thresholds` prints it. Each trial chooses them on a fresh set of images.
"""

import numpy as np

from dalidet.client.metrics.mistakes import analyse_errors
from dalidet.client.metrics.operating import MIN_OBJECTS, Goal, choose_thresholds
from dalidet.client.metrics.tables import tabulate
from tests.support.simulated import detected, scenes

CLASSES = 12


def drawn(random, images):
    records = detected(random, scenes(random, images, CLASSES), CLASSES)
    tables = tabulate(records, dict(enumerate(map(str, range(CLASSES)))), None)
    return tables, analyse_errors(tables)


def simulate(goal, images, trials, other_images=20_000):
    """The shares of trials that write a file, that write one which misses overall, and one which misses in any class
    for which it is called safe; and how often the point `target` misses.
    """
    random = np.random.default_rng(0)
    other, judged = drawn(random, other_images)
    found, objects = other.found, np.bincount(other.truth.categories[other.objects])
    right, false = (
        [np.sort(found.scores[kind & (found.categories == number)]) for number in range(CLASSES)]
        for kind in (judged.right, judged.false)
    )

    def misses(least_by_class):
        hits, strays = (
            sum(len(scores[number]) - scores[number].searchsorted(least) for number, least in least_by_class.items())
            for scores in (right, false)
        )
        return hits < goal.share * (hits + strays if goal.precision else objects[list(least_by_class)].sum())

    files, by_class, targets = [], [], []
    for _ in range(trials):
        chosen = choose_thresholds(*drawn(random, images), goal)
        if chosen.overall.target:
            targets.append(misses(dict.fromkeys(range(CLASSES), chosen.overall.target.min_score)))
        if chosen.shipped:
            default = dict.fromkeys(range(CLASSES), chosen.overall.safe.min_score)
            files.append(misses(default | {one.id: one.shipped for one in chosen.per_class}))
            promised = [one for one in chosen.per_class if one.objects >= MIN_OBJECTS and one.is_safe(goal)]
            by_class.append(any(misses({one.id: one.shipped}) for one in promised))
    return len(files) / trials, sum(files) / trials, sum(by_class) / trials, np.mean(targets)


if __name__ == "__main__":
    SHARES = "{:.1%} write a file, {:.1%} one that misses, {:.1%} one that misses in a class; {:.1%} of targets miss"
    for precision, recall, images in ((0.75, None, 300), (None, 0.5, 300), (0.75, None, 60), (0.9, None, 60)):
        goal = Goal(precision, recall)
        print(f"{goal}, {images} images: {SHARES.format(*simulate(goal, images, 200))}", flush=True)
