"""From decoded NV12 pictures to the detector's input.

A resize is linear, so it is two matrix products for each plane. It comes first, which leaves few pixels to colour.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dalidet.data.video.packets import LUMA_SHARES, to_rgb
from dalidet.data.video.streams import Format


class Painter:
    """For the pictures of one format, which are resized to `resized_hw` and put at `offset_xy`."""

    def __init__(
        self,
        stored: Format,
        resized_hw: tuple[int, int],
        offset_xy: tuple[int, int],
        preprocessing: Mapping[str, Any],
        device: torch.device,
    ) -> None:
        def on_device(values: NDArray[Any], dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.tensor(np.ascontiguousarray(values), dtype=dtype).to(device)

        self._height, self._is_sideways = stored.height, stored.turn.is_sideways
        self._window = tuple(slice(at, at + side) for at, side in zip(offset_xy[::-1], resized_hw, strict=True))
        self._dtype = torch.float16 if device.type == "cuda" else torch.float32  # which holds an eighth of a level
        sides = zip(stored.upright_hw, resized_hw, stored.turn.steps_yx, strict=True)
        upright = [_weights(old, new, preprocessing)[:, ::step] for old, new, step in sides]
        down, across = upright[::-1] if self._is_sideways else upright
        # As in FFmpeg's conversion, four pixels share one colour. Blue and red alternate along a line.
        chroma_down, chroma_across = (weights[:, ::2] + weights[:, 1::2] for weights in (down, across))
        self._luma = on_device(down, self._dtype), on_device(across.T, self._dtype)
        self._chroma = on_device(chroma_down, self._dtype), on_device(np.kron(chroma_across.T, np.eye(2)), self._dtype)
        colours = to_rgb(LUMA_SHARES[stored.matrix], is_full=stored.is_full_range)[:3]
        self._colours = on_device((colours[::-1] if preprocessing["channels"] == "bgr" else colours).T).unbind()
        mean, std = np.array(preprocessing["mean"]), np.array(preprocessing["std"])
        self._scale, self._shift = on_device(1 / (255 * std)), on_device(-mean / std)
        level = preprocessing["pad_level"]
        self._padding = on_device(np.zeros(3) if level is None else (level / 255 - mean) / std)

    def paint(self, pictures: Sequence[Tensor], canvases: Tensor) -> None:
        """Fills float32 NHWC `canvases`, one for each picture."""
        planes = torch.stack(list(pictures)).to(self._dtype)
        luma = _resized(planes[:, : self._height], *self._luma).unsqueeze(3)
        chroma = _resized(planes[:, self._height :], *self._chroma).view(*luma.shape[:3], 2)
        by_luma, by_blue, by_red, black = self._colours
        levels = (
            torch.addcmul(black, luma, by_luma).addcmul_(chroma[..., :1], by_blue).addcmul_(chroma[..., 1:], by_red)
        )
        levels = levels.clamp_(0, 255).round_()
        picture = canvases[:, self._window[0], self._window[1]]
        if picture.shape != canvases.shape:
            canvases.copy_(self._padding)
        torch.addcmul(self._shift, levels.transpose(1, 2) if self._is_sideways else levels, self._scale, out=picture)


def _resized(planes: Tensor, down: Tensor, across: Tensor) -> Tensor:
    return torch.bmm(down.expand(len(planes), -1, -1), planes) @ across


def _weights(old: int, new: int, preprocessing: Mapping[str, Any]) -> NDArray[np.float32]:
    """(new, old): the share of each old pixel in each new one, with the filters of DALI's resize."""
    stretch = max(old / new, 1) if preprocessing["antialias"] else 1
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    reach = int(np.ceil(2 * stretch))
    taps = np.floor(centres).astype(int) + np.arange(-reach, reach + 2)
    apart = np.abs(taps - centres) / stretch
    if preprocessing["interpolation"] == "bicubic":
        near, far = (1.5 * apart - 2.5) * apart**2 + 1, ((2.5 - 0.5 * apart) * apart - 4) * apart + 2
        shares = np.select([apart < 1, apart < 2], [near, far])
    else:
        shares = np.maximum(1 - apart, 0)
    weights = np.zeros((new, old), np.float32)
    np.add.at(weights, (np.arange(new)[:, None], taps.clip(0, old - 1)), shares / shares.sum(1, keepdims=True))
    return weights
