"""DALI pieces that turn an image file into the detector's input."""

import warnings

from nvidia.dali import fn, types
from nvidia.dali.data_node import DataNode

from dalidet.card import Card, Preprocessing
from dalidet.pipelines.geometry import Placement

_INTERPOLATIONS = {"bilinear": types.INTERP_LINEAR, "bicubic": types.INTERP_CUBIC}


def decode(encoded: DataNode, card: Card) -> DataNode:
    """File bytes to an upright HWC image."""
    # Left to its default, DALI splits a batch between two decoders that round differently, and an answer would
    # depend on its place in the batch.
    on_gpu = {"device": "mixed", "hw_decoder_load": 1.0, "affine": False, "jpeg_fancy_upsampling": True}
    # Under this deprecated name alone, DALI 2.1 (in NVIDIA's image) and 2.4 both apply the EXIF orientation.
    with warnings.catch_warnings(record=True):
        return fn.experimental.decoders.image(
            encoded,
            output_type=types.BGR if card.preprocessing.channels == "bgr" else types.RGB,
            adjust_orientation=True,
            **(on_gpu if card.device == "gpu" else {}),
        )


def resize(image: DataNode, placement: Placement, settings: Preprocessing) -> DataNode:
    return fn.resize(
        image,
        size=placement.resized_hw,
        interp_type=_INTERPOLATIONS[settings.interpolation],
        antialias=settings.antialias,
    )


def normalise(resized: DataNode, card: Card) -> DataNode:
    """A resized HWC image to normalised CHW pixels, padded to the canvas."""
    settings = card.preprocessing
    padding = {}
    if settings.resize == "letterbox":
        position = 0.5 if settings.centred else 0.0
        padding = {
            "crop": settings.canvas_hw,
            "crop_pos_x": position,
            "crop_pos_y": position,
            "rounding": "truncate",  # an odd line of padding goes below and to the right
            "out_of_bounds_policy": "pad",
            "fill_values": _normalised_padding(settings),
        }
    return fn.crop_mirror_normalize(
        resized,
        mean=[255 * value for value in settings.mean],
        std=[255 * value for value in settings.std],
        dtype=types.FLOAT16 if card.precision == "fp16" else types.FLOAT,
        output_layout="CHW",
        **padding,
    )


def _normalised_padding(settings: Preprocessing) -> list[float]:
    if settings.pad_level is None:
        return [0.0] * 3
    return [(settings.pad_level / 255 - mean) / std for mean, std in zip(settings.mean, settings.std, strict=True)]
