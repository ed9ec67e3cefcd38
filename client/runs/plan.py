"""What a command gives to a run: a source that lists the work, a plan for sending it, and a sink for the answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from dalidet.builds.card import Card
from dalidet.client.rpc.connection import Inputs
from dalidet.client.rpc.dispatcher import Dispatcher, Outcome, Pace
from dalidet.client.runs.records import Delivery, Job, Place, Record, Turn
from dalidet.client.tiles import Tiler
from dalidet.errors import InputError
from dalidet.interfaces import Resource

NumberedJob = tuple[Turn, Job]


class Ticket(Protocol):
    """An image that has not been read yet."""

    @property
    def place(self) -> Place: ...

    @property
    def is_remote(self) -> bool:
        """Whether it is read by a download, of which several may run at once."""


class Source(Resource):
    """Lists the work, less what an interrupted run has done. The images of one file follow each other."""

    @abstractmethod
    def tickets(self, *, portable: bool = False) -> Iterator[Ticket]:
        """Each must be read before the next is taken, unless they are `portable`; see `Shard.portable`."""

    def portable_count(self) -> int | None:
        """About how many tickets other processes of this machine could read. None if a shard rules them out."""
        return 0

    def tasks(self) -> Iterable[Callable[[], "Source"]]:
        """Each opens a share of this source on a Ray worker."""
        raise NotImplementedError

    def findings(self) -> Any:
        """What a share has learned of its files, for `learn` of the whole source."""

    def learn(self, findings: Any) -> None:
        pass

    def close(self) -> None:
        pass


class Sender(Protocol):
    def run(self, work: Iterable[tuple[NumberedJob, Inputs | InputError]]) -> Iterator[Outcome[NumberedJob]]:
        """As `Dispatcher.run`."""


@dataclass(frozen=True)
class Plan(ABC):
    """How a ticket becomes a request, and its outcome a record. It is pickled for other processes."""

    card: Card
    pace: Pace
    ensemble: str
    tile: bool = field(default=False, kw_only=True)

    @abstractmethod
    def read(self, ticket: Any) -> Job: ...

    @abstractmethod
    def record(self, job: Any, outcome: Outcome[Any]) -> Record: ...

    def sender(self, dispatcher_of: Callable[[str, Pace], Dispatcher]) -> Sender:
        """`dispatcher_of` takes an ensemble's role."""
        dispatcher = dispatcher_of(self.ensemble, self.pace)
        return Tiler(dispatcher, self.card) if self.tile else dispatcher


class Sink(Protocol):
    def __len__(self) -> int:
        """The records that it holds already."""

    def receiving(self) -> AbstractContextManager[None]:
        """The time in this block counts as spent sending. What it took is saved, however it ends."""

    def take(self, delivery: Delivery) -> None:
        """Called once for each job, in order within each file."""
