"""Scores the parts of a replay together."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dalidet.card import Card
from dalidet.client.journal import JOURNAL_NAME, Traffic, open_journal
from dalidet.client.records import Place, Record
from dalidet.client.results import Gates, Run, write_results
from dalidet.client.thumbnails import Thumbnail
from dalidet.errors import InputError


@dataclass(frozen=True)
class _Part:
    folder: Path
    identity: dict[str, Any]
    ending: dict[str, Any]
    records: list[Record]
    traffic: Traffic
    pictures: dict[Place, Thumbnail]


def merge(
    parts: Iterable[str | Path], out: str | Path, *, min_ap: float | None = None, max_p99_ms: float | None = None
) -> dict[str, Any]:
    """Writes to `out` what one replay of all the data would, and returns what `metrics.json` holds.

    It needs neither the shards nor a server. Missing, repeated, unfinished or mismatched parts raise `InputError`.
    """
    out, gates = Path(out), Gates(min_ap, max_p99_ms)
    if (out / JOURNAL_NAME).exists():
        raise InputError(f"{out} holds a replay of its own; choose another --out")
    read = [_read(Path(folder)) for folder in parts]
    _check(read)
    traffic = Traffic(_busy_seconds(read))
    for part in read:
        traffic.add(part.traffic)
    ending, pictures = read[0].ending, {place: one for part in read for place, one in part.pictures.items()}
    run = Run(
        Card.parse(ending["card"]),
        ending["shards"],
        ending["categories"] and {int(number): name for number, name in ending["categories"].items()},
        sorted((record for part in read for record in part.records), key=lambda record: record.place),
        traffic,
        _facts(read),
        lambda _: pictures,
    )
    out.mkdir(parents=True, exist_ok=True)
    return write_results(run, gates, out)


def _read(folder: Path) -> _Part:
    with open_journal(folder, create=False) as journal:
        if not (ending := journal.fact("finished")):
            raise InputError(f"the replay in {folder} is unfinished; run it again, and it resumes")
        records = list(journal.records())
        return _Part(folder, journal.fact("identity"), ending, records, journal.traffic(), journal.pictures())


def _check(parts: Sequence[_Part]) -> None:
    if not parts:
        raise InputError("no parts were given")
    expected = _shared(parts[0])
    for part in parts[1:]:
        for name, value in _shared(part).items():
            if value != expected[name]:
                raise InputError(
                    f"{parts[0].folder} and {part.folder} are not parts of one replay: their {name} differ"
                )
    count = parts[0].identity["part"][1]
    given = Counter(part.identity["part"][0] for part in parts)
    if repeated := [f"{index}/{count}" for index, times in given.items() if times > 1]:
        raise InputError(f"part {', '.join(repeated)} is given more than once")
    if missing := [f"{index}/{count}" for index in range(count) if index not in given]:
        raise InputError(f"part {', '.join(missing[:20])} is missing")


def _shared(part: _Part) -> dict[str, Any]:
    return part.identity | {
        "part": None,
        "numbers of parts": part.identity["part"][1],
        "shards' contents": part.ending["glimpses"],
        "class names": part.ending["categories"],
    }


def _busy_seconds(parts: Sequence[_Part]) -> float:
    """How long at least one part was sending, by their machines' clocks."""
    total, reached = 0.0, 0.0
    for start, end in sorted((part.ending["time"] - part.traffic.seconds, part.ending["time"]) for part in parts):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def _facts(parts: Sequence[_Part]) -> dict[str, Any]:
    facts = [part.ending["facts"] for part in parts]
    steps = defaultdict(list)
    for step in (step for one in facts for step in one["steps"]):
        steps[step["name"]].append(step)
    figures = ("queue_ms", "compute_ms", "mean_batch_size")
    return {
        "ensemble": facts[0]["ensemble"],
        "concurrency": max(one["concurrency"] for one in facts),
        "steps": [
            {"name": name} | {key: round(float(np.mean([step[key] for step in found])), 3) for key in figures}
            for name, found in steps.items()
        ],
        "server": facts[0]["server"] | {"urls": sorted({url for one in facts for url in one["server"]["urls"]})},
        "merged_parts": len(parts),
    }
