"""Kernels that beat Inductor's own code, as operators that it leaves alone. Each fixes its result's layout."""

import torch
from torch import Tensor
from torch.nn import functional

from dalidet.nms import gpu_kernels_take

_CHANNELS_LAST = torch.channels_last
_MOST_WEIGHTS = 128 * 256


@torch.library.custom_op("dalidet::convolution_relu", mutates_args=())
def convolution_relu(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shortcut: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> Tensor:
    """The bias, the shortcut and the ReLU are applied before the result reaches memory."""
    features, geometry = features.contiguous(memory_format=_CHANNELS_LAST), (stride, padding, dilation, 1)
    if not features.is_cuda:
        result = torch.conv2d(features, weight, bias, *geometry)
        result = (result if shortcut is None else result + shortcut).relu_()
    elif bias is not None and _beats_cudnn(weight, stride, padding):
        from dalidet.programs.gpu_convolutions import convolve_with_relu

        added = None if shortcut is None else shortcut.permute(0, 2, 3, 1)
        result = convolve_with_relu(features.permute(0, 2, 3, 1), weight.permute(0, 2, 3, 1), bias, added)
        result = result.permute(0, 3, 1, 2)
    elif shortcut is None:
        result = torch.cudnn_convolution_relu(features, weight, bias, *geometry)
    else:
        shortcut = shortcut.contiguous(memory_format=_CHANNELS_LAST)
        result = torch.cudnn_convolution_add_relu(features, weight, shortcut, 1, bias, *geometry)
    return result.contiguous(memory_format=_CHANNELS_LAST)


def _beats_cudnn(weight: Tensor, stride: list[int], padding: list[int]) -> bool:
    """On Hopper, ours is up to a third faster for a ResNet's first 1 x 1 layers, whose time goes to memory."""
    filters, channels, *taps = weight.shape
    is_pointwise = (*taps, *stride, *padding) == (1, 1, 1, 1, 0, 0)
    is_narrow = filters % 64 == channels % 64 == 0 and filters * channels <= _MOST_WEIGHTS
    if not (is_pointwise and is_narrow and weight.dtype == torch.float16 and gpu_kernels_take(weight)):
        return False
    return torch.cuda.get_device_capability(weight.device) == (9, 0)


@convolution_relu.register_fake
def _convolved(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shortcut: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> Tensor:
    sides = zip(features.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    size = [(side + 2 * pad - gap * (taps - 1) - 1) // step + 1 for side, taps, step, pad, gap in sides]
    return features.new_empty((features.shape[0], *size, weight.shape[0])).permute(0, 3, 1, 2)


@torch.library.custom_op("dalidet::convolution_silu", mutates_args=())
def convolution_silu(parts: list[Tensor], weight: Tensor, bias: Tensor, shortcut: Tensor | None, stride: int) -> Tensor:
    """Convolves the concatenation of up to four `parts`, applies SiLU, and adds `shortcut`. Channels come last."""
    if gpu_kernels_take(weight):
        from dalidet.programs.gpu_convolutions import convolve

        return convolve(parts, weight, bias, shortcut, stride)
    features, weight = torch.cat(parts, 3).permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2)
    sums = torch.conv2d(features, weight, bias, stride, weight.shape[2] // 2, 1, features.shape[1] // weight.shape[1])
    result = functional.silu(sums).permute(0, 2, 3, 1)
    return (result if shortcut is None else result + shortcut).contiguous()


@convolution_silu.register_fake
def _activated(parts: list[Tensor], weight: Tensor, bias: Tensor, shortcut: Tensor | None, stride: int) -> Tensor:
    images, height, width, _ = parts[0].shape
    return weight.new_empty((images, (height - 1) // stride + 1, (width - 1) // stride + 1, weight.shape[0]))


@torch.library.custom_op("dalidet::linear_relu", mutates_args=())
def linear_relu(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    rows = torch._addmm_activation(bias, features.reshape(-1, features.shape[-1]), weight.t())
    return rows.view(*features.shape[:-1], -1)


@linear_relu.register_fake
def _multiplied(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return features.new_empty((*features.shape[:-1], weight.shape[0]))


@torch.library.custom_op("dalidet::attention", mutates_args=())
def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """The kernel is chosen for each real shape, where a compiled graph would keep the one for its example."""
    width = query.shape[3]
    is_narrow = query.dtype == torch.float16 and width == value.shape[3] and width in (16, 32, 64)
    if is_narrow and mask is not None and mask.shape[:3] == (len(query), 1, 1) and gpu_kernels_take(query):
        from dalidet.programs.gpu_kernels import attend

        query, key, value = (tensor.transpose(1, 2).contiguous() for tensor in (query, key, value))
        return attend(query, key, value, mask.contiguous(), scale or width**-0.5).transpose(1, 2)
    result = functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    return result.transpose(1, 2).contiguous().transpose(1, 2)


@attention.register_fake
def _attended(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    images, heads, queries, _ = query.shape
    return query.new_empty((images, queries, heads, value.shape[3])).transpose(1, 2)


@torch.library.custom_op("dalidet::sample", mutates_args=())
def sample(features: Tensor, grid: Tensor) -> Tensor:
    """Bilinear `grid_sample` in float32, with the channels last in `features` and in the result."""
    if features.shape[3] in (16, 32, 64) and gpu_kernels_take(features):
        from dalidet.programs import gpu_kernels

        return gpu_kernels.sample(features.contiguous(), grid.contiguous())
    result = functional.grid_sample(features.permute(0, 3, 1, 2).float(), grid, align_corners=False)
    return result.permute(0, 2, 3, 1).contiguous()


@sample.register_fake
def _sampled(features: Tensor, grid: Tensor) -> Tensor:
    return grid.new_empty((*grid.shape[:3], features.shape[3]))
