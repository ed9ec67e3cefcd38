"""Sends the frames that lie in one piece of a video as one request, for the server to decode."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic

import numpy as np

from dalidet.builds.card import Card
from dalidet.client.frames import as_file
from dalidet.client.rpc.connection import VIDEO_ENSEMBLE, Inputs
from dalidet.client.rpc.dispatcher import Dispatcher, Outcome, Pace, Tag
from dalidet.data.video.pieces import Piece, Wanted
from dalidet.errors import InputError

log = logging.getLogger(__name__)

_FRAMES_PER_PIECE = 4  # of the requests in flight: a piece takes the place of so many frames
_LONGER = 8  # times the deadline of a frame


class PieceSender(Generic[Tag]):
    """Stands in for a dispatcher of the role `detect`. A piece that the server fails on is decoded here."""

    def __init__(
        self,
        dispatcher_of: Callable[[str, Pace], Dispatcher],
        card: Card,
        pace: Pace,
        piece_of: Callable[[Tag], tuple[Piece, Wanted] | None],
    ) -> None:
        slower = Pace(
            math.ceil(pace.concurrency / _FRAMES_PER_PIECE), min(_LONGER * pace.timeout_s, 86_400), pace.patience_s
        )
        self._frames, self._pieces = dispatcher_of("detect", pace), dispatcher_of(VIDEO_ENSEMBLE, slower)
        self._max_bytes, self._piece_of = card.limits.max_file_bytes, piece_of
        self._has_warned = False

    def run(self, work: Iterable[tuple[Tag, Inputs | InputError]]) -> Iterator[Outcome[Tag]]:
        """As `Dispatcher.run`: an outcome for each frame."""
        for in_pieces, alike in itertools.groupby(work, lambda one: self._piece_of(one[0]) is not None):
            if not in_pieces:
                yield from self._frames.run(alike)
                continue
            for outcome in self._pieces.run(self._requests(tag for tag, _ in alike)):
                piece, tags = outcome.tag
                if outcome.error:
                    self._warn(outcome.error)
                    yield from self._frames.run(self._decoded(piece, tags))
                    continue
                for row, tag in enumerate(tags):
                    outputs = {name.removeprefix("FRAME_"): rows[row] for name, rows in outcome.outputs.items()}
                    yield Outcome(tag, outputs, None, outcome.latency_ms, outcome.retries, outcome.model_version)

    def _requests(self, tags: Iterable[Tag]) -> Iterator[tuple[tuple[Piece, list[Tag]], Inputs]]:
        located = ((tag, *where) for tag in tags if (where := self._piece_of(tag)))
        for piece, group in itertools.groupby(located, lambda one: one[1]):
            own, _, wanted = map(list, zip(*group, strict=True))  # without those that an earlier run has written
            places = np.array([one.place for one in wanted], np.int32)
            yield (dataclasses.replace(piece, wanted=wanted), own), {"VIDEO": piece.file, "FRAMES": places}

    def _decoded(self, piece: Piece, tags: Sequence[Tag]) -> Iterator[tuple[Tag, Inputs | InputError]]:
        left = iter(tags)
        try:
            for frame, tag in zip(piece.decoded(), left, strict=True):
                yield tag, {"IMAGE": as_file(frame.rgb, max_bytes=self._max_bytes)}
        except InputError as error:
            yield from zip(left, itertools.repeat(error))

    def _warn(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("the client decodes what the server does not, which is slower (%s)", error)
