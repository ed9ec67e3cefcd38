"""ONNX's Resize, as one of PyTorch's modes where one reads the same places, and otherwise tap by tap."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from dalidet.pipelines.models import NoProgram
from dalidet.pipelines.models.onnx.importer.call import Call

Places = NDArray[np.floating[Any]]

_COORDINATES = "coordinate_transformation_mode"
_ROUNDINGS: dict[str, Callable[[Places], Places]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
# PyTorch's options, each with the coordinates and the rounding that ONNX would call it by.
_MODES: dict[str, list[tuple[dict[str, Any], str, str | None]]] = {
    "nearest": [
        ({"mode": "nearest"}, "asymmetric", "floor"),
        ({"mode": "nearest-exact"}, "half_pixel", "round_prefer_ceil"),
    ],
    "linear": [
        ({"mode": "bilinear", "align_corners": False}, "half_pixel", None),
        ({"mode": "bilinear", "align_corners": True}, "align_corners", None),
    ],
}


@dataclass(frozen=True)
class _Axis:
    old: int  # its length
    new: int
    scale: float

    def places(self, coordinates: str, rounding: str | None) -> Places:
        """Where each new pixel is read. In float32, since ONNX Runtime's rounding can decide the nearest one."""
        pixels = np.arange(self.new, dtype=np.float32)
        if coordinates == "align_corners":
            places = pixels * (self.old - 1) / max(1, self.new - 1)
        elif coordinates == "asymmetric" or (coordinates == "pytorch_half_pixel" and self.new == 1):
            places = pixels / self.scale
        elif coordinates == "tf_half_pixel_for_nn":
            places = (pixels + 0.5) / self.scale
        elif coordinates == "half_pixel_symmetric":
            places = (pixels + 0.5 - self.new / 2) / self.scale + (self.old - 1) / 2
        else:
            places = (pixels + 0.5) / self.scale - 0.5
        return _ROUNDINGS[rounding](places) if rounding else places


def resize(call: Call, features: Tensor) -> Tensor:
    call.require("mode", "nearest", "linear", "cubic")
    halves = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "tf_half_pixel_for_nn")
    call.require(_COORDINATES, *halves, "align_corners", "asymmetric")
    if call.result[0] != call.shape()[0]:
        raise NoProgram("it has a Resize of the batch axis")
    if not features.is_floating_point() and call.get("mode") != "nearest":
        raise call.refusal("mode", also=" on whole numbers")
    own = (call.get(_COORDINATES), call.get("nearest_mode") if call.get("mode") == "nearest" else None)
    if own[0] == "half_pixel_symmetric" and own[1]:  # ONNX Runtime's ties fall by its own rounding errors
        raise call.refusal(_COORDINATES, "mode")
    call, result = call.in_numbers, call.result
    axes = _axes(call)
    if len(call.result) == 4 and set(axes) <= {2, 3} and not call.get("antialias"):
        sides = [axes.get(axis, _Axis(call.result[axis], call.result[axis], 1)) for axis in (2, 3)]
        for options, *theirs in _MODES.get(call.get("mode"), []):
            if all(_reads_alike(side, own, theirs) for side in sides):
                is_free = not all(isinstance(length, int) for length in result)
                if is_free and own[1] and not any(side.new % side.old for side in sides):
                    return _repeated(features, *(side.new // side.old for side in sides))
                return functional.interpolate(features, result[2:], **options)
    for axis, side in axes.items():
        places = side.places(*own)
        if own[1]:
            features = features.index_select(axis, torch.tensor(places.clip(0, side.old - 1).astype(np.int64)))
        else:
            features = _blended(features, axis, *_taps(call, side, places))
    return features


def _repeated(features: Tensor, down: int, across: int) -> Tensor:
    """For a free size, from which PyTorch's kernel would work out the scale by a GPU's inexact division."""
    pixels = features.permute(0, 2, 3, 1)[:, :, None, :, None].expand(-1, -1, down, -1, across, -1)
    return pixels.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


def _axes(call: Call) -> dict[int, _Axis]:
    """Those that it changes."""
    rank = len(call.result)
    named = [axis % rank for axis in call.get("axes", range(rank))]
    scales = dict(zip(named, call.operand(2, default=[]), strict=False))  # none where it is given sizes
    sides = enumerate(zip(call.shape(), call.result, strict=True))
    axes = {axis: _Axis(old, new, scales.get(axis, new / old)) for axis, (old, new) in sides}
    return {axis: side for axis, side in axes.items() if side.scale != 1}


def _reads_alike(side: _Axis, own: Sequence[Any], pytorchs: Sequence[Any]) -> bool:
    by_size = _Axis(side.old, side.new, side.new / side.old)
    first, second = (places.clip(0, side.old - 1) for places in (side.places(*own), by_size.places(*pytorchs)))
    return bool(np.allclose(first, second, rtol=0, atol=1e-3))


def _taps(call: Call, side: _Axis, places: Places) -> tuple[NDArray[np.int64], Places]:
    """(taps, new): the old pixels that each new one is blended from, and their weights."""
    is_cubic, widening = call.get("mode") == "cubic", 1 / min(1, side.scale) if call.get("antialias") else 1
    reach = math.ceil((2 if is_cubic else 1) * widening)
    pixels = np.floor(places).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    apart = np.abs(pixels - places) / widening
    weights = (1 - apart).clip(0)
    if is_cubic:
        a = call.get("cubic_coeff_a")
        near, far = ((a + 2) * apart - (a + 3)) * apart**2 + 1, a * (((apart - 5) * apart + 8) * apart - 4)
        weights = np.select([apart <= 1, apart < 2], [near, far])
    if call.get("exclude_outside"):
        weights *= (pixels >= 0) & (pixels < side.old)
    return pixels.clip(0, side.old - 1), weights / weights.sum(0)


def _blended(features: Tensor, axis: int, pixels: NDArray[np.int64], weights: Places) -> Tensor:
    shares = torch.tensor(weights, dtype=features.dtype).reshape(*weights.shape, *[1] * (features.ndim - axis - 1))
    terms = (features.index_select(axis, torch.tensor(tap)) * shares[index] for index, tap in enumerate(pixels))
    return functools.reduce(torch.add, terms)
