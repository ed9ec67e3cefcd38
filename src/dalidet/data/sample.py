"""One sample's members, and which of them feeds which input of an ensemble."""

import contextlib
import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, TypedDict, TypeGuard

from dalidet.data.keys import extension, is_image
from dalidet.errors import InputError
from dalidet.sample_settings import SampleSettings

SHARD_VERSION = 1
MAX_JSON_BYTES = 1 << 24

_MAX_LABEL_BYTES = 1 << 24
_PREFERRED_LABELS = ("label.npy", "labels.npy", "npy")
_CLASS_LISTS = {"CLASS_IDS": "classes.npy", "BOX_CLASS_IDS": "box_classes.npy"}


class Notes(TypedDict, total=False):
    """The JSON member of a packed sample; empty for any other."""

    dalidet: int
    image_id: int | str
    file_name: str
    height: int
    width: int
    iscrowd: list[int]  # one for each box
    area: list[float]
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

    @property
    def has_labels(self) -> bool:
        return bool(self._label_names())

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
        return self._one(self._label_names(), ".npy", "; call the boxes label.npy", max_bytes)

    def label_files(self) -> Iterator[bytes]:
        """Whatever may hold the objects of a sample that cannot be used. It does not raise `InputError`."""
        for name in self._label_names():
            with contextlib.suppress(InputError):
                yield self.read(name, _MAX_LABEL_BYTES)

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
        """What `pack` kept for exact scoring. Other people's JSON members are not ours to read."""
        if "json" not in self.members:
            return {}
        try:
            data = self.read("json", MAX_JSON_BYTES)
            notes = json.loads(data) if self.packed or b'"dalidet"' in data else None
        except (ValueError, RecursionError, InputError):
            if self.packed:
                raise InputError(f"{self.key}.json is damaged: it is not JSON") from None
            return {}
        if _are_notes(notes):
            return notes
        if self.packed:
            raise InputError(f"{self.key}.json is damaged: it does not hold what pack wrote")
        return {}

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

    def _label_names(self) -> list[str]:
        names = [
            name for name in self.members if extension(name) == "npy" and name.lower() not in _CLASS_LISTS.values()
        ]
        return [name for name in names if name.lower() in _PREFERRED_LABELS] or names

    def _one(self, names: list[str], what: str, advice: str, max_bytes: int) -> bytes:
        if self.problem:
            raise InputError(self.problem)
        if not names:
            raise InputError(f"the sample has no {what}, only {', '.join(self.members)}")
        if len(names) > 1:
            raise InputError(f"the sample has more than one {what}: {', '.join(names)}{advice}")
        return self.read(names[0], max_bytes)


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
