"""The files that `detect --draw` writes. Each carries its own checksum, so a later run knows it for its own."""

import io
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

import xxhash
from PIL import Image

from dalidet.admit.images import upright_rgb
from dalidet.files import scratch_beside
from dalidet.outputs import Outputs

_QUALITY = 92
_MAX_NAME_BYTES = 255
_JFIF_END = 20
_MARK = b"\xff\xfe\x00\x1adalidet "  # a comment, which 16 digits complete


def picture_paths(images: Sequence[Path], folder: Path) -> list[Path]:
    """One for each image, and none an input. Raises `InputError` if a file of the user's is in the way."""
    taken, paths = {image.resolve() for image in images}, []
    for image in images:
        endings = (f"-{copy}.boxes.jpg" if copy > 1 else ".boxes.jpg" for copy in itertools.count(1))
        candidates = (folder / _shortened(image.stem, ending) for ending in endings)
        paths.append(next(path for path in candidates if path.resolve() not in taken))
        taken.add(paths[-1].resolve())
    foreign = [path for image, path in zip(images, paths, strict=True) if not _may_replace(path, image)]
    Outputs(folder, "detect", "choose another folder for --draw").refuse(foreign)
    folder.mkdir(parents=True, exist_ok=True)
    return paths


def save_picture(picture: Image.Image, path: Path) -> None:
    with scratch_beside(path) as scratch:
        (scratch / path.name).write_bytes(_marked(_encoded(picture)))
        (scratch / path.name).replace(path)


def _shortened(stem: str, ending: str) -> str:
    while len(os.fsencode(stem + ending)) > _MAX_NAME_BYTES:
        stem = stem[:-1]
    return stem + ending


def _encoded(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=_QUALITY)
    return file.getvalue()


def _marked(jpeg: bytes) -> bytes:
    return jpeg[:_JFIF_END] + _MARK + xxhash.xxh3_64_hexdigest(jpeg).encode() + jpeg[_JFIF_END:]


def _may_replace(path: Path, image: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return not os.path.lexists(path)
    data = path.read_bytes()
    if data.startswith(_MARK, _JFIF_END):
        return data == _marked(data[:_JFIF_END] + data[_JFIF_END + len(_MARK) + 16 :])
    try:  # Release 1 left no mark, but its pictures have exactly the headers that this image is given.
        with Image.open(image) as original:
            headers, start_of_scan, _ = _encoded(upright_rgb(original)).partition(b"\xff\xda")
    except Exception:  # Pillow's parsers raise many types on bad bytes
        return False
    return data.startswith(headers + start_of_scan)
