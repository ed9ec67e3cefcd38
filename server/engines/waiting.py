"""The images that wait for the compiled engine, and the choice of its next batch."""

import itertools
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

from dalidet.admit.pulse import Pulse

_MAX_PIXELS = 2**27  # that a batch decodes, which bounds the decoder's memory

Waiter = TypeVar("Waiter")
Shape = TypeVar("Shape", bound=Hashable)


class Activity:
    """Shows the watchdog when any of the engine's work last ended, or began after a rest."""

    def __init__(self, pulse: Pulse) -> None:
        self._pulse, self._under_way, self._turn = pulse, 0, threading.Lock()

    def begin(self) -> None:
        with self._turn:
            self._under_way += 1
            if self._under_way == 1:
                self._pulse.mark(busy=True)

    def end(self) -> None:
        with self._turn:
            self._under_way -= 1
            self._pulse.mark(busy=self._under_way > 0)

    @contextmanager
    def during(self) -> Iterator[None]:
        self.begin()
        try:
            yield
        finally:
            self.end()


class WaitingRoom(Generic[Shape, Waiter]):
    """A batch holds images of one shape: that of the one that has waited longest, so that none starves.

    It is formed as late as the GPU allows, so that it is as full as it can be.
    """

    def __init__(
        self,
        batch_sizes: Mapping[Shape, Sequence[int]],
        depth: int,
        activity: Activity,
        pixels_of: Callable[[Waiter], int],
    ) -> None:
        """Two batches may be under way, or `depth` while a full one is waiting."""
        self._batch_sizes, self._depth, self._activity, self._pixels_of = batch_sizes, depth, activity, pixels_of
        self._full = max(sizes[-1] for sizes in batch_sizes.values())
        self._lines: dict[Shape, deque[tuple[int, Waiter]]] = defaultdict(deque)
        self._arrivals = itertools.count()
        self._waiting = self._under_way = 0
        self._has_work = threading.Condition()

    def add(self, items: Iterable[tuple[Shape, Waiter]]) -> None:
        with self._has_work:
            for shape, item in items:
                self._lines[shape].append((next(self._arrivals), item))
                self._waiting += 1
            self._wake()

    def take(self) -> tuple[Shape, list[Waiter]]:
        """Waits for the next batch, which is under way until `finish`."""
        with self._has_work:
            self._has_work.wait_for(self._may_start)
            shape, line = min((entry for entry in self._lines.items() if entry[1]), key=lambda entry: entry[1][0][0])
            totals = itertools.accumulate(self._pixels_of(item) for _, item in itertools.islice(line, self._full))
            fitting = max(1, sum(total <= _MAX_PIXELS for total in totals))
            batch = [line.popleft()[1] for _ in range(self._size(shape, fitting))]
            self._waiting -= len(batch)
            self._begin()
            self._wake()
            return shape, batch

    def enter_if_idle(self) -> bool:
        """Whether the caller may run a batch of its own, which is then under way until `finish`."""
        with self._has_work:
            is_idle = not (self._under_way or self._waiting)
            if is_idle:
                self._begin()
            return is_idle

    def finish(self) -> None:
        with self._has_work:
            self._under_way -= 1
            self._activity.end()
            self._wake()

    def _begin(self) -> None:
        self._under_way += 1
        self._activity.begin()

    def _is_busy(self) -> bool:
        return self._waiting >= self._full

    def _may_start(self) -> bool:
        return self._waiting > 0 and self._under_way < (self._depth if self._is_busy() else 2)

    def _size(self, shape: Shape, available: int) -> int:
        """The engine pads a batch up to one of its sizes. When it is busy, that time is better given to others."""
        sizes = self._batch_sizes[shape]
        return max(size for size in sizes if size <= available) if self._is_busy() else min(available, sizes[-1])

    def _wake(self) -> None:
        if self._may_start():
            self._has_work.notify()
