"""The name, type and shape of every tensor between the steps. Shapes leave out the batch axis."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tritonclient.utils import np_to_triton_dtype

from dalidet.builds.card import Card
from dalidet.builds.sample_settings import SampleSettings
from dalidet.data.video.streams import ID_BYTES
from dalidet.detections import RESERVED_NAMES
from dalidet.errors import InputError
from dalidet.tasks import TASK_TENSORS, TASKS

RELAYED_SIZE = "RELAYED_SIZE"  # SIZE again, which makes the next step wait for this one


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str  # Triton's name for it, such as FP32
    dims: tuple[int, ...]


Tensors = Sequence[Tensor]


def file_bytes(name: str) -> Tensor:
    return Tensor(name, "UINT8", (-1,))


def tensors_of(card: Card) -> dict[str, Tensor]:
    detections, boxes = card.max_detections, card.limits.max_boxes
    tensors = [
        file_bytes("IMAGE"),
        file_bytes("LABELS"),
        file_bytes("IMAGE_FILE"),  # as admitted
        file_bytes("LABELS_FILE"),
        Tensor("SIZE", "INT32", (2,)),  # upright height and width
        Tensor(RELAYED_SIZE, "INT32", (2,)),
        Tensor("PIXELS", card.pixel_type.upper(), (3, *(card.preprocessing.canvas_hw or (-1, -1)))),
        Tensor("GEOMETRY", "FP32", (6,)),
        Tensor("ROWS", "FP32", (boxes, 5)),
        Tensor("TARGETS", "FP32", (boxes, 5)),
        Tensor("CANVAS_TARGETS", "FP32", (boxes, 5)),
        Tensor("TARGET_COUNT", "INT32", (1,)),
        Tensor("BOXES", "FP32", (detections, 4)),
        Tensor("SCORES", "FP32", (detections,)),
        Tensor("CLASSES", "INT32", (detections,)),
        Tensor("COUNT", "INT32", (1,)),
        Tensor("SEED", "INT64", (1,)),
        file_bytes("VIDEO"),
        Tensor("FRAMES", "INT32", (-1,)),  # the wanted ones, by their places in the order of display
        file_bytes("PACKETS"),
        Tensor("STREAM", "UINT8", (ID_BYTES,)),
    ]
    for name, (dtype, dims) in TASKS[card.task].tensors(card).items():
        tensors.append(Tensor(name, np_to_triton_dtype(np.dtype(dtype)), dims))
    for column in card.columns:
        name = column.name.upper()
        is_reserved = name.startswith("FRAME_") or name in TASK_TENSORS or column.name in RESERVED_NAMES
        if is_reserved or any(name == tensor.name for tensor in tensors):
            raise InputError(f"a column cannot be called {column.name}, since dalidet keeps {name} for itself")
        tensors.append(Tensor(name, np_to_triton_dtype(np.dtype(column.dtype)), (detections, *column.dims)))
    outputs = detector_outputs(card)
    tensors += [Tensor(f"FRAME_{one.name}", one.dtype, (-1, *one.dims)) for one in tensors if one.name in outputs]
    return {tensor.name: tensor for tensor in tensors}


def detector_outputs(card: Card) -> list[str]:
    further = [*TASKS[card.task].tensors(card), *(column.name.upper() for column in card.columns)]
    return ["BOXES", "SCORES", "CLASSES", "COUNT", *further]


def frame_outputs(card: Card) -> list[str]:
    return [f"FRAME_{name}" for name in detector_outputs(card)]


def named(card: Card, *names: str) -> list[Tensor]:
    tensors = tensors_of(card)
    return [tensors[name] for name in names]


def sample_tensors(card: Card) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """The files of the `sample` ensemble, what admission makes of them, and its outputs."""
    settings, usual = card.sample, tensors_of(card)
    assert settings
    files = [Tensor(name, "UINT8", (-1,) * (2 if name == "FRAMES" else 1)) for name in settings.file_inputs()]
    admitted = [Tensor(f"ADMITTED_{file.name}", "UINT8", file.dims) for file in files[: len(settings.image_inputs())]]
    admitted.append(usual["SIZE"])
    outputs = [*_pixel_tensors(settings, usual["PIXELS"]), usual["GEOMETRY"], Tensor("REGION", "FP32", (4,))]
    if settings.clip:
        admitted.append(Tensor("ADMITTED_COUNT", "INT32", (1,)))
    if settings.boxes:
        admitted.append(usual["LABELS_FILE"])
        outputs += [usual["CANVAS_TARGETS"], usual["TARGET_COUNT"]]
    if settings.mask:
        admitted.append(Tensor("MASK_IDS", "UINT16", (-1, -1, 1)))
        outputs.append(Tensor("MASK", "INT32", usual["PIXELS"].dims[1:]))
    if settings.image_classes:
        admitted.append(Tensor("IMAGE_LIST", "INT32", (-1,)))
        outputs.append(Tensor("MULTI_HOT", "FP32", (settings.image_classes,)))
    if settings.box_classes:
        admitted.append(Tensor("BOX_LISTS", "INT32", (-1, -1)))
        outputs.append(Tensor("BOX_MULTI_HOT", "FP32", (card.limits.max_boxes, settings.box_classes)))
    return files, admitted, outputs


def _pixel_tensors(settings: SampleSettings, image: Tensor) -> list[Tensor]:
    _, *size_hw = image.dims
    if clip := settings.clip:
        pathways = {"": 1} | ({"SLOW_": clip.slow_every} if clip.slow_every else {})
        tensors = []
        for prefix, step in pathways.items():
            frames = len(range(0, clip.max_frames, step))
            dims = (frames, *size_hw, 3) if clip.layout == "FHWC" else (3, frames, *size_hw)
            tensors += [Tensor(f"{prefix}CLIP", image.dtype, dims), Tensor(f"{prefix}FRAME_COUNT", "INT32", (1,))]
        return tensors
    if settings.join:
        return [Tensor("PIXELS", image.dtype, (3 * len(settings.cameras), *size_hw))]
    return [Tensor(f"PIXELS_{camera}", image.dtype, image.dims) for camera in settings.cameras] or [image]


DETECTOR_INPUTS = ("PIXELS", "GEOMETRY")
LABEL_OUTPUTS = ("TARGETS", "TARGET_COUNT")
