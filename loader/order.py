"""Which samples make up each step of an epoch. Every rank works out the same order and takes its share."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dalidet.errors import InputError


class Draw(NamedTuple):
    item: Any  # an index into the source, or a stream's sample
    seed: int
    for_class: int = -1


Step = list[Draw | None]  # None is padding


def in_order(items: Iterable[Any], random: np.random.Generator) -> Iterator[Draw]:
    """Seeds count up from a random start; the pipeline hashes them."""
    return map(Draw, items, itertools.count(int(random.integers(2**62))))


def balanced(
    by_class: Mapping[int, Sequence[int]], classes: int, each: int, batches: int, random: np.random.Generator
) -> Iterator[Draw]:
    """Classes take turns, and so do the samples of each. A batch repeats a sample only if a class has no others."""
    if len(by_class) < classes:
        raise InputError(f"balance asks for {classes} classes in a batch, and the data has {len(by_class)}")
    class_deck = _Deck(sorted(by_class), random)
    decks = {number: _Deck(indices, random) for number, indices in by_class.items()}
    seeds = itertools.count(int(random.integers(2**62)))
    for _ in range(batches):
        taken: set[int] = set()
        for number in class_deck.deal(classes, set()):
            yield from (Draw(index, next(seeds), number) for index in decks[number].deal(each, taken))


def steps_of(draws: Iterator[Draw], batch_size: int, rank: int, world_size: int) -> Iterator[Step]:
    """The ranks split each round evenly, and padding evens out the last."""
    while everyone := list(itertools.islice(draws, batch_size * world_size)):
        size = -(-len(everyone) // world_size)
        step: Step = list(everyone[rank * size : (rank + 1) * size])
        yield step + [None] * (size - len(step))


class _Deck:
    """Deals every number once before it is shuffled again."""

    def __init__(self, numbers: Sequence[int], random: np.random.Generator) -> None:
        self._numbers = numbers
        self._random = random
        self._left: list[int] = []

    def deal(self, count: int, taken: set[int]) -> list[int]:
        """Passes over the numbers in `taken` while there are others, and adds to it."""
        hand = []
        for _ in range(count):
            if taken.issuperset(self._left[-len(taken) - 1 :]) and len(self._left) < len(self._numbers):
                self._left[:0] = self._random.permutation(self._numbers).tolist()
            fresh = (place for place in reversed(range(len(self._left))) if self._left[place] not in taken)
            hand.append(self._left.pop(next(fresh, -1)))
            taken.add(hand[-1])
        return hand
