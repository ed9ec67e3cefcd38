"""The source of a prediction: some of a catalogue's files."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from dalidet.client.predicting.catalogue import Entry
from dalidet.client.predicting.items import WHOLE_FILE, Item, items_of
from dalidet.client.predicting.plan import PredictionPlan
from dalidet.client.runs.parts import Part
from dalidet.client.runs.plan import Source
from dalidet.data.media import Kind
from dalidet.data.shards.fetch import is_plain_tar
from dalidet.data.video import Frame, frames
from dalidet.data.video.pieces import Piece, pieces
from dalidet.errors import InputError

_IMAGES_PER_TASK = 1000  # on Ray; also a guess at a shard's
_SHARED = (Kind.SHARD, Kind.DOCUMENT)


def has_share_in(part: Part, entry: Entry) -> bool:
    """Where there are fewer files than parts, a shard or a document is shared among them; a video never is."""
    return entry.index in part.shards() and (entry.kind in _SHARED or part.holds((entry.index, 0)))


@dataclass(frozen=True)
class FileSource(Source):
    entries: Callable[[], Iterable[Entry]]  # lists those in which the part has a share
    plan: PredictionPlan
    part: Part
    every: int

    def tickets(self, *, portable: bool = False) -> Iterator[Item]:
        for entry in self.entries():
            for item in items_of(entry, self.plan.document, every=self.every, portable=portable, video=self._video):
                is_shared = entry.kind in _SHARED and item.position != WHOLE_FILE
                if item.position not in entry.done and self.part.holds(item.place if is_shared else (entry.index, 0)):
                    yield item

    def portable_count(self) -> int | None:
        count = 0
        for entry in self.entries():
            if entry.kind == Kind.SHARD and _needs_a_copy(entry):
                return None
            count += {Kind.IMAGE: 1, Kind.SHARD: _IMAGES_PER_TASK}.get(entry.kind, 0)
        return count

    def tasks(self) -> Iterator[Callable[[], Source]]:
        for kind, alike in itertools.groupby(self.entries(), lambda entry: entry.kind):
            while group := list(itertools.islice(alike, _IMAGES_PER_TASK if kind == Kind.IMAGE else 1)):
                yield functools.partial(FileSource, group.copy, self.plan, self.part, self.every)

    def _video(self, location: str, every: int, start: int) -> Iterable[Frame | Piece]:
        if not self.plan.server_codecs:
            return frames(location, every, start)
        return pieces(location, self.plan.server_codecs, self.plan.card.limits.max_file_bytes, every, start)


def _needs_a_copy(shard: Entry) -> bool:
    try:
        return not is_plain_tar(shard.location)
    except (InputError, OSError):
        return False  # it is listed as a failure in its turn
