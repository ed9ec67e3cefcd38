"""Puts the parts of a replay together again."""

import dataclasses
import itertools
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from dalidet.client.rpc.statistics import StepTime
from dalidet.client.runs.finished import Conditions, Run, Servers
from dalidet.client.runs.journal import JOURNAL_NAME
from dalidet.client.runs.records import Traffic
from dalidet.data.remote.bucket import StoredObject, is_in_bucket
from dalidet.data.remote.download import download_start
from dalidet.data.store import is_url
from dalidet.errors import InputError

_END_BYTES = 1 << 16


def shard_checksum(location: str) -> str:
    """What can be learned of a shard without reading it. Parts read different shards, so they can compare no more."""
    if is_in_bucket(location):
        stored = StoredObject.at(location)
        return f"{stored.size} {stored.version}"
    if is_url(location):
        return str(zlib.crc32(download_start(location, _END_BYTES)))
    size = Path(location).stat().st_size
    with Path(location).open("rb") as file:
        start = file.read(_END_BYTES)
        file.seek(max(0, size - _END_BYTES))
        return f"{size} {zlib.crc32(start + file.read())}"


def load_together(folders: Sequence[Path]) -> Run:
    """The run that one replay of all the data would be. Missing, repeated or mismatched parts raise `InputError`."""
    if not folders:
        raise InputError("no parts were given")
    runs = [Run.load(folder) for folder in folders]
    for folder, run in zip(folders, runs, strict=True):
        if not run.identity:
            raise InputError(f"{folder} holds no replay: {JOURNAL_NAME} is missing")
    for (folder, run), (other_folder, other) in itertools.pairwise(zip(folders, runs, strict=True)):
        if differing := _difference(run, other):
            raise InputError(f"{folder} and {other_folder} are not parts of one replay: their {differing} differ")
    _check_each_once([run.identity["part"] for run in runs])
    traffic = Traffic(_busy_seconds(runs))
    for run in runs:
        traffic.add(run.traffic)
    return dataclasses.replace(
        runs[0],
        records=sorted((record for run in runs for record in run.records), key=lambda record: record.place),
        traffic=traffic,
        conditions=_joint_conditions([run.conditions for run in runs]),
        pictures={place: picture for run in runs for place, picture in run.pictures.items()},
        classes_given=any(run.classes_given for run in runs),
        identity={**runs[0].identity, "part": [0, 1]},
        ended=max(run.ended for run in runs),
    )


def _difference(one: Run, other: Run) -> str | None:
    """The first thing that two parts of one replay would have in common, as a message calls it."""
    checksums = zip(one.shard_checksums, other.shard_checksums, strict=False)
    agreements = {name: value == other.identity[name] for name, value in one.identity.items() if name != "part"} | {
        "shards' URLs": list(filter(is_url, one.shards)) == list(filter(is_url, other.shards)),
        "numbers of parts": one.identity["part"][1] == other.identity["part"][1],
        "shards' contents": all(ours == theirs for ours, theirs in checksums if ours and theirs),
        "class names": one.categories == other.categories,
    }
    return next((name for name, agrees in agreements.items() if not agrees), None)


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
