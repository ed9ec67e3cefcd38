"""Spreads a replay over a Ray cluster, one task for each shard. Ray places the tasks and repeats the lost ones."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import ray

from dalidet.client.rpc.connection import Access
from dalidet.client.rpc.fleet import open_connections
from dalidet.client.runs.journal import Sent
from dalidet.client.runs.send import Plan, Tally, send
from dalidet.data.classes import Names
from dalidet.data.shelf import Shelf
from dalidet.errors import DalidetError, ServerError

_RETRIES = 5


class Done(NamedTuple):
    """A task's result arrives whole or not at all, so a repeated task counts no sample twice."""

    shard: int
    tally: Tally
    categories: Names | None


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Joins the cluster for this block, unless the program is in one already."""
    if ray.is_initialized():
        yield
        return
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise ServerError(f"cannot join a Ray cluster at {address}: {str(error).splitlines()[0]}") from None
    try:
        yield
    finally:
        ray.shutdown()


def send_shards(
    plan: Plan, shards: Mapping[int, str], sent: Sent, urls: Sequence[str], access: Access | None
) -> Iterator[Done]:
    """Yields each shard's result, in order of completion."""
    task = ray.remote(_send_shard).options(max_retries=_RETRIES, scheduling_strategy="SPREAD")
    waiting = [task.remote(plan, index, shard, sent.of_shard(index), urls, access) for index, shard in shards.items()]
    try:
        while waiting:
            [done], waiting = ray.wait(waiting)
            yield ray.get(done)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None) or error
        if isinstance(cause, DalidetError):
            raise type(cause)(f"on a Ray worker: {cause}") from None
        hint = "; every node needs this version of dalidet" if "dalidet" in str(cause) else ""
        raise ServerError(f"a Ray task failed: {str(cause).strip().splitlines()[-1]}{hint}") from None
    finally:
        for unfinished in waiting:
            ray.cancel(unfinished)


def _send_shard(plan: Plan, index: int, shard: str, sent: Sent, urls: Sequence[str], access: Access | None) -> Done:
    with Shelf([shard]) as shelf, open_connections(urls, plan.card.name, access) as connections:
        reader, tally = plan.reader({index: shard}, shelf), Tally()
        # All count as absent, so that each gets work only after it has shown the replay's model.
        send(plan.jobs(reader, sent), tally, plan, connections, absent=connections)
    return Done(index, tally, reader.classes.categories)
