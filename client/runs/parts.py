"""Shares of a replay, for machines of their own, and how they are put together again."""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Self

from dalidet.client.rpc.statistics import StepTime
from dalidet.client.runs.jobs import Place
from dalidet.client.runs.records import Traffic
from dalidet.client.runs.run import Conditions, Run, Servers
from dalidet.data.store import is_url
from dalidet.errors import InputError

_GLIMPSE_BYTES = 1 << 16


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


def glimpses(shards: Sequence[str]) -> list[int | None]:
    """A checksum of each shard's two ends. Parts read different shards, so this is all that they can compare."""
    return [None if is_url(shard) else _glimpse(Path(shard)) for shard in shards]


def _glimpse(path: Path) -> int:
    with path.open("rb") as file:
        start = file.read(_GLIMPSE_BYTES)
        file.seek(max(0, path.stat().st_size - _GLIMPSE_BYTES))
        return zlib.crc32(start + file.read())


def load_together(folders: Sequence[Path]) -> Run:
    """The run that one replay of all the data would be. Missing, repeated or mismatched parts raise `InputError`."""
    if not folders:
        raise InputError("no parts were given")
    runs = [Run.load(folder) for folder in folders]
    first, expected = runs[0], _shared(runs[0])
    for folder, run in zip(folders, runs, strict=True):
        if differing := [name for name, value in _shared(run).items() if value != expected[name]]:
            raise InputError(f"{folders[0]} and {folder} are not parts of one replay: their {differing[0]} differ")
    _check_each_once([run.identity.part for run in runs if run.identity])
    traffic = Traffic(_busy_seconds(runs))
    for run in runs:
        traffic.add(run.traffic)
    return Run(
        first.card,
        first.shards,
        first.categories,
        sorted((record for run in runs for record in run.records), key=lambda record: record.place),
        traffic,
        _joint_conditions([run.conditions for run in runs]),
        {place: picture for run in runs for place, picture in run.pictures.items()},
        classes_given=any(run.classes_given for run in runs),
    )


def _shared(run: Run) -> dict[str, object]:
    """What all parts have in common, under the names that a message gives them."""
    assert run.identity
    return {
        "model settings or weights": run.identity.model,
        "data": run.identity.shards,
        "options": run.identity.options,
        "numbers of parts": run.identity.part[1],
        "shards' contents": run.glimpses,
        "class names": run.categories,
    }


def _check_each_once(parts: Sequence[Sequence[int]]) -> None:
    count, given = parts[0][1], Counter(index for index, _ in parts)
    if repeated := [f"{index}/{count}" for index, times in given.items() if times > 1]:
        raise InputError(f"part {', '.join(repeated)} is given more than once")
    if missing := [f"{index}/{count}" for index in range(count) if index not in given]:
        raise InputError(f"part {', '.join(missing[:20])} is missing")


def _busy_seconds(runs: Sequence[Run]) -> float:
    """How long at least one part was sending, by their machines' clocks."""
    total, reached = 0.0, 0.0
    for start, end in sorted((run.ended - run.traffic.seconds, run.ended) for run in runs):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def _joint_conditions(parts: Sequence[Conditions]) -> Conditions:
    by_name = defaultdict(list)
    for step in (step for part in parts for step in part.steps):
        by_name[step.name].append((step.queue_ms, step.compute_ms, step.mean_batch_size))
    return Conditions(
        ensemble=parts[0].ensemble,
        concurrency=max(part.concurrency for part in parts),
        steps=[
            StepTime(name, *(round(fmean(figure), 3) for figure in zip(*rows, strict=True)))
            for name, rows in by_name.items()
        ],
        server=Servers(parts[0].server.version, sorted({url for part in parts for url in part.server.urls})),
        merged_parts=len(parts),
        tile=parts[0].tile,
    )
