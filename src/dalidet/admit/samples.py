"""Admits a whole sample: its images or frames, boxes, mask and class lists. The loader calls this too."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import Refusal, check_length
from .formats.scan import checks_scans
from .images import AdmittedImage, admit_image, for_gpu
from .labels import LabelRows, admit_labels, encode_npy, read_npy
from .masks import admit_mask

Array = NDArray[Any]
Files = Mapping[str, Any]  # bytes by input name; FRAMES is a sequence of them

_MAX_LIST = 256  # ids in one list; DALI expands each to a row of all classes


def admit_sample(files: Files, rules: Mapping[str, Any]) -> dict[str, Array]:
    """The inputs of the `prepare_sample` pipeline, without a batch axis."""
    settings = rules["sample"]
    arrays = _frames(files["FRAMES"], rules) if "FRAMES" in files else _images(files, rules)
    height, width = arrays["SIZE"].tolist()
    if "LABELS" in files:
        with naming("LABELS"):
            rows = labels_under(rules, files["LABELS"], (height, width))
        # A last row of padding: DALI's operators return wrong shapes when a whole batch has no boxes.
        arrays["LABELS_FILE"] = as_bytes(encode_npy(np.concatenate([rows, np.full((1, 5), -1, np.float32)])))
    if "MASK_IMAGE" in files:
        with naming("MASK_IMAGE"):
            arrays["MASK_IDS"] = admit_mask(files["MASK_IMAGE"], (height, width), rules["max_file_bytes"])
    if "CLASS_IDS" in files:
        with naming("CLASS_IDS"):
            arrays["IMAGE_LIST"] = _class_lists(files["CLASS_IDS"], None, settings["image_classes"], rules)[0]
    if "BOX_CLASS_IDS" in files:
        with naming("BOX_CLASS_IDS"):
            arrays["BOX_LISTS"] = _class_lists(files["BOX_CLASS_IDS"], len(rows), settings["box_classes"], rules)
    return arrays


def image_under(rules: Mapping[str, Any], file: bytes) -> AdmittedImage:
    admitted = admit_image(file, max_file_bytes=rules["max_file_bytes"], max_pixels=rules["max_pixels"])
    return for_gpu(admitted, rules["max_pixels"]) if checks_scans(rules["device"]) else admitted


def labels_under(rules: Mapping[str, Any], file: bytes, size_hw: tuple[int, int]) -> LabelRows:
    return admit_labels(file, size_hw, **{key: rules[key] for key in ("label_format", "max_boxes", "max_file_bytes")})


@contextlib.contextmanager
def naming(what: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise Refusal(f"{what}: {refusal}") from None


def as_bytes(file: bytes) -> NDArray[np.uint8]:
    return np.frombuffer(file, np.uint8)


def stack_files(files: list[bytes]) -> NDArray[np.uint8]:
    """Padded with zeros to the longest."""
    stacked = np.zeros((len(files), max(map(len, files), default=0)), np.uint8)
    for row, file in zip(stacked, files, strict=True):
        row[: len(file)] = as_bytes(file)
    return stacked


def _images(files: Files, rules: Mapping[str, Any]) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for name in [f"IMAGE_{camera}" for camera in rules["sample"]["cameras"]] or ["IMAGE"]:
        with naming(name):
            image = image_under(rules, files[name])
        arrays[f"ADMITTED_{name}"] = as_bytes(image.data)
        arrays.setdefault("SIZE", np.array(image.size_hw, np.int32))  # the first camera's
    return arrays


def _frames(files: list[bytes], rules: Mapping[str, Any]) -> dict[str, Array]:
    limit = rules["sample"]["clip"]["max_frames"]
    if not 1 <= len(files) <= limit:
        raise Refusal(f"FRAMES: the clip has {len(files)} frames; it needs from 1 to {limit} (max_frames)")
    frames = []
    for index, file in enumerate(files):
        with naming(f"FRAMES: frame {index}"):
            frames.append(image_under(rules, file))
            (height, width), first_hw = frames[-1].size_hw, frames[0].size_hw
            if (height, width) != first_hw:
                raise Refusal(f"it is {width} x {height} pixels, and frame 0 is {first_hw[1]} x {first_hw[0]}")
            if height * width * limit > rules["max_pixels"]:  # a clip is always decoded at its full length
                raise Refusal(
                    f"{limit} frames of {width} x {height} pass the limit (max_pixels), {rules['max_pixels']:,}"
                )
    return {
        "ADMITTED_FRAMES": stack_files([frame.data for frame in frames]),
        "SIZE": np.array(frames[0].size_hw, np.int32),
        "ADMITTED_COUNT": np.array([len(frames)], np.int32),
    }


def _class_lists(file: bytes, boxes: int | None, classes: int, rules: Mapping[str, Any]) -> Array:
    """One row of ids for the image, or one for each box; then a row of padding. -1 is no id."""
    check_length(file, rules["max_file_bytes"])
    ids, rows = read_npy(file), 1 if boxes is None else boxes
    if ids.ndim > (1 if boxes is None else 2) or (boxes is not None and ids.size and ids.shape[:1] != (boxes,)):
        expected = "(n,)" if boxes is None else f"({boxes}, k): a row for each box, padded with -1"
        raise Refusal(f"the ids have shape {ids.shape}; expected {expected}")
    lists = ids.reshape(rows, -1).astype(np.float64) if ids.size else np.zeros((rows, 0))
    if lists.shape[1] > _MAX_LIST:
        raise Refusal(f"a list has {lists.shape[1]} ids and the limit is {_MAX_LIST}; send ids, not a multi-hot row")
    if (wrong := ~((lists >= -1) & (lists < classes) & (lists == np.floor(lists)))).any():
        raise Refusal(f"{lists[wrong][0]:g} is no class id from 0 to {classes - 1}")
    # Two more ids of -1: DALI's one_hot gives another shape for lists of none or one.
    return np.pad(lists, ((0, 1), (0, 2)), constant_values=-1).astype(np.int32)
