"""Decides which samples of a run share a request."""

from dalidet.builds.card import Card
from dalidet.builds.engines import ENGINES
from dalidet.client.rpc.connection import Inputs

_MOST_FILES = 8
_FEWEST_REQUESTS = 4  # in flight, so that some travel while others are answered
_LARGEST_BYTES = 2**20  # beside a larger file's bytes, the cost of a request is small
_PAUSE_BUNDLES = 16


class Bundling:
    """One bad file fails its whole bundle, whose samples then travel alone. So do the next ones, for a while."""

    def __init__(self, size: int = 1) -> None:
        self._size = size
        self._paused_for = 0  # samples

    @classmethod
    def for_run(cls, card: Card, role: str, concurrency: int) -> "Bundling":
        if not ENGINES[card.engine].decodes or role not in ("detect", "evaluate"):
            return cls()
        return cls(min(_MOST_FILES, card.scheduling.max_batch_size, concurrency // _FEWEST_REQUESTS))

    @property
    def size(self) -> int:
        return 1 if self._paused_for else max(1, self._size)

    def takes(self, inputs: Inputs) -> bool:
        """Asked once for each sample."""
        self._paused_for = max(0, self._paused_for - 1)
        return self.size > 1 and all(
            isinstance(file, bytes) and len(file) <= _LARGEST_BYTES for file in inputs.values()
        )

    def pause(self) -> None:
        self._paused_for = _PAUSE_BUNDLES * self._size
