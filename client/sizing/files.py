"""The images that the load is made of: a sample of the user's sources, which the server has answered once."""

import functools
import heapq
import itertools
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from dalidet.builds.card import Card
from dalidet.client.predicting.catalogue import Catalogue
from dalidet.client.predicting.items import items_of
from dalidet.client.rpc.connection import Inputs
from dalidet.client.rpc.dispatcher import Dispatcher
from dalidet.data.documents import open_document
from dalidet.data.media import Kind
from dalidet.errors import InputError, ServerError

_MAX_IMAGES = 1000
_MAX_BYTES = 2**28
_MAX_SECONDS = 30  # so a slow server, or a slow bucket, gives a smaller sample


@dataclass(frozen=True)
class FailedImage:
    source: str
    error: str


@dataclass
class LoadFiles:
    files: list[bytes] = field(default_factory=list)
    failures: list[FailedImage] = field(default_factory=list)


def answered_sample(catalogue: Catalogue, card: Card, dispatcher: Dispatcher) -> LoadFiles:
    """Sends each image once, which also warms the server. A damaged one would count as a miss at every rate."""
    if next(catalogue.entries(Kind.LIVE), None):
        raise InputError("a live source cannot be sent at other rates; save some of its frames, and give those")
    sample, failure = LoadFiles(), None
    for outcome in dispatcher.run(_requests(catalogue, card)):
        source, file = outcome.tag
        if failure := outcome.error:
            sample.failures.append(FailedImage(source, str(failure).removeprefix("IMAGE: ")))
        else:
            sample.files.append(file)
    if not sample.files:
        last = sample.failures[-1]
        kind = ServerError if isinstance(failure, ServerError) else InputError
        raise kind(f"the server answered none of the images; {last.source}: {last.error}")
    return sample


def _requests(catalogue: Catalogue, card: Card) -> Iterator[tuple[tuple[str, bytes], Inputs | InputError]]:
    """Files are drawn at random. A shard, document or video gives an equal share, from its start."""
    chance, document = random.Random(0), functools.partial(open_document, card=card, dpi=None)
    entries = heapq.nsmallest(_MAX_IMAGES, catalogue.entries(), key=lambda _: chance.random())
    deadline, held_bytes = time.monotonic() + _MAX_SECONDS, 0
    for entry in entries:
        for item in itertools.islice(items_of(entry, document), _MAX_IMAGES // len(entries)):
            try:
                file = item.read(card.limits.max_file_bytes)
            except InputError as error:
                yield (item.source, b""), error
                continue
            yield (item.source, file), {"IMAGE": file}
            held_bytes += len(file)
            if held_bytes > _MAX_BYTES or time.monotonic() > deadline:
                return
