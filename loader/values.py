"""Turns what a user's own source returns into a sample, or says what was expected."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dalidet.admit.images import upright_rgb
from dalidet.admit.labels import encode_npy
from dalidet.admit.masks import stored_ids
from dalidet.data.shards.keys import extension, is_image
from dalidet.data.shards.sample import Sample
from dalidet.errors import InputError

_EXPECTED = '(image, labels), (key, image, labels) or a dict of members such as {"jpg": ..., "label.npy": ...}'
_ALIASES = {"image": "jpg", "labels": "label.npy", "label": "label.npy", "mask": "mask.png"}


def as_sample(value: Any, default_key: str) -> Sample:
    """The members are copied now, since a source may reuse its buffers. A bad one raises when it is read."""
    if isinstance(value, tuple | list) and len(value) in (2, 3):
        value = dict(zip(("key", "image", "labels")[-len(value) :], value, strict=True))
    if not isinstance(value, Mapping):
        return unreadable(default_key, f"the source returned {_described(value)}; expected {_EXPECTED}")
    key = value.get("__key__", value.get("key", default_key))
    if not isinstance(key, str | int | np.integer | Path):
        return unreadable(default_key, f"the key is {_described(key)}; expected {_EXPECTED}")
    if "boxes" in value:
        return unreadable(str(key), "the source returned boxes apart; expected labels of (n, 5): a box, then its class")
    members = {_ALIASES.get(name, str(name)): content for name, content in value.items()}
    try:
        files = {name: _file(name, one) for name, one in members.items() if is_image(name) or extension(name) == "npy"}
    except InputError as error:
        return unreadable(str(key), str(error))
    if not files:
        return unreadable(str(key), f"the source returned a dict of {list(value)}; expected {_EXPECTED}")
    return Sample(str(key), files, lambda name, _: files[name])


def unreadable(key: str, cause: str) -> Sample:
    return Sample(key, (), lambda *_: b"", problem=cause)


def _file(name: str, content: Any) -> bytes:
    if isinstance(content, bytes | bytearray | memoryview):
        return bytes(content)
    if isinstance(content, str | Path):
        try:
            return Path(content).read_bytes()
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {str(content)[:200]}: {getattr(error, 'strerror', error)}") from None
    if isinstance(content, Image.Image):
        try:
            content = stored_ids(content) if name.startswith("mask.") else upright_rgb(content)
        except (OSError, ValueError, SyntaxError) as error:  # Pillow decodes only now
            raise InputError(f"the Pillow image cannot be used: {error}") from None
    try:
        array = np.asarray(content)
    except (TypeError, ValueError, RuntimeError):  # ragged, or a tensor on a GPU
        array = np.asarray(None)
    if is_image(name):
        return _image_file(name, array, content)
    if array.dtype.kind not in "iuf":
        raise InputError(f"{name} is {_described(content)}; expected an array of numbers, or a .npy file's bytes")
    return encode_npy(array)


def _image_file(name: str, array: Any, content: Any) -> bytes:
    if array.dtype == np.uint8 and array.ndim == 1:
        return bytes(array.tobytes())
    file = io.BytesIO()
    if name.startswith("mask."):
        if (
            array.ndim != 2
            or array.dtype.kind not in "biu"
            or not array.size
            or (array.astype(np.uint16) != array).any()
        ):
            raise InputError(f"the mask is {_described(content)}; expected (H, W) ids from 0 to 65535, or a file")
        Image.fromarray(array.astype(np.uint16)).save(file, "TIFF")
    elif array.dtype == np.uint8 and array.size and array.shape[2:] in ((), (3,)) and array.ndim > 1:
        Image.fromarray(array).convert("RGB").save(file, "BMP")
    else:
        raise InputError(f"the image is {_described(content)}; expected a file's bytes or path, or (H, W, 3) uint8 RGB")
    return file.getvalue()


def _described(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"an array of shape {tuple(value.shape)} and type {value.dtype}"
    length = f" of {len(value)}" if isinstance(value, tuple | list) else ""
    return "None" if value is None else f"a {type(value).__name__}{length}"
