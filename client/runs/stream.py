"""The sink of a prediction: it puts lines back in the order of their items, and saves them as they come."""

import heapq
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from dalidet.client.rpc.dispatcher import Outcome
from dalidet.client.runs.ledger import DRAWN, Ledger
from dalidet.client.runs.lines import Line, PredictionPlan
from dalidet.client.tiles import advice_to_tile

log = logging.getLogger(__name__)

_SAVE_INTERVAL_S = 0.25
_MAX_HELD = 5000  # lines that wait for a late one, which then loses its place


class Stream:
    def __init__(self, ledger: Ledger, plan: PredictionPlan, on_done: Callable[[int], object]) -> None:
        self.done = ledger.count(failed=False)
        self._ledger = ledger
        self._plan = plan
        self._on_done = on_done
        self._held: list[Line] = []  # a heap by turn
        self._unsaved: list[Line] = []
        self._due = 0
        self._saved_at = time.monotonic()
        self._may_advise = not plan.tile

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        """For lines whose turns count from 0. Those that are in order are saved, however the block ends."""
        self._held, self._due = [], 0
        try:
            yield
        finally:
            self.save()

    def take(self, _outcome: Outcome[Any], record: Line | None) -> None:
        self.take_all([record] if record else [])

    def take_all(self, lines: Iterable[Line]) -> None:
        for line in lines:
            if line.drawing:
                self._ledger.publish_bytes(line.drawing[1], f"{DRAWN}/{line.drawing[0]}.boxes.jpg")
                line = line._replace(drawing=None)
            if self._may_advise and not line.failed and (advice := advice_to_tile(line.size_hw, self._plan.card)):
                self._may_advise = False
                log.info("%s: %s", line.file, advice)
            self._hold(line)
            self.done += 1
            self._on_done(self.done)
        if time.monotonic() - self._saved_at >= _SAVE_INTERVAL_S:
            self.save()

    def save(self) -> None:
        lines, self._unsaved, self._saved_at = self._unsaved, [], time.monotonic()
        self._ledger.append(lines)

    def _hold(self, line: Line) -> None:
        heapq.heappush(self._held, line)
        while self._held and (self._held[0].turn <= self._due or len(self._held) > _MAX_HELD):
            self._unsaved.append(heapq.heappop(self._held))
            self._due = max(self._due, self._unsaved[-1].turn + 1)
