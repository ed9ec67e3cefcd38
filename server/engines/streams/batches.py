"""Runs the pictures of all cameras through the engine together."""

import itertools
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dalidet.server.engines.streams.canvas import Painter
from dalidet.server.link import NamedArrays

if TYPE_CHECKING:
    from dalidet.server.engines.compiled import CompiledEngine

Working = Callable[[], AbstractContextManager[None]]  # around each piece of work, for the watchdog

_UNDER_WAY = 2  # batches: one is prepared while the other runs
_INTERVAL_S = 0.01  # between batches that are not full. Each costs as much Python as several pictures do


@dataclass(frozen=True, eq=False)
class Placing:
    """How the pictures of one format enter the network."""

    painter: Painter
    geometry: NDArray[np.float32]  # (6,)
    shape_hw: tuple[int, int]


class Waiting(NamedTuple):
    picture: torch.Tensor  # NV12
    placing: Placing
    answer: Callable[[NamedArrays | Exception], object]  # gets outputs of one row


class Batcher:
    def __init__(self, engine: "CompiledEngine", working: Working) -> None:
        self._engine, self._working = engine, working
        self._waiting: list[Waiting] = []
        self._changed, self._turn = threading.Condition(), threading.Lock()
        self._due_s = 0.0
        for _ in range(_UNDER_WAY):
            threading.Thread(target=self._run, daemon=True).start()

    def add(self, pictures: list[Waiting]) -> None:
        with self._changed:
            self._waiting += pictures
            self._changed.notify()

    def _run(self) -> None:
        self._engine.use_on_this_thread()
        while True:
            self._answer(self._take())

    def _take(self) -> list[Waiting]:
        """Those of the same shape as the one that has waited longest, with equal formats side by side."""
        with self._turn:
            time.sleep(max(0, self._due_s - time.monotonic()))
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                shape_hw = self._waiting[0].placing.shape_hw
                batch = [one for one in self._waiting if one.placing.shape_hw == shape_hw]
                batch = batch[: _size(len(batch), self._engine.batch_sizes[shape_hw])]
                taken = set(map(id, batch))
                self._waiting = [one for one in self._waiting if id(one) not in taken]
                is_behind = len(self._waiting) >= len(batch)
            self._due_s = 0 if is_behind else time.monotonic() + _INTERVAL_S
        return sorted(batch, key=lambda one: id(one.placing))

    def _answer(self, batch: list[Waiting]) -> None:
        try:
            with self._working():
                outputs = self._detect(batch)
        except Exception as error:
            for one in batch:
                one.answer(error)
        else:
            for row, one in enumerate(batch):
                one.answer({name: rows[row : row + 1] for name, rows in outputs.items()})

    def _detect(self, batch: list[Waiting]) -> NamedArrays:
        shape_hw, first = batch[0].placing.shape_hw, 0
        canvases = torch.empty((len(batch), *shape_hw, 3), device=batch[0].picture.device)
        for placing, group in itertools.groupby(batch, lambda one: one.placing):
            pictures = [one.picture for one in group]
            placing.painter.paint(pictures, canvases[first : first + len(pictures)])
            first += len(pictures)
        return self._engine.launch(canvases, np.array([one.placing.geometry for one in batch]), shape_hw).result()


def _size(available: int, sizes: list[int]) -> int:
    """The engine pads a batch up to one of its sizes. More than one row of padding is better given to later frames."""
    return available if available + 1 in sizes else max(size for size in sizes if size <= available)
