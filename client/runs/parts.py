"""A share of a run, for a machine of its own."""

import re
from dataclasses import dataclass
from typing import Self

from dalidet.client.runs.records import Place
from dalidet.errors import InputError


@dataclass(frozen=True)
class Part:
    """Every `count`-th shard or, where there are too few shards for that, every `count`-th sample of each."""

    index: int = 0
    count: int = 1
    shard_count: int = 1

    @classmethod
    def parse(cls, text: str, shard_count: int) -> Self:
        found = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
        if not found or int(found[1]) >= int(found[2]):
            raise InputError(f"--part is I/N with I counted from 0, as in 0/3, 1/3 and 2/3; not {text}")
        return cls(int(found[1]), int(found[2]), shard_count)

    def shards(self) -> range:
        return range(self.shard_count) if self._splits_shards else range(self.index, self.shard_count, self.count)

    def holds(self, place: Place) -> bool:
        return not self._splits_shards or sum(place) % self.count == self.index

    @property
    def _splits_shards(self) -> bool:
        return self.shard_count < self.count
