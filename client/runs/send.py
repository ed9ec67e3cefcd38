"""The send loop, which every kind of run shares: jobs go from a source to the servers, and outcomes to a sink."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from dalidet.card import Card
from dalidet.client.rpc.connection import Connection, Inputs
from dalidet.client.rpc.dispatcher import Dispatcher, Outcome, Pace
from dalidet.client.runs.jobs import Job, JobReader, Ticket
from dalidet.client.runs.journal import Sent
from dalidet.client.runs.parts import Part
from dalidet.client.runs.records import Record, Sendable, Traffic, record_of
from dalidet.client.tiles import Tiler
from dalidet.data.shelf import Shelf
from dalidet.errors import InputError

AnyJob = TypeVar("AnyJob", bound=Sendable)
AnyRecord = TypeVar("AnyRecord")
Taken = TypeVar("Taken", contravariant=True)


class Sink(Protocol[Taken]):
    def take(self, outcome: Outcome[Any], record: Taken | None) -> None:
        """Called once for each job, in order of completion. A repeat has no record."""


class Sender(Protocol[AnyJob]):
    def run(self, work: Iterable[tuple[AnyJob, Inputs | InputError]]) -> Iterator[Outcome[AnyJob]]:
        """As `Dispatcher.run`."""


@dataclass
class Tally:
    """A sink that keeps everything in memory."""

    records: list[Record] = field(default_factory=list)
    traffic: Traffic = field(default_factory=Traffic)

    def take(self, outcome: Outcome[Job], record: Record | None) -> None:
        self.traffic.note(outcome)
        if record:
            self.records.append(record)


@dataclass(frozen=True)
class BasePlan(ABC, Generic[AnyJob, AnyRecord]):
    """What to send, how hard, and what to keep of the answers. It is pickled for other processes."""

    card: Card
    pace: Pace
    ensemble: str = "evaluate"
    tile: bool = field(default=False, kw_only=True)

    @abstractmethod
    def read(self, tickets: Iterable[Any]) -> Iterator[AnyJob]:
        """Makes jobs of what another process has listed."""

    @abstractmethod
    def record(self, outcome: Outcome[AnyJob]) -> AnyRecord: ...

    def sender(self, dispatcher_of: Callable[[str, Pace], Dispatcher]) -> Sender[AnyJob]:
        """`dispatcher_of` takes an ensemble's role."""
        dispatcher = dispatcher_of(self.ensemble, self.pace)
        return Tiler(dispatcher, self.card) if self.tile else dispatcher


@dataclass(frozen=True)
class Plan(BasePlan[Job, Record]):
    """For labelled samples."""

    member: str | None = None
    limit: int | None = None
    repeat: int = 1
    part: Part = field(default_factory=Part)
    labels_optional: bool = False

    def read(self, tickets: Iterable[Ticket]) -> Iterator[Job]:
        return map(self.reader({}, Shelf([])).read, tickets)

    def record(self, outcome: Outcome[Job]) -> Record:
        return record_of(outcome, self.card, scored=self.ensemble == "evaluate")

    def reader(self, shards: Mapping[int, str], shelf: Shelf) -> JobReader:
        return JobReader(
            dict(shards),
            shelf,
            self.card,
            self.member,
            ensemble=self.ensemble,
            labels_optional=self.labels_optional,
            wanted=self.part.holds,
        )

    def tickets(self, reader: JobReader, sent: Sent | None = None, *, portable: bool = False) -> Iterator[Ticket]:
        """The first pass, less what was `sent` before an interruption, and then the repeats."""
        if sent:
            sent.check(reader)
        passes = (itertools.islice(reader.tickets(portable=portable), self.limit) for _ in range(self.repeat))
        first = (ticket for ticket in next(passes) if not sent or ticket.place not in sent.samples)
        return itertools.chain(first, (ticket._replace(counts=False) for tickets in passes for ticket in tickets))

    def jobs(self, reader: JobReader, sent: Sent | None = None) -> Iterator[Job]:
        return map(reader.read, self.tickets(reader, sent))

    def estimated_total(self, reader: JobReader) -> int:
        total = reader.estimated_total()
        return self.repeat * min(total, self.limit or total)


def send(
    source: Iterable[AnyJob],
    sink: Sink[AnyRecord],
    plan: BasePlan[AnyJob, AnyRecord],
    connections: Sequence[Connection],
    *,
    absent: Sequence[Connection] = (),
    on_done: Callable[[int], object] = lambda _: None,
    singly: bool = False,
) -> None:
    """Sends every job. A server in `absent` gets work once it shows the plan's model; `on_done` gets the count.

    With `singly`, each job is answered before the next is taken, so that no answer waits for a live source.
    """
    sender = plan.sender(lambda role, pace: Dispatcher(connections, plan.card, role, pace, absent))
    work = ((job, job.problem or job.files) for job in source)
    outcomes = (outcome for one in work for outcome in sender.run([one])) if singly else sender.run(work)
    for done, outcome in enumerate(outcomes, 1):
        sink.take(outcome, plan.record(outcome) if outcome.tag.counts else None)
        on_done(done)
