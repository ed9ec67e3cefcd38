"""One sample's members, and which of them feeds which input of an ensemble."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypedDict, TypeGuard

from dalidet.admit import Refusal
from dalidet.admit.labels import encode_npy, read_npy
from dalidet.boxes import layout_of
from dalidet.builds.card import TaskName
from dalidet.builds.sample_settings import SampleSettings
from dalidet.data.shards.keys import extension, is_image
from dalidet.data.shards.label_members import MAX_LABEL_BYTES, PREFERRED_LABELS, find_objects
from dalidet.data.shards.objects import Convention, Objects
from dalidet.data.shards.shapes import MAX_SHAPE_BYTES, ShapeLabels, member_of, read_shapes, tasks_among
from dalidet.errors import InputError

SHARD_VERSION = 1
MAX_JSON_BYTES = 1 << 24

_CLASS_LISTS = {"CLASS_IDS": "classes.npy", "BOX_CLASS_IDS": "box_classes.npy"}


class Notes(TypedDict, total=False):
    """The JSON member of a packed sample. Any other has at most `iscrowd` and `area`."""

    dalidet: int
    image_id: int | str
    file_name: str
    height: int
    width: int
    iscrowd: list[int]  # one for each box
    area: list[float]
    model_labelled: bool  # only where it is true
    # LVIS's federated labels, as category ids. An image has both lists or neither.
    neg_category_ids: list[int]  # known to be absent
    not_exhaustive_category_ids: list[int]  # present, but not every one has a box


@dataclass(frozen=True)
class Sample:
    """Each method raises `InputError` if the member is missing, ambiguous or too large."""

    key: str
    members: Collection[str]  # what follows the key, such as label.npy
    read: Callable[[str, int], bytes]  # a member, if it has at most so many bytes
    packed: bool = False
    problem: str | None = None  # why none of it can be used
    convention: Convention | None = None  # in a shard that keeps boxes in JSON, or apart from their class ids

    @property
    def has_labels(self) -> bool:
        return bool(self.convention or self.label_names())

    def image(self, max_bytes: int, member: str | None = None) -> bytes:
        """The only image, or the one called `member`, with or without its extension."""
        if not member:
            return self._one(self._picture_names(), "image", "; pick one with --member", max_bytes)
        wanted = member.lower()
        names = [name for name in self.members if is_image(name) and wanted in (name.lower(), _stem(name))]
        return self._one(names, f"image {member}", "", max_bytes)

    def key_image(self, max_bytes: int, settings: SampleSettings | None) -> bytes:
        """The image that the boxes belong to: the first camera's, or a clip's middle frame."""
        if settings and (settings.cameras or settings.clip) and len(names := self._picture_names()) > 1:
            return self.image(max_bytes, settings.cameras[0] if settings.cameras else names[len(names) // 2])
        return self.image(max_bytes)

    def labels(self, max_bytes: int) -> bytes:
        """A `.npy` file of rows, in the build's `label_format`."""
        if self.convention and not self.problem:
            if self._objects:
                return encode_npy(self._objects.rows(self.convention))
            self._check_has_rows()
        return self._one(self.label_names(), ".npy", "; call the boxes label.npy", max_bytes)

    def label_files(self) -> Iterator[bytes]:
        """Whatever may hold the objects of a sample that cannot be used. It does not raise `InputError`."""
        if self.convention:
            with contextlib.suppress(InputError):
                yield replace(self, problem=None).labels(MAX_LABEL_BYTES)
            return
        for name in self.label_names():
            with contextlib.suppress(InputError):
                yield self.read(name, MAX_LABEL_BYTES)

    def class_list(self, input_name: str, max_bytes: int) -> bytes:
        wanted = _CLASS_LISTS[input_name]
        return self._one([name for name in self.members if name.lower() == wanted], wanted, "", max_bytes)

    def files(self, max_bytes: int, settings: SampleSettings, member: str | None = None) -> dict[str, Any]:
        """The file for each input of the `sample` ensemble; for FRAMES, a list of them."""
        files: dict[str, Any] = {}
        for name in settings.file_inputs():
            if name == "FRAMES":
                files[name] = self._frames(max_bytes, settings)
            elif name == "LABELS":
                files[name] = self.labels(max_bytes)
            elif name in _CLASS_LISTS:
                files[name] = self.class_list(name, max_bytes)
            else:
                files[name] = self.image(max_bytes, "mask" if name == "MASK_IMAGE" else name[len("IMAGE_") :] or member)
        return files

    def notes(self) -> Notes:
        """What `pack` kept for exact scoring, or what other people's labels give of that."""
        if self.convention and self._objects:
            return _notes_of(self._objects, self.convention)
        if "json" not in self.members:
            return {}
        try:
            data = self.read("json", MAX_JSON_BYTES)
            notes = json.loads(data) if self.packed or b'"dalidet"' in data else None
        except (ValueError, RecursionError, InputError) as error:
            if self.packed and isinstance(error, InputError):  # too large, but sound
                raise
            if self.packed:
                raise InputError(f"{self.key}.json is damaged: it is not JSON") from None
            return {}
        if _are_notes(notes):
            return notes
        if self.packed:
            raise InputError(f"{self.key}.json is damaged: it does not hold what pack wrote")
        return {}

    @property
    def tasks(self) -> list[TaskName]:
        """Those for which `pack` kept shapes beside the boxes."""
        return tasks_among(self.members)

    def shapes(self, task: TaskName, boxes: int) -> ShapeLabels:
        """For one of `tasks`, and a sample with so many `boxes`."""
        return read_shapes(self.read(member_of(task), MAX_SHAPE_BYTES), self.key, task, boxes)

    @functools.cached_property
    def _objects(self) -> Objects | None:
        return find_objects(self.members, self.read, self.convention) if self.convention else None

    def _check_has_rows(self) -> None:
        """Where other samples keep their boxes apart, a list of five is class ids and not one row."""
        names = self.label_names()
        with contextlib.suppress(Refusal):
            if not names or read_npy(self.read(names[0], MAX_LABEL_BYTES)).ndim < 2:
                raise InputError(f"the sample has no boxes in any of {', '.join(self.members)}")

    def _frames(self, max_bytes: int, settings: SampleSettings) -> list[bytes]:
        assert settings.clip
        names, limit = self._picture_names(), settings.clip.max_frames
        if self.problem:
            raise InputError(self.problem)
        if not 1 <= len(names) <= limit:
            raise InputError(f"FRAMES: the clip has {len(names)} frames; it needs from 1 to {limit} (max_frames)")
        return [self._one([name], "frame", "", max_bytes) for name in names]

    def _picture_names(self) -> list[str]:
        """Without the mask, and with frame 2 before frame 10."""
        names = [name for name in self.members if is_image(name) and _stem(name) != "mask"]
        return sorted(names, key=_natural) if len(names) > 1 else names

    def label_names(self) -> list[str]:
        names = [
            name for name in self.members if extension(name) == "npy" and name.lower() not in _CLASS_LISTS.values()
        ]
        return [name for name in names if name.lower() in PREFERRED_LABELS] or names

    def _one(self, names: list[str], what: str, advice: str, max_bytes: int) -> bytes:
        if self.problem:
            raise InputError(self.problem)
        if not names:
            raise InputError(f"the sample has no {what}, only {', '.join(self.members)}")
        if len(names) > 1:
            raise InputError(f"the sample has more than one {what}: {', '.join(names)}{advice}")
        return self.read(names[0], max_bytes)


def _notes_of(objects: Objects, convention: Convention) -> Notes:
    count = len(objects.boxes)
    while count and (objects.boxes[count - 1] == -1).all():  # padding
        count -= 1
    notes: Notes = {}
    if objects.crowd is not None:
        notes["iscrowd"] = [int(flag != 0) for flag in objects.crowd[:count]]
    if objects.areas is not None and not layout_of(convention.label_format)[1]:  # a normalised area has no known unit
        notes["area"] = objects.areas[:count].tolist()
    return notes


def _are_notes(value: Any) -> TypeGuard[Notes]:
    if not isinstance(value, dict) or value.get("dalidet") != SHARD_VERSION:
        return False
    crowds, areas = value.get("iscrowd", []), value.get("area", [])
    federated = [value.get(name, []) for name in ("neg_category_ids", "not_exhaustive_category_ids")]
    return (
        isinstance(value.get("image_id", 0), int | str)
        and isinstance(crowds, list)
        and isinstance(areas, list)
        and len(crowds) == len(areas)
        and all(isinstance(number, int | float) for number in crowds + areas)
        and all(isinstance(ids, list) and all(isinstance(one, int) for one in ids) for ids in federated)
    )


def _stem(name: str) -> str:
    return name.lower().rpartition(".")[0]


def _natural(name: str) -> str:
    return re.sub(r"\d+", lambda number: number.group().zfill(20), name)
