"""The source of a run: each sample of some shards, as a request."""

import itertools
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from dalidet.admit.labels import encode_npy
from dalidet.admit.samples import stack_files
from dalidet.card import Card
from dalidet.client.runs.thumbnails import Thumbnail, make_thumbnail
from dalidet.data.image_folder import ImageFolder
from dalidet.data.objects import Convention
from dalidet.data.sample import Notes, Sample
from dalidet.data.shard import Shard, SharedClasses
from dalidet.data.shelf import Shelf
from dalidet.data.store import is_url
from dalidet.errors import InputError

log = logging.getLogger(__name__)
Place = tuple[int, int]  # the shard's index among all shards, and the sample's position in it

NO_LABELS = encode_npy(np.zeros((0, 5), np.float32))
NO_SAMPLE_ENSEMBLE = "the server has no sample ensemble; build it from a recipe with a [sample] table"


class Ticket(NamedTuple):
    """A sample that has not been read yet."""

    place: Place
    sample: Sample
    counts: bool = True  # False for a repeat, which is only timed


@dataclass(frozen=True)
class Job:
    """A sample, read and ready to send unless it has a `problem`."""

    place: Place
    key: str
    files: dict[str, Any]
    notes: Notes
    problem: InputError | None
    checksum: int
    counts: bool


class JobReader:
    """Reads shards in order, and learns their class names and sizes on the way.

    With `labels_optional`, a shard with no labels at all, or a folder of images, is read too and noted in `unlabelled`.
    """

    def __init__(
        self,
        shards: dict[int, str],
        shelf: Shelf,
        card: Card,
        member: str | None = None,
        *,
        ensemble: str = "evaluate",
        labels_optional: bool = False,
        wanted: Callable[[Place], bool] = lambda _: True,
    ) -> None:
        self.classes = SharedClasses()
        self.unlabelled: set[int] = set()
        self._shards = shards
        self._shelf = shelf
        self._card = card
        self._member = member
        self._ensemble = ensemble
        self._labels_optional = labels_optional
        self._wanted = wanted
        self._lengths: dict[int, int] = {}

    def __iter__(self) -> Iterator[Job]:
        return map(self.read, self.tickets())

    def tickets(self, *, portable: bool = False) -> Iterator[Ticket]:
        """Each must be read before the next is taken, unless they are `portable`; see `Shard.portable`."""
        for shard, index in zip(self._open_each(), self._shards, strict=True):
            self._check(index, shard)
            positions = [position for position in range(len(shard)) if self._wanted((index, position))]
            self._lengths[index] = len(positions)
            for position in positions:
                yield Ticket((index, position), shard.portable(position) if portable else shard[position])

    def thumbnails(self, places: Iterable[Place]) -> dict[Place, Thumbnail]:
        """Reads these samples' images again. One that cannot be had is left out, so as not to cost the result."""
        found: dict[Place, Thumbnail] = {}
        for index, wanted in itertools.groupby(sorted(places), key=lambda place: place[0]):
            try:
                location = self._shards[index]
                with (ImageFolder if _is_folder(location) else self._shelf.open)(location) as shard:
                    found |= {place: make_thumbnail(self._image(shard[place[1]])) for place in wanted}
            except Exception as error:
                log.warning("the report lacks a picture: %s", error)
        return found

    def estimated_total(self) -> int:
        """The number of samples, taking the shards not yet opened to be like those that were."""
        return round(sum(self._lengths.values()) * len(self._shards) / max(1, len(self._lengths)))

    def _open_each(self) -> Iterator[Shard | ImageFolder]:
        for are_folders, group in itertools.groupby(self._shards.values(), _is_folder):
            alike = list(group)
            yield from map(ImageFolder, alike) if are_folders else self._shelf.open_in_turn(alike)

    def _check(self, index: int, shard: Shard | ImageFolder) -> None:
        if isinstance(shard, Shard) and (self._ensemble != "sample" or (self._card.sample and self._card.sample.boxes)):
            shard.settle_labels(Convention.of(self._card), labels_optional=self._labels_optional)
        # In a shard with labels, a sample without is still a fault.
        if self._labels_optional and not any(shard[position].has_labels for position in range(len(shard))):
            self.unlabelled.add(index)
            return
        self.classes.add(shard.name, shard.categories)
        if shard.categories is not None and self._card.label_format != "xyxy":
            raise InputError(
                f"{shard.name} holds xyxy labels, as every packed shard does, but the server was built for "
                f"{self._card.label_format}; build it with --label-format xyxy"
            )

    def read(self, ticket: Ticket) -> Job:
        place, sample, counts = ticket
        files: dict[str, Any] = {}
        notes: Notes = {}
        problem = None
        try:
            notes = sample.notes()
            if self._ensemble == "sample":
                files = sample_inputs(sample, self._card, zlib.crc32(sample.key.encode()), self._member)
            else:
                labelled = place[0] not in self.unlabelled
                files["LABELS"] = sample.labels(self._card.limits.max_file_bytes) if labelled else NO_LABELS
                files["IMAGE"] = self._image(sample)
        except InputError as error:
            problem = error
            if self._ensemble != "sample" and (labels := max(sample.label_files(), key=len, default=None)):
                files["LABELS"] = labels  # so that its objects count as missed
        checksum = xxhash.xxh3_64(repr(notes).encode())
        for data in files.values():
            checksum.update(data)
        signed = checksum.intdigest() >> 1  # as SQLite's integers are
        return Job(place, sample.key, files, notes, problem, signed, counts)

    def _image(self, sample: Sample) -> bytes:
        limit = self._card.limits.max_file_bytes
        return sample.image(limit, self._member) if self._member else sample.key_image(limit, self._card.sample)


def _is_folder(location: str) -> bool:
    return not is_url(location) and Path(location).is_dir()


def sample_inputs(sample: Sample, card: Card, seed: int, member: str | None = None) -> dict[str, Any]:
    """A request to the `sample` ensemble."""
    if card.sample is None:
        raise InputError(NO_SAMPLE_ENSEMBLE)
    inputs = sample.files(card.limits.max_file_bytes, card.sample, member)
    if card.sample.clip:
        inputs["FRAMES"] = stack_files(inputs["FRAMES"])
    if not -(2**63) <= seed < 2**63:
        raise InputError(f"a seed is a signed 64-bit integer, not {seed}")
    return inputs | ({"SEED": np.array([seed], np.int64)} if card.sample.augment else {})
