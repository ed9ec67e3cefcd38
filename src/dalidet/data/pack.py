"""Packs an annotated data set into WebDataset shards."""

import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dalidet.admit import Refusal
from dalidet.admit.images import AdmittedImage, admit_image
from dalidet.admit.labels import encode_npy
from dalidet.data.dataset import Dataset, Picture
from dalidet.data.formats import read_dataset
from dalidet.data.keys import extension, is_image
from dalidet.data.pack_folder import replacing_pack
from dalidet.data.sample import SHARD_VERSION, Notes
from dalidet.data.shard import Members, write_shard
from dalidet.errors import InputError
from dalidet.interfaces import Progress
from dalidet.large_images import at_any_size

log = logging.getLogger(__name__)


def pack(
    source: str | Path,
    out: str | Path,
    *,
    images: str | Path | None = None,
    split: str | None = None,
    shard_size: int = 1000,
    on_progress: Progress | None = None,
) -> list[Path]:
    """Writes `out/shard-000000.tar` and so on, each with an `.idx`, and returns their paths.

    `source` is COCO JSON, a YOLO `data.yaml` or a Pascal VOC folder. An earlier pack in `out` is replaced, once the new
    one is whole. Image files are stored as they are.
    """
    source, out = Path(source), Path(out)
    if shard_size < 1:
        raise InputError(f"a shard holds at least 1 sample, not {shard_size}")
    dataset = read_dataset(source, Path(images) if images else None, split)
    _check_pictures(source, dataset)
    keyed = list(zip(_keys(dataset.pictures), dataset.pictures, strict=True))

    def samples(start: int) -> Iterator[tuple[str, Members]]:
        for done, (key, picture) in enumerate(keyed[start : start + shard_size], start + 1):
            yield key, _members(picture)
            if on_progress:
                on_progress(done, len(keyed))

    starts = range(0, len(keyed), shard_size)
    shards = [out / f"shard-{index:06d}.tar" for index in range(len(starts))]
    with replacing_pack(out, shards) as scratch:
        for shard, start in zip(shards, starts, strict=True):
            write_shard(scratch / shard.name, dataset.categories, samples(start))
    return shards


def _check_pictures(source: Path, dataset: Dataset) -> None:
    if not dataset.pictures:
        raise InputError(f"{source} lists no images")
    if missing := [picture.path for picture in dataset.pictures if not picture.path.is_file()]:
        raise InputError(
            f"{len(missing)} of the {len(dataset.pictures)} images of {source} are missing, such as {missing[0]}; "
            "--images names their folder"
        )


def _keys(pictures: list[Picture]) -> Iterator[str]:
    """File names made safe for every WebDataset reader: short, ASCII, and free of dots and spaces."""
    taken = set()
    for index, picture in enumerate(pictures):
        key = re.sub(r"[^A-Za-z0-9-]+", "_", picture.path.stem)[:64].strip("_") or "image"
        while key in taken:
            key = f"{key}-{index}"
        taken.add(key)
        yield key


def _members(picture: Picture) -> Members:
    data = picture.path.read_bytes()
    boxes = np.array([box.xyxy for box in picture.boxes], np.float64).reshape(-1, 4)
    try:
        image = at_any_size(lambda: admit_image(data, max_file_bytes=2**30, max_pixels=2**31))
        boxes, size_hw = _upright_pixels(boxes, picture, image), image.size_hw
    except Refusal as refusal:
        if picture.declared_hw is None:
            raise InputError(f"{picture.path}: {refusal}") from None
        log.warning("%s: %s; a replay will count its objects as missed", picture.path, refusal)
        size_hw = picture.declared_hw
    box_areas = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1).tolist()
    notes: Notes = {
        "dalidet": SHARD_VERSION,
        "image_id": picture.image_id,
        "file_name": picture.path.name,
        "height": size_hw[0],
        "width": size_hw[1],
        "iscrowd": [int(box.ignored) for box in picture.boxes],
        "area": [area if box.area is None else box.area for box, area in zip(picture.boxes, box_areas, strict=True)],
    }
    rows = np.column_stack([boxes, [box.category_id for box in picture.boxes]]).astype(np.float32)
    suffix = extension(picture.path.name) if is_image(picture.path.name) else "jpg"
    return {suffix: data, "label.npy": encode_npy(rows), "json": json.dumps(notes).encode()}


def _upright_pixels(boxes: NDArray[np.float64], picture: Picture, image: AdmittedImage) -> NDArray[np.float64]:
    height, width = image.size_hw
    if picture.normalised:
        return boxes * (width, height, width, height)
    if picture.declared_hw in (None, image.size_hw):
        return boxes
    assert picture.declared_hw
    turned = (
        "; if the photo has an EXIF orientation, label it upright" if picture.declared_hw == (width, height) else ""
    )
    raise InputError(
        f"{picture.path} is {width} x {height} pixels, but its annotations are for "
        f"{picture.declared_hw[1]} x {picture.declared_hw[0]}{turned}"
    )
