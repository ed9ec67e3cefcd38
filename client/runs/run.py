"""A finished run: everything that its results are made from."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from dalidet.card import Card
from dalidet.client.rpc.statistics import StepTime
from dalidet.client.runs.jobs import Place
from dalidet.client.runs.journal import Identity, Journal, open_journal
from dalidet.client.runs.records import Record, Traffic
from dalidet.client.runs.thumbnails import Thumbnail
from dalidet.data.classes import Names
from dalidet.errors import InputError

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
    identity: Identity | None = None
    glimpses: list[int | None] | None = None
    ended: float = 0.0  # in seconds since 1970

    @classmethod
    def load(cls, folder: Path) -> Self:
        """The finished replay in a results folder. It needs neither the shards nor a server."""
        with open_journal(folder, create=False) as journal:
            if not (ending := journal.fact("finished")):
                raise InputError(f"the replay in {folder} is unfinished; run it again, and it resumes")
            facts, names = ending["facts"], ending["categories"]
            facts |= {"steps": [StepTime(**step) for step in facts["steps"]], "server": Servers(**facts["server"])}
            return cls(
                card=Card.parse(ending["card"]),
                shards=ending["shards"],
                categories=None if names is None else {int(number): name for number, name in names.items()},
                records=list(journal.records()),
                traffic=journal.traffic(),
                conditions=Conditions(**facts),
                pictures=journal.pictures(),
                classes_given=ending.get("classes_given", False),
                identity=journal.identity(),
                glimpses=ending["glimpses"],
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

    def finish(self, journal: Journal) -> None:
        """Adds to the journal, which holds the records already, the rest of what `load` reads."""
        journal.keep_pictures(self.pictures)
        ending: dict[str, object] = {
            "card": self.card.model_dump_json(),
            "shards": self.shards,
            "categories": self.categories,
        }
        ending["classes_given"] = self.classes_given
        journal.note_fact(
            "finished", ending | {"facts": self.conditions.as_json(), "time": self.ended, "glimpses": self.glimpses}
        )
