"""The source of a replay: each sample of some shards."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dalidet.client.replaying.plan import ReplayPlan, SampleTicket
from dalidet.client.runs.journal import other_run
from dalidet.client.runs.parts import Part
from dalidet.client.runs.plan import Source
from dalidet.client.runs.records import Place
from dalidet.client.runs.thumbnails import Thumbnail, make_thumbnail
from dalidet.data.addresses import shown
from dalidet.data.classes import Names
from dalidet.data.image_folder import ImageFolder
from dalidet.data.shards.fetch import is_plain_tar
from dalidet.data.shards.objects import Convention
from dalidet.data.shards.shard import Shard, SharedClasses
from dalidet.data.shards.shard_set import ShardSet
from dalidet.data.store import is_url
from dalidet.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    """Which samples are sent, and how often."""

    part: Part = field(default_factory=Part)
    limit: int | None = None
    repeat: int = 1
    labels_optional: bool = False  # a shard with no labels at all, or a folder of images, is read too


@dataclass(frozen=True)
class Sent:
    """The key and checksum of each sample that an interrupted replay in `folder` has recorded."""

    folder: Path = Path()
    samples: Mapping[Place, tuple[str, int]] = field(default_factory=dict)


class Samples(Source):
    """Reads shards in order, and learns their class names and sizes on the way. It closes `shard_set`."""

    def __init__(self, plan: ReplayPlan, shards: Mapping[int, str], shard_set: ShardSet, selection: Selection) -> None:
        self.classes = SharedClasses()
        self.unlabelled: set[int] = set()
        self.sent = Sent()
        self._plan, self._shards, self._shard_set, self._selection = plan, shards, shard_set, selection
        self._lengths: dict[int, int] = {}

    def close(self) -> None:
        self._shard_set.close()

    def tickets(self, *, portable: bool = False) -> Iterator[SampleTicket]:
        """The first pass, less what was sent before an interruption, and then the repeats."""
        self._check_sent()
        for repeat in range(self._selection.repeat):
            for ticket in itertools.islice(self._one_pass(portable), self._selection.limit):
                if repeat:
                    yield ticket._replace(is_repeat=True)
                elif ticket.place not in self.sent.samples:
                    yield ticket

    def estimated_total(self) -> int:
        """The number of tickets, taking the shards not yet opened to be like those that were."""
        samples = round(sum(self._lengths.values()) * len(self._shards) / max(1, len(self._lengths)))
        return self._selection.repeat * min(samples, self._selection.limit or samples)

    def portable_count(self) -> int | None:
        if not all(map(is_plain_tar, self._shards.values())):
            return None
        next(self._one_pass(), None)
        return self.estimated_total()

    def tasks(self) -> Iterator[Callable[[], Source]]:
        for index, location in self._shards.items():
            own = {place: sample for place, sample in self.sent.samples.items() if place[0] == index}
            sent = Sent(self.sent.folder, own)
            yield functools.partial(_one_shard, self._plan, index, location, self._selection, sent)

    def findings(self) -> tuple[dict[int, int], Names | None]:
        return self._lengths, self.classes.categories

    def learn(self, findings: tuple[dict[int, int], Names | None]) -> None:
        lengths, categories = findings
        self._lengths |= lengths
        for index in lengths:
            self._shard_set.check(self._shards[index])
            self.classes.add(shown(self._shards[index]), categories)

    def thumbnails(self, places: Iterable[Place]) -> dict[Place, Thumbnail]:
        """Reads these samples' images again. One that cannot be had is left out, so as not to cost the result."""
        found: dict[Place, Thumbnail] = {}
        for index, wanted in itertools.groupby(sorted(places), key=lambda place: place[0]):
            try:
                location = self._shards[index]
                with ImageFolder(location) if _is_folder(location) else self._shard_set.open(location) as shard:
                    found |= {place: make_thumbnail(self._plan.image_of(shard[place[1]])) for place in wanted}
            except Exception as error:
                log.warning("the report lacks a picture: %s", error)
        return found

    def _one_pass(self, portable: bool = False) -> Iterator[SampleTicket]:
        for shard, index in zip(self._open_each(), self._shards, strict=True):
            self._check(index, shard)
            positions = [position for position in range(len(shard)) if self._selection.part.holds((index, position))]
            self._lengths[index] = len(positions)
            for position in positions:
                sample = shard.portable(position) if portable else shard[position]
                yield SampleTicket((index, position), sample, is_labelled=index not in self.unlabelled)

    def _open_each(self) -> Iterator[Shard | ImageFolder]:
        for are_folders, group in itertools.groupby(self._shards.values(), _is_folder):
            alike = list(group)
            yield from map(ImageFolder, alike) if are_folders else self._shard_set.open_in_turn(alike)

    def _check(self, index: int, shard: Shard | ImageFolder) -> None:
        card, labels_optional = self._plan.card, self._selection.labels_optional
        if isinstance(shard, Shard) and (self._plan.ensemble != "sample" or (card.sample and card.sample.boxes)):
            shard.settle_labels(Convention.of(card), labels_optional=labels_optional)
        # In a shard with labels, a sample without is still a fault.
        if labels_optional and not any(shard[position].has_labels for position in range(len(shard))):
            self.unlabelled.add(index)
            return
        self.classes.add(shard.name, shard.categories)
        if shard.categories is not None and card.label_format != "xyxy":
            raise InputError(
                f"{shard.name} holds xyxy labels, as every packed shard does, but the server was built for "
                f"{card.label_format}; build it with --label-format xyxy"
            )

    def _check_sent(self) -> None:
        """Raises `InputError` if a recorded sample has changed or gone."""
        unseen = len(self.sent.samples)
        for ticket in self._one_pass() if unseen else ():
            if ticket.place in self.sent.samples:
                job = self._plan.read(ticket)
                if self.sent.samples[ticket.place] != (job.key, job.checksum):
                    raise other_run(self.sent.folder, f"data (sample {job.key} differs)")
                unseen -= 1
                if not unseen:
                    return
        if unseen:
            raise other_run(self.sent.folder, f"data ({unseen} samples are gone)")


def _one_shard(plan: ReplayPlan, index: int, location: str, selection: Selection, sent: Sent) -> Samples:
    samples = Samples(plan, {index: location}, ShardSet([location]), selection)
    samples.sent = sent
    return samples


def _is_folder(location: str) -> bool:
    return not is_url(location) and Path(location).is_dir()
