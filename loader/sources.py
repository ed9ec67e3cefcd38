"""Where a loader's samples come from: shards, or the user's own code."""

import bisect
import functools
import inspect
import itertools
import json
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from dalidet.boxes import BoxFormat
from dalidet.data.remote.bucket import side_by_side
from dalidet.data.shards.objects import Convention
from dalidet.data.shards.sample import Sample
from dalidet.data.shards.shard import Shard, SharedClasses
from dalidet.data.shards.shard_set import MAX_OPEN_FILES, ShardSet
from dalidet.data.store import Shards
from dalidet.errors import InputError
from dalidet.files import scratch_beside
from dalidet.loader.values import as_sample

_EXPECTED = "shards, TFRecords, a sequence of samples, a generator function, or a function of an index with length="


class SourceSample(NamedTuple):
    number: int  # its place in the source
    sample: Sample
    origin: str = ""  # the file that holds it


class SampleSource:
    length: int | None = None  # None for a stream, which can only be read in order
    label_format: BoxFormat | None = None  # where the files settle it
    categories: dict[int, str] | None = None
    may_fork = True

    @functools.cached_property
    def fingerprint(self) -> str | None:
        """Of the keys in their order, where those are known without reading the samples."""
        return None

    def read(self, items: Sequence[Any]) -> list[SourceSample]:
        """By index; a stream gets back what `stream` yielded."""
        return list(items)

    def settle_labels(self, convention: Convention) -> None:
        """Called before any boxes are read. Raises `InputError` if they cannot be read for certain."""

    def stream(self) -> Iterator[SourceSample]:
        raise NotImplementedError

    def close(self) -> None:
        pass


def open_source(source: Any, length: int | None) -> SampleSource:
    if isinstance(source, SampleSource):
        return source
    if callable(source):
        try:
            inspect.signature(source).bind(*([] if length is None else [0]))
        except TypeError:
            raise InputError("a function of an index needs length=, and a generator function takes none") from None
        return _Stream(source) if length is None else _Indexed(source, length)
    if isinstance(source, str | Path) or (
        isinstance(source, list | tuple) and all(isinstance(one, str | Path) for one in source)
    ):
        return ShardSource(source)
    if isinstance(source, bytes | Mapping) or not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise InputError(f"the source is a {type(source).__name__}; expected {_EXPECTED}")
    streams = any(kind.__name__ == "IterableDataset" for kind in type(source).__mro__)  # its __getitem__ only raises
    if hasattr(source, "__len__") and hasattr(source, "__getitem__") and not streams:
        return _Indexed(source.__getitem__, len(source))
    return _Stream(lambda: source)


class ShardSource(SampleSource):
    """Lists every shard once, and then reads any sample straight from its offset."""

    def __init__(self, patterns: Shards) -> None:
        self._shards: list[Shard] = []
        self._open = ExitStack()
        weakref.finalize(self, self._open.close)
        classes, shard_set = SharedClasses(), ShardSet.of(patterns, keep_copies=False)
        try:
            for location in shard_set.locations:
                self._shards.append(shard := self._open.enter_context(shard_set.open(location)))
                shard.forget()
                if len(self._shards) > MAX_OPEN_FILES:
                    shard.release(lambda: self._copies / str(len(self._shards)))
                classes.add(shard.name, shard.categories)
        except BaseException:
            self.close()
            raise
        self._starts = [0, *itertools.accumulate(map(len, self._shards))]
        self._is_ranged = any(shard.is_ranged for shard in self._shards)
        self.length = self._starts[-1]
        self.categories = classes.categories
        self.label_format = None if self.categories is None else "xyxy"

    def settle_labels(self, convention: Convention) -> None:
        for shard in self._shards:
            shard.settle_labels(convention)
            shard.forget()

    def read(self, items: Sequence[int]) -> list[SourceSample]:
        runs = self._runs(items)
        fetched = side_by_side(self._fetch, runs) if self._is_ranged else map(self._fetch, runs)
        by_index = {item.number: item for run in fetched for item in run}
        return [by_index[index] for index in items]

    @functools.cached_property
    def fingerprint(self) -> str | None:
        return xxhash.xxh3_64_hexdigest(json.dumps([key for shard in self._shards for key in shard.keys()]).encode())  # noqa: SIM118

    def close(self) -> None:
        self._open.close()

    def _runs(self, items: Sequence[int]) -> list[list[int]]:
        """The indices, in groups that follow each other within one shard."""
        ranked = enumerate(sorted(set(items)))
        runs = itertools.groupby(ranked, lambda pair: (pair[1] - pair[0], bisect.bisect(self._starts, pair[1])))
        return [[index for _, index in run] for _, run in runs]

    def _fetch(self, run: list[int]) -> list[SourceSample]:
        number = bisect.bisect(self._starts, run[0]) - 1
        shard = self._shards[number]
        samples = shard.fetch([index - self._starts[number] for index in run])
        return [SourceSample(index, sample, shard.name) for index, sample in zip(run, samples, strict=True)]

    @functools.cached_property
    def _copies(self) -> Path:
        return self._open.enter_context(scratch_beside(Path(tempfile.gettempdir(), "shards")))


class _Indexed(SampleSource):
    def __init__(self, fetch: Callable[[int], Any], length: int) -> None:
        if length < 1:
            raise InputError("the source has no samples")
        self._fetch = fetch
        self.length = length

    def read(self, items: Sequence[int]) -> list[SourceSample]:
        return [SourceSample(index, as_sample(self._fetch(index), str(index))) for index in items]


class _Stream(SampleSource):
    may_fork = False

    def __init__(self, start: Callable[[], Any]) -> None:
        self._start = start
        self._spent: object = None

    def stream(self) -> Iterator[SourceSample]:
        values = self._start()
        if isinstance(values, tuple | bytes | str | Mapping) or not isinstance(values, Iterable):
            raise InputError(
                f"the source returned a {type(values).__name__}, not samples to iterate; expected {_EXPECTED}"
            )
        if values is self._spent:
            raise InputError("a generator lasts one epoch; pass the function that makes it")
        self._spent = values if isinstance(values, Iterator) else None
        return (SourceSample(index, as_sample(value, str(index))) for index, value in enumerate(values))
