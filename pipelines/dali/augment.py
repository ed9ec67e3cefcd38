"""DALI pieces that turn a sample's SEED into a crop, a zoom-out and a flip.

DALI's random operators draw from a state that every earlier request has advanced, so the numbers come from a hash.
"""

import numpy as np
from nvidia.dali import fn, math, types
from nvidia.dali.data_node import DataNode

from dalidet.builds.card import Preprocessing
from dalidet.builds.sample_settings import Augment
from dalidet.pipelines.dali.geometry import Placement, constant, place, select

_MASK = 2**31 - 1  # DALI's constants have 32 bits, and products of two such numbers fit its int64
_MULTIPLIERS = (0x7FEB352D, 0x046CA68B, 0x2C1B3C6D)
_DRAWS = 8


def augmented_placement(size_hw: DataNode, seed: DataNode, augment: Augment, settings: Preprocessing) -> Placement:
    """The crop is placed as a whole image would be, then shrunk and moved, then mirrored where it lies."""
    draws, original_hw = _uniform(seed), fn.cast(size_hw, dtype=types.FLOAT)
    crop_hw = math.clamp(math.ceil(original_hw * (1 - (1 - augment.crop) * draws[0:2])), 1.0, original_hw)
    crop_yx = _anywhere(original_hw - crop_hw, draws[2:4])
    fitted = place(crop_hw, settings)
    resized_hw, offset_xy = fitted.resized_hw, fitted.offset_xy
    if augment.zoom_out > 1:
        resized_hw = math.ceil(resized_hw / (1 + (augment.zoom_out - 1) * draws[4:5]))
        offset_xy = _anywhere(constant(settings.canvas_hw) - resized_hw, draws[5:7])[::-1]
    flipped_yx = (draws[7:8] < augment.flip) & (constant([0, 1]) > 0)
    ends = (crop_yx, crop_yx + crop_hw)
    return Placement(original_hw, resized_hw, offset_xy, (select(flipped_yx, *ends[::-1]), select(flipped_yx, *ends)))


def _anywhere(room: DataNode, draws: DataNode) -> DataNode:
    """A whole number from 0 to `room`."""
    return math.min(math.floor(draws * (room + 1)), room)


def _uniform(seed: DataNode) -> DataNode:
    """Eight float32 numbers in [0, 1) from one int64."""
    state = types.Constant(np.arange(_DRAWS, dtype=np.int32), device="cpu")
    for bits in (seed // 2**30 // 2**30, seed // 2**30, seed):
        state = _mix(state ^ (bits & _MASK))
    return fn.cast(_mix(state) // 2**7, dtype=types.FLOAT) / 2**24


def _mix(state: DataNode) -> DataNode:
    for multiplier in _MULTIPLIERS:
        state = ((state ^ (state // 2**15)) * multiplier + 1) & _MASK
    return state
