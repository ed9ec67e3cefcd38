"""Gives a padded image the answer that it would get with no padding.

The library masks padding only in attention. Its backbone computes features there, which reach the image through every
convolution, and its mask can be a cell too short, which moves every position. Both change the boxes.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def content_mask(size_hw: Any, content_wh: Tensor, stride: int = 1) -> Tensor:
    """(B, H, W): true on the cells that begin within the image, false on the padding."""
    rows, columns = (torch.arange(side, device=content_wh.device) * stride for side in size_hw)
    return (rows[None, :, None] < content_wh[:, 1, None, None]) & (
        columns[None, None, :] < content_wh[:, 0, None, None]
    )


class HiddenPadding(TorchFunctionMode):
    """While it is on, a layer that reads neighbouring cells finds zeros beyond the image, as at an unpadded edge.

    That is exact for a ResNet, whose pooling follows a ReLU and whose feature maps have their sizes rounded up.
    """

    def __init__(self, pixels: Tensor, content_wh: Tensor) -> None:
        super().__init__()
        self._pixels, self._content_wh = pixels, content_wh

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _reads_neighbours(function, args) and args[0] is not self._pixels:  # whose padding is zeros already
            args = (args[0] * self._mask(args[0].shape[2:])[:, None].to(args[0].dtype), *args[1:])
        elif function is functional.group_norm and args[0].ndim == 4:
            return self._group_norm(*args, **kwargs)
        elif function is functional.interpolate and statically_known_true(args[0].shape[0] == 1):
            return self._mask(kwargs["size"])[None].to(args[0].dtype)  # the library shrinks masks as (1, B, H, W)
        return function(*args, **kwargs)

    def _mask(self, size_hw: Any) -> Tensor:
        """For a feature map of this size."""
        ratio = max(_traced(whole) / _traced(side) for whole, side in zip(self._pixels.shape[2:], size_hw, strict=True))
        return content_mask(size_hw, self._content_wh, stride=2 ** math.ceil(math.log2(ratio)))

    def _group_norm(self, features: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """With the mean and variance of the image's cells alone."""
        values = torch.unflatten(features.float(), 1, (groups, -1))
        inside = self._mask(features.shape[2:])[:, None, None].float()
        count = inside.sum((3, 4), keepdim=True).clamp(min=1) * values.shape[2]
        centred = values - (values * inside).sum((2, 3, 4), keepdim=True) / count
        centred = centred * inside
        variance = centred.square().sum((2, 3, 4), keepdim=True) / count
        normalised = (centred * (variance + eps).rsqrt()).flatten(1, 2)
        return (normalised * weight[:, None, None] + bias[:, None, None]).to(features.dtype)


def _reads_neighbours(function: Any, args: Any) -> bool:
    return function is functional.max_pool2d or (function is functional.conv2d and max(args[1].shape[2:]) > 1)


def _traced(size: Any) -> int:
    """A size in the example that is being traced. Unlike `int`, this leaves it free."""
    return int(size if isinstance(size, int) else size.node.hint)
