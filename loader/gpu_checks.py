"""Tries a loader's GPU decoder on a picture whose pixels are known."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dalidet.builds.card import Card
from dalidet.builds.decoder_faults import DecoderFault
from dalidet.loader.admission import Row
from dalidet.pipelines.ensembles.warmup import blank_sample

_STEP = 31  # between the values that are compared

_colours = random.SystemRandom()  # which leaves the user's seeded generator alone


def check_full_batch(run: Callable[[list[Row]], Sequence[Any]], card: Card, batch_size: int) -> None:
    """Raises `DecoderFault` unless JPEGs come out as the same picture does from a PNG, which the CPU decodes.

    The colour is new each time, so that no picture that is left in memory can pass for it.
    """
    colour = (_colours.randrange(225, 256), _colours.randrange(40, 216), _colours.randrange(30))
    found, expected = (
        _some_pixels(run([Row(inputs=blank_sample(card, kind, colour))] * count))
        for kind, count in (("JPEG", batch_size), ("PNG", 1))
    )
    if not np.abs(found - expected).max() <= 0.05 * np.abs(expected).max():
        raise DecoderFault("a test picture came out wrong")


def _some_pixels(outputs: Sequence[Any]) -> Any:
    return np.array([np.asarray(one.as_cpu()).flat[::_STEP] for one in outputs[0]], np.float32)
