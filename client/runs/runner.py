"""The one run: from a source through the servers to a sink, in this process, in several, or on Ray."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

from dalidet.client.rpc.connection import Access
from dalidet.client.rpc.dispatcher import Pace
from dalidet.client.rpc.fleet import Fleet, open_fleet
from dalidet.client.runs.plan import Plan, Sink, Source
from dalidet.client.runs.processes import Workers, worthwhile_processes
from dalidet.client.runs.send import Deliveries, in_order, numbered, send_source
from dalidet.errors import InputError


@dataclass(frozen=True)
class Runner:
    fleet: Fleet
    urls: list[str]
    access: Access | None
    processes: int | None
    ray: str | None  # a cluster's address

    def pace(self, concurrency: int | None, timeout_s: float, patience_s: float) -> Pace:
        """By default it fills every server. On Ray it applies to each task, so there it fills one."""
        each = self.fleet.concurrencies()
        return Pace(concurrency or (min(each) if self.ray else sum(each)), timeout_s, patience_s)

    def run(self, plan: Plan, source: Source, sink: Sink, on_done: Callable[[int], object]) -> None:
        """`on_done` gets the count of jobs so far, those of an interrupted run included."""
        with self._route(plan, source) as deliveries, sink.receiving(), closing(deliveries):
            for done, delivery in enumerate(deliveries, len(sink) + 1):
                sink.take(delivery)
                on_done(done)

    @contextmanager
    def _route(self, plan: Plan, source: Source) -> Iterator[Deliveries]:
        """Ready to send, which begins when the first delivery is asked for."""
        if self.ray:
            from dalidet.client.runs import cluster

            with cluster.connected(self.ray):
                yield cluster.send_tasks(plan, source, self.urls, self.access)
        elif (count := self._process_count(plan, source)) > 1:
            with Workers(count, plan, self.urls, self.access) as workers:
                yield in_order(workers.send(numbered(source.tickets(portable=True))))
        else:
            yield send_source(plan, source, self.fleet.connections, self.fleet.absent)

    def _process_count(self, plan: Plan, source: Source) -> int:
        """By default, several only where the server is a GPU and the run is long enough to repay their start."""
        if self.processes == 1 or (self.processes is None and plan.card.device != "gpu"):
            return 1
        tickets, concurrency = source.portable_count(), plan.pace.concurrency
        if tickets is None:
            if self.processes:
                raise InputError("--processes needs shards that are local and not compressed")
            return 1
        return min(self.processes or worthwhile_processes(tickets, concurrency), concurrency, tickets)


@contextmanager
def open_runner(
    url: str | Sequence[str], name: str, access: Access | None, *, processes: int | None, ray: str | None
) -> Iterator[Runner]:
    if processes is not None and (processes < 1 or ray):
        raise InputError("--processes must be at least 1, and does not go with --ray")
    urls = [url] if isinstance(url, str) else list(url)
    with open_fleet(urls, name, access) as fleet:
        yield Runner(fleet, urls, access, processes, ray)
