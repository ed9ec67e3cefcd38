"""Limits the pictures that the gateway cuts into tiles, since it must decode them and a small file can be huge."""

import asyncio
import random
import time

from fastapi import HTTPException

from dalidet.builds.card import Card
from dalidet.client.gateway.ledger import Ledger
from dalidet.client.gateway.upstream import Overloaded, Upstream
from dalidet.client.tiles import tile_count, tile_size_hw
from dalidet.data.picture_size import upright_size
from dalidet.detections import Detections

_MAX_PIXELS = 100_000_000  # decoded by all processes together; Pillow takes 4 bytes for each
_MAX_TILES = 2000  # of one picture
_AT_ONCE = 2  # pictures in one process: each takes one of the threads that other requests need too
_LOOK_S = 0.05  # between looks for room


class Tiling:
    def __init__(self, ledger: Ledger, timeout_s: float) -> None:
        self._ledger, self._timeout_s = ledger, timeout_s
        self._under_way = 0

    async def detect(self, upstream: Upstream, file: bytes) -> tuple[Detections, Card]:
        """As `Upstream.detect` with tiles. The picture waits for its turn, for as long as the timeout."""
        height, width = await asyncio.to_thread(upright_size, file)
        pixels, tiles = height * width, tile_count((height, width), tile_size_hw(await upstream.card()))
        if pixels > _MAX_PIXELS or tiles > _MAX_TILES:
            raise HTTPException(
                413,
                f"the picture has {pixels:,} pixels and needs {tiles:,} tiles, and the gateway's limits are "
                f"{_MAX_PIXELS:,} and {_MAX_TILES:,}; send it in parts, or use dalidet predict --tile",
            )
        deadline = time.monotonic() + self._timeout_s
        while not self._take_room(pixels):
            if time.monotonic() > deadline:
                raise Overloaded("the gateway is busy with the tiles of other pictures")
            await asyncio.sleep(random.uniform(0, _LOOK_S))  # two processes that have met must not meet again
        try:
            return await upstream.detect(file, tile=True)
        finally:
            self._give_back(pixels)

    def _take_room(self, pixels: int) -> bool:
        """A process counts its picture before it looks, so that two cannot both take the last room."""
        self._under_way += 1
        fits = self._ledger.add_tiled(pixels) <= _MAX_PIXELS and self._under_way <= _AT_ONCE
        if not fits:
            self._give_back(pixels)
        return fits

    def _give_back(self, pixels: int) -> None:
        self._under_way -= 1
        self._ledger.add_tiled(-pixels)
