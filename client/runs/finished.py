"""A finished replay: everything that its results are made from."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from pydantic import TypeAdapter

from dalidet.builds.card import Card
from dalidet.client.rpc.statistics import StepTime
from dalidet.client.runs.journal import JOURNAL_NAME, Identity, new_journal, stored_journal, unfinished_journal
from dalidet.client.runs.records import Place, Record, Traffic
from dalidet.client.runs.thumbnails import Thumbnail
from dalidet.data.classes import Names
from dalidet.errors import InputError

log = logging.getLogger(__name__)

Naming = Literal["model", "shards", "option"]  # whose names the labels' class numbers stand for


@dataclass(frozen=True)
class Servers:
    version: str  # Triton's
    urls: list[str]


@dataclass(frozen=True)
class Conditions:
    """How a run was sent."""

    ensemble: str
    concurrency: int
    steps: list[StepTime]
    server: Servers
    part: str | None = None  # as the user gave it
    merged_parts: int | None = None
    tile: bool | None = None  # True with --tile

    def as_json(self) -> dict[str, object]:
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}


@dataclass(frozen=True)
class Run:
    card: Card
    shards: Sequence[str]  # as shown to the user
    categories: Names | None  # None where the labels are the model's own numbers
    records: Sequence[Record]  # in the order of the data
    traffic: Traffic
    conditions: Conditions
    pictures: Mapping[Place, Thumbnail] = field(default_factory=dict)  # of the images that the report shows
    unlabelled: frozenset[int] = frozenset()  # the shards without labels, which only verify takes
    classes_given: bool = False  # `categories` come from --classes
    # What `merge` compares and adds up:
    identity: Identity = field(default_factory=dict)
    shard_checksums: Sequence[str | None] = ()
    ended: float = 0.0  # in seconds since 1970

    @classmethod
    def load(cls, folder: Path) -> Self:
        """From the `--out` folder of a replay or a merge. It needs neither the shards nor a server."""
        is_under_way = unfinished_journal(folder, "replay").exists()
        with stored_journal(folder / JOURNAL_NAME) as journal:
            ending = journal.fact("finished")
            if not ending and (is_under_way or journal.fact("identity")):
                raise InputError(f"the replay in {folder} is unfinished; run it again, and it resumes")
            if not ending:
                raise InputError(f"{folder} holds no replay: {JOURNAL_NAME} is missing")
            if is_under_way:
                log.warning("a later replay in %s is unfinished, so the results before it are used", folder)
            card, names = Card.parse(ending["card"]), ending["categories"]
            return cls(
                card=card,
                shards=ending["shards"],
                categories=None if names is None else {int(number): name for number, name in names.items()},
                records=journal.records(card.class_names),
                traffic=journal.traffic(),
                conditions=TypeAdapter(Conditions).validate_python(ending["facts"]),
                pictures=journal.pictures(),
                classes_given=ending["classes_given"],
                identity=journal.fact("identity") or {},
                shard_checksums=ending["shard_checksums"],
                ended=ending["time"],
            )

    @property
    def is_packed(self) -> bool:
        return any("dalidet" in record.notes for record in self.records)

    @property
    def naming(self) -> Naming:
        if self.categories is None:
            return "model"
        return "shards" if self.is_packed and not self.classes_given else "option"

    def labelled(self, records: Sequence[Record]) -> list[Record]:
        return [record for record in records if record.place[0] not in self.unlabelled]

    def save(self, folder: Path) -> None:
        """Writes the journal that `load` reads."""
        ending = {
            "card": self.card.model_dump_json(),
            "shards": self.shards,
            "categories": self.categories,
            "classes_given": self.classes_given,
            "facts": self.conditions.as_json(),
            "time": self.ended,
            "shard_checksums": self.shard_checksums,
        }
        with new_journal(folder / JOURNAL_NAME) as journal:
            journal.add(self.records, self.traffic, self.pictures)
            journal.note_fact("identity", self.identity)
            journal.note_fact("finished", ending)
