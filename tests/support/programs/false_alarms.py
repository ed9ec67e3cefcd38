"""How often `compare` fails one of two equally good models. `python -m tests.support.programs.false_alarms` prints it.

Each trial draws images, and two detectors that err independently. No loss at all is allowed, which is the hardest case.
"""

import sys

import numpy as np

from dalidet.client.metrics.tables import tabulate
from dalidet.client.metrics.verdicts.change import measure_changes
from tests.support.simulated import detected, only, scenes


def simulate(images, classes, trials, *, gated=(0, 2, 5), spoil=None, seed=0):
    """The shares of trials that fail overall, that fail at all, and that confirm a loss in any class."""
    random, names, outcomes = np.random.default_rng(seed), dict(enumerate(map(str, range(classes)))), []
    for _ in range(trials):
        records = scenes(random, images, classes)
        base, new = (detected(random, records, classes) for _ in range(2))
        if spoil is not None:
            new = only(new, lambda found: (found.class_ids != spoil) | (found.scores * 1000 % 2 < 1))
        changes = measure_changes(tabulate(base, names, None), tabulate(new, names, None), 0.0, gated)
        every = [changes.overall, *changes.by_class.values()]
        failed = [one.outcome == "failed" for one in every]
        outcomes.append((failed[0], any(failed), any(one.confirmed == "loss" for one in every)))
    return np.mean(outcomes, axis=0)


if __name__ == "__main__":
    TRIALS = int(sys.argv[1]) if sys.argv[1:] else 200
    for images, classes, spoil in ((30, 8, None), (200, 80, None), (200, 80, 2)):
        overall, failed, named = simulate(images, classes, TRIALS, spoil=spoil)
        what = "equal models" if spoil is None else "half of one gated class lost"
        figures = f"{overall:.1%} fail overall, {failed:.1%} fail, {named:.1%} name a class"
        print(f"{what}, {images} images, {classes} classes: {figures}", flush=True)
