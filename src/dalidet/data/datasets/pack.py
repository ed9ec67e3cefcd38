"""Packs an annotated data set into WebDataset shards."""

import itertools
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from dalidet.admit.images import admit_image, opened, orientation_of
from dalidet.admit.labels import encode_npy
from dalidet.boxes import BoxFormat
from dalidet.data.classes import folded
from dalidet.data.datasets.account import Account
from dalidet.data.datasets.dataset import MODEL_LABELLED, NO_PICTURE, ODD_LABELS, Dataset, Picture
from dalidet.data.datasets.formats import read_dataset
from dalidet.data.datasets.frames import LabelFrame
from dalidet.data.datasets.pack_folder import replacing_pack
from dalidet.data.datasets.shapes import ShapePacker
from dalidet.data.datasets.source import PackSource
from dalidet.data.documents.single import several_in
from dalidet.data.large_images import at_any_size
from dalidet.data.shards.keys import extension, is_image
from dalidet.data.shards.sample import SHARD_VERSION
from dalidet.data.shards.shapes import tasks_among
from dalidet.data.shards.shard import Members, write_shard
from dalidet.errors import InputError, validating
from dalidet.interfaces import Progress

log = logging.getLogger(__name__)

_ODD_PICTURE = "an image that cannot be read"
_MAX_BYTES, _MAX_PIXELS = 2**30, 2**31
_UNITS_ADVICE = "export them in pixels or, for COCO JSON, give --box-format, such as xywh_normalised"
_FAR = 0.1  # of an image's side


def pack(
    source: str | Path,
    out: str | Path,
    *,
    images: str | Path | None = None,
    split: str | None = None,
    box_format: str | None = None,
    shard_size: int = 1000,
    sigmas: Sequence[float] = (),
    on_progress: Progress | None = None,
) -> list[Path]:
    """Writes `out/shard-000000.tar` and so on, each with an `.idx`, and returns their paths.

    `source` is an annotation file or a data set's folder; docs/data.md has the formats. An earlier pack in `out` is
    replaced, once the new one is whole. Image files are stored as they are. What is left out is logged as a warning.
    """
    return pack_with_account(source, out, images, split, box_format, shard_size, on_progress, sigmas).shards


def pack_with_account(
    source: str | Path,
    out: str | Path,
    images: str | Path | None,
    split: str | None,
    box_format: str | None,
    shard_size: int,
    on_progress: Progress | None,
    sigmas: Sequence[float | str] = (),
) -> Account:
    if shard_size < 1:
        raise InputError(f"a shard holds at least 1 sample, not {shard_size}")
    with validating("--box-format"):
        stated = TypeAdapter[BoxFormat](BoxFormat).validate_python(box_format) if box_format else None
    asked = PackSource(Path(source), Path(images) if images else None, split, stated)
    dataset = read_dataset(asked)
    dataset.sigmas = sigmas if len(sigmas) else dataset.sigmas
    _check_units(asked, dataset)
    _doubt_class_names(dataset)
    if dataset.model_labelled:
        dataset.doubts.append(MODEL_LABELLED)
    account = Account(dataset.omissions)
    samples = _samples(dataset, account, on_progress or (lambda *_: None))
    most = [Path(out, f"shard-{index:06d}.tar") for index in range(-(-len(dataset.pictures) // shard_size))]
    if first := next(samples, None):
        with replacing_pack(Path(out), most) as scratch:
            while first:
                account.shards.append(shard := most[len(account.shards)])
                rest = itertools.islice(samples, shard_size - 1)
                write_shard(scratch / shard.name, dataset.categories, itertools.chain([first], rest))
                first = next(samples, None)
    if not account.shards:
        raise InputError(_why_empty(asked, dataset))
    for remark in dataset.remarks:
        log.info("%s", remark)
    for omission in account.omissions:
        log.warning("left out: %s", omission.detail)
    for doubt in dataset.doubts:
        log.warning("%s", doubt)
    return account


def _check_units(source: PackSource, dataset: Dataset) -> None:
    """Refuses a set whose boxes are all fractions where pixels are due, or the reverse."""
    for picture in dataset.pictures[:1]:
        largest = [max(box.xyxy) for one in dataset.pictures for box in one.boxes]
        advice = "check --box-format" if source.box_format else _UNITS_ADVICE
        if largest and not picture.normalised and 0 < max(largest) < 1.5:
            raise InputError(
                f"the boxes of {source.path} are fractions of the image, but pixels are expected; {advice}"
            )
        if largest and picture.normalised and source.box_format and np.median(largest) > 2:
            raise InputError(f"the boxes of {source.path} are pixels, but fractions are expected; {advice}")


def _doubt_class_names(dataset: Dataset) -> None:
    first: dict[str, str] = {}
    for name in dataset.categories.values():
        if not name.strip():
            dataset.doubts.append("a class has no name")
        elif (alike := first.setdefault(folded(name).rstrip(".,;:"), name)) != name:
            dataset.doubts.append(
                f"the classes {alike!r} and {name!r} differ only in case, spaces, punctuation or Unicode form"
            )


def _why_empty(source: PackSource, dataset: Dataset) -> str:
    if not dataset.omissions:
        return f"{source.path} lists no images"
    first = max(dataset.omissions, key=lambda one: one.images)
    more = f" (and {len(dataset.omissions) - 1} more)" if len(dataset.omissions) > 1 else ""
    advice = "; name the images' folder with --images" if first.reason == NO_PICTURE and not source.images else ""
    return f"nothing of {source.path} can be packed: {first.detail}{more}{advice}"


def _samples(dataset: Dataset, account: Account, on_progress: Progress) -> Iterator[tuple[str, Members]]:
    oddities: dict[str, list[Path]] = {}
    shapes = ShapePacker(dataset)
    for done, (key, picture) in enumerate(zip(_keys(dataset.pictures), dataset.pictures, strict=True), 1):
        if members := _members(picture, dataset, shapes, oddities):
            account.images += 1
            account.boxes += len(picture.boxes)
            account.tasks = tasks_among(members)
            yield key, members
        on_progress(done, len(dataset.pictures))
    dataset.doubts += [f"images {what}: {len(paths)}, as {paths[0]}" for what, paths in oddities.items()]


def _keys(pictures: list[Picture]) -> Iterator[str]:
    """File names made safe for every WebDataset reader: short, ASCII, and free of dots and spaces."""
    taken = set()
    for index, picture in enumerate(pictures):
        key = re.sub(r"[^A-Za-z0-9-]+", "_", picture.path.stem)[:64].strip("_") or "image"
        while key in taken:
            key = f"{key}-{index}"
        taken.add(key)
        yield key


def _members(
    picture: Picture, dataset: Dataset, shapes: ShapePacker, oddities: dict[str, list[Path]]
) -> Members | None:
    """None for a picture that is left out."""
    lost = {"images": 1, "boxes": len(picture.boxes)}
    with dataset.leaving_out(
        _ODD_PICTURE if picture.embedded or picture.path.exists() else NO_PICTURE, picture.path, **lost
    ):
        data = _read(picture)
        size_hw = at_any_size(lambda: admit_image(data, max_file_bytes=_MAX_BYTES, max_pixels=_MAX_PIXELS)).size_hw
        is_sideways = picture.declared_hw == size_hw[::-1] != size_hw
        orientation = at_any_size(lambda: _orientation(data)) if is_sideways else 1
        with dataset.leaving_out(ODD_LABELS, picture.path, **lost):
            frame, faults = LabelFrame.of(picture, size_hw, orientation), list[str]()
            boxes = frame.boxes(picture)
            members = dict(shapes.members(picture.boxes, boxes, frame, faults))
            distinct = {(box.xyxy, box.category_id) for box in picture.boxes}
            signs = {
                "with several pages or frames, of which only the first is scored": bool(several_in(data)),
                "whose boxes were turned with their EXIF orientation": orientation >= 5,
                "that list a box twice, so that it counts as two objects": len(distinct) < len(boxes),
                "with a box far past their edge": (np.abs(boxes / (size_hw[::-1] * 2) - 0.5) > 0.5 + _FAR).any(),
                **{f"in which an object keeps only its box, since {fault}": True for fault in faults[:1]},
            }
            for what in filter(signs.get, signs):
                oddities.setdefault(what, []).append(picture.path)
            areas = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1).tolist()
            notes = {
                "dalidet": SHARD_VERSION,
                "image_id": picture.image_id,
                "file_name": picture.path.name,
                "height": size_hw[0],
                "width": size_hw[1],
                "iscrowd": [int(box.ignored) for box in picture.boxes],
                "area": [own if box.area is None else box.area for box, own in zip(picture.boxes, areas, strict=True)],
            }
            if dataset.model_labelled:
                notes["model_labelled"] = True
            rows = np.column_stack([boxes, [box.category_id for box in picture.boxes]]).astype(np.float32)
            suffix = extension(picture.path.name) if is_image(picture.path.name) else "jpg"
            text = json.dumps(notes | picture.federated).encode()
            return {suffix: data, "label.npy": encode_npy(rows), "json": text, **members}
    return None


def _read(picture: Picture) -> bytes:
    try:
        return picture.embedded() if picture.embedded else picture.path.read_bytes()
    except OSError as error:
        raise ValueError(error.strerror) from None


def _orientation(data: bytes) -> int:
    with opened(data, _MAX_PIXELS) as image:
        return orientation_of(image)
