"""ONNX's Resize, where one of PyTorch's modes reads its input at the same places."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from dalidet.pipelines.models import NoProgram
from dalidet.pipelines.models.onnx.importer.call import Call

_COORDINATES = "coordinate_transformation_mode"
_ROUNDINGS: dict[str, Callable[[NDArray[np.float64]], NDArray[np.float64]]] = {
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


def resize(call: Call, features: Tensor) -> Tensor:
    call.require("mode", *_MODES)
    call.require(_COORDINATES, "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    if len(call.result) != 4 or call.result[:2] != call.shape()[:2]:
        raise NoProgram("it has a Resize of more than height and width")
    is_nearest = call.get("mode") == "nearest"
    own = (call.get(_COORDINATES), call.get("nearest_mode") if is_nearest else None)
    axes = [axis % 4 for axis in call.get("axes", range(4))]
    scales = dict(zip(axes, call.operand(2, default=[]), strict=False))  # none where it is given sizes

    def places(coordinates: str, rounding: str | None, scales: dict[int, float]) -> NDArray[np.float64]:
        sides = ((call.shape()[axis], call.result[axis], scales.get(axis)) for axis in (2, 3))
        return np.concatenate([_places(*side, coordinates, rounding) for side in sides])

    for options, coordinates, rounding in _MODES[call.get("mode")]:
        if np.allclose(places(coordinates, rounding, {}), places(*own, scales), rtol=0, atol=1e-3):
            return functional.interpolate(features, call.result[2:], **options)
    sizes = f", from {list(call.shape()[2:])} to {list(call.result[2:])}"
    by_scales = f" by scales {[round(scale, 4) for scale in scales.values()]}" if scales else ""
    raise call.refusal(_COORDINATES, "nearest_mode" if is_nearest else "mode", also=sizes + by_scales)


def _places(old: int, new: int, scale: float | None, coordinates: str, rounding: str | None) -> NDArray[np.float64]:
    """Where along an axis of `old` pixels each of the `new` ones is read."""
    pixels, scale = np.arange(new, dtype=np.float64), scale or new / old
    if coordinates == "align_corners":
        places = pixels * (old - 1) / max(1, new - 1)
    elif coordinates == "asymmetric" or (coordinates == "pytorch_half_pixel" and new == 1):
        places = pixels / scale
    else:
        places = (pixels + 0.5) / scale - 0.5
    if rounding:
        places = _ROUNDINGS[rounding](places.round(4))  # a scale is stored with only seven digits
    return places.clip(0, old - 1)
