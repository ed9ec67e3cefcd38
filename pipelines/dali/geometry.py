"""DALI pieces that decide where an image lands on the canvas.

Sizes are worked out in float64 and in the checkpoint's own order of operations: one pixel of difference in a
resized side moves every sample point.
"""

from dataclasses import dataclass

import numpy as np
from nvidia.dali import fn, math, types
from nvidia.dali.data_node import DataNode

from dalidet.builds.card import EdgeRule, Preprocessing


@dataclass(frozen=True)
class Placement:
    """Each node is a float32 (2,)."""

    original_hw: DataNode
    resized_hw: DataNode
    offset_xy: DataNode
    window_yx: tuple[DataNode, DataNode] | None = None  # the start and end of a crop; reversed along a mirrored axis

    def geometry(self) -> DataNode:
        """The GEOMETRY tensor: original height and width, scale x and y, offset x and y."""
        if self.window_yx is None:
            return fn.cat(self.original_hw, (self.resized_hw / self.original_hw)[::-1], self.offset_xy)
        start, end = self.window_yx
        scale_yx = self.resized_hw / (end - start)
        return fn.cat(self.original_hw, scale_yx[::-1], self.offset_xy - (start * scale_yx)[::-1])

    def region(self) -> DataNode:
        """The REGION tensor: the corners of the picture on the canvas."""
        return fn.cat(self.offset_xy, self.offset_xy + self.resized_hw[::-1])


def place(size_hw: DataNode, settings: Preprocessing) -> Placement:
    original_hw = fn.cast(size_hw, dtype=types.FLOAT)
    exact_hw = fn.cast(size_hw, dtype=types.FLOAT64)
    offset_xy = constant([0, 0])
    if settings.edges:
        resized_hw = _by_edges(exact_hw, settings.edges)
        if settings.canvas_hw:  # where rounding keeps the short side, the rule keeps the long one, however long
            resized_hw = math.min(resized_hw, constant(settings.canvas_hw))
    elif settings.resize == "stretch":
        resized_hw = constant(settings.canvas_hw)
    else:
        ratios = constant(settings.fit_hw or settings.canvas_hw) / exact_hw
        scaled_hw = exact_hw * math.min(ratios, ratios[::-1])  # DALI's reductions do not take float64
        whole_hw = math.floor(scaled_hw) if settings.rounding == "down" else _round_half_even(scaled_hw)
        resized_hw = fn.cast(math.max(whole_hw, 1), dtype=types.FLOAT)
        if settings.centred:
            offset_xy = math.floor((constant(settings.canvas_hw) - resized_hw) / 2)[::-1]
    return Placement(original_hw, resized_hw, offset_xy)


def constant(values: object) -> DataNode:
    return types.Constant(np.asarray(values, np.float32), device="cpu")


def select(condition: DataNode, if_true: DataNode, if_false: DataNode) -> DataNode:
    """Elementwise choice between finite values."""
    return condition * if_true + (condition ^ True) * if_false


def _by_edges(size_hw: DataNode, rule: EdgeRule) -> DataNode:
    short, long = math.min(size_hw, size_hw[::-1]), math.max(size_hw, size_hw[::-1])
    exact_short = select(long / short * rule.shortest > rule.longest, rule.longest * short / long, rule.shortest)
    new_short = _round_half_even(exact_short)
    new_long = select(new_short == short, long, math.floor(exact_short * long / short))
    resized_hw = select(size_hw == short, new_short, new_long)
    resized_hw = math.floor(resized_hw / rule.multiple) * rule.multiple
    return fn.cast(math.max(resized_hw, rule.multiple), dtype=types.FLOAT)


def _round_half_even(value: DataNode) -> DataNode:
    """Python's `round`, which the checkpoints' processors use: from 2**52 on, float64 holds only whole numbers."""
    return value + 2.0**52 - 2.0**52
