"""Reads again the images that a comparison shows. One that cannot be had costs only its picture."""

import functools
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from dalidet.builds.card import Card
from dalidet.client.comparison.sides import Side
from dalidet.client.predicting.catalogue import Catalogue
from dalidet.client.predicting.items import items_of
from dalidet.client.replaying.plan import ReplayPlan
from dalidet.client.replaying.samples import Samples, Selection
from dalidet.client.rpc.dispatcher import Pace
from dalidet.client.runs.thumbnails import Thumbnail, make_thumbnail
from dalidet.data.documents import open_document
from dalidet.data.media import Kind
from dalidet.data.shards.shard_set import ShardSet
from dalidet.data.video import is_live

log = logging.getLogger(__name__)

ItemName = tuple[str, int | None, int]  # a line's source, frame and page; what is no document is its own page 1


def sample_pictures(sides: Sequence[Side], images: Collection[int], shards: list[str] | None) -> dict[int, Thumbnail]:
    """From the journals, and then from `shards` or those that the replays name."""
    found = {
        image: side.run.pictures[place]
        for side in sides
        for image in images
        if (place := side.records[image].place) in side.run.pictures
    }
    for side in sides[:1] if shards else sides:
        if wanted := [image for image in images if image not in found]:
            with _forgiving():
                found.update(_from_shards(side, wanted, shards))
    return found


def _from_shards(side: Side, images: list[int], shards: list[str] | None) -> Iterator[tuple[int, Thumbnail]]:
    wanted, locations = defaultdict(list), dict(enumerate(shards or side.metrics.data.shards))
    for image in images:
        wanted[side.records[image].name].append(image)
    holding = {side.records[image].place[0] for image in images}
    if not shards and holding <= locations.keys():
        locations = {index: locations[index] for index in sorted(holding)}
    plan = ReplayPlan(side.run.card, Pace(1), member=side.run.identity.get("options", {}).get("member"))
    with Samples(plan, locations, ShardSet(locations.values(), keep_copies=False), Selection()) as samples:
        for ticket in samples.tickets():
            with _forgiving():
                for image in wanted.get(str(ticket.sample.notes().get("file_name", ticket.sample.key)), ()):
                    job, checksum = plan.read(ticket), side.records[image].checksum
                    if job.checksum == checksum or checksum < 0:
                        yield image, make_thumbnail(job.files["IMAGE"])


def item_pictures(items: Collection[ItemName], card: Card, dpi: int | None) -> dict[ItemName, Thumbnail]:
    """From the files that the lines name. A live source is not opened: its frames are gone."""
    by_file = defaultdict(set)
    found: dict[ItemName, Thumbnail] = {}
    for item in items:
        source = item[0]
        for file in {
            source,
            *(source[:at] for at, letter in enumerate(source) if letter == "#"),
        }:  # or a shard's member
            by_file[file].add(item)
    for file in sorted(by_file, key=len):
        if (wanted := by_file[file] - found.keys()) and not is_live(file):
            with _forgiving():
                found.update(_from_file(file, wanted, card, dpi))
    return found


def _from_file(file: str, wanted: set[ItemName], card: Card, dpi: int | None) -> Iterator[tuple[ItemName, Thumbnail]]:
    with Catalogue([file]) as catalogue:
        for entry in catalogue.entries(Kind.IMAGE, Kind.DOCUMENT, Kind.SHARD, Kind.VIDEO):
            for item in items_of(entry, functools.partial(open_document, card=card, dpi=dpi)):
                page = item.in_document.page if item.in_document else 1
                if (name := (item.source, item.frame, page)) in wanted:
                    yield name, make_thumbnail(item.read(card.limits.max_file_bytes))
                    if not (wanted := wanted - {name}):
                        return


@contextmanager
def _forgiving() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the caller counts what is missing
        log.debug("a picture cannot be read: %s", error)
