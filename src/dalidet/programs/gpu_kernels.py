"""Attention and bilinear sampling for detectors' narrow heads, in Triton (the language)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_LOG2_E = 1.4426950408889634
_KEYS, _POINTS = 64, 64  # in one block


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
    """Contiguous (B, n, heads, width) tensors, and a (B, keys) bias that is the same for every query and head.

    PyTorch's flash kernel takes no mask, and the one that does is less than half as fast at this width.
    """
    images, queries, heads, width = query.shape
    result, block = torch.empty_like(query), 128 if queries > 128 else 64
    grid = (triton.cdiv(queries, block), heads, images)
    _attend[grid](query, key, value, bias, result, queries, key.shape[1], scale * _LOG2_E, heads, width, block, _KEYS)
    return result


def sample(features: Tensor, grid: Tensor) -> Tensor:
    """`grid_sample`, bilinear with zeros outside, from contiguous (B, H, W, C) to float32 (B, rows, columns, C).

    Inductor's own kernel reads one channel at a time, each from another line of the cache.
    """
    images, height, width, channels = features.shape
    result, points = grid.new_empty((*grid.shape[:3], channels)), grid.shape[1] * grid.shape[2]
    _sample[(images, triton.cdiv(points, _POINTS))](features, grid, result, points, height, width, channels, _POINTS)
    return result


@triton.jit(do_not_specialize=["queries", "keys"])
def _attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The softmax is kept up to date block by block, in powers of two, so the scores never reach memory."""
    image, rows = tl.program_id(2), tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    channels = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    places = (image * queries + rows[:, None]) * (HEADS * WIDTH) + channels[None, :]
    asking = tl.load(query + places, rows[:, None] < queries, 0.0)
    best = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, WIDTH], tl.float32)
    for start in range(0, keys, KEYS):
        columns = start + tl.arange(0, KEYS)
        others = (image * keys + columns[:, None]) * (HEADS * WIDTH) + channels[None, :]
        offered = tl.load(key + others, columns[:, None] < keys, 0.0)
        shift = (
            tl.load(bias + image * keys + columns, columns < keys, float("-inf")).to(tl.float32) * 1.4426950408889634
        )
        scores = tl.dot(asking, tl.trans(offered)) * scale + shift[None, :]
        higher = tl.maximum(best, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(best - higher)
        values = tl.load(value + others, columns[:, None] < keys, 0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None])
        total = total * fade + tl.sum(weights, 1)
        best = higher
    tl.store(result + places, (mixed / total[:, None]).to(asking.dtype), rows[:, None] < queries)


@triton.jit(do_not_specialize=["points", "height", "width"])
def _sample(
    features: tl.tensor,
    grid: tl.tensor,
    result: tl.tensor,
    points: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    POINTS: tl.constexpr,
) -> None:
    image, rows = tl.program_id(0).to(tl.int64), tl.program_id(1) * POINTS + tl.arange(0, POINTS)
    places, wanted, channels = image * points + rows, rows < points, tl.arange(0, CHANNELS)[None, :]
    x = ((tl.load(grid + 2 * places, wanted, 0.0) + 1) * width - 1) / 2
    y = ((tl.load(grid + 2 * places + 1, wanted, 0.0) + 1) * height - 1) / 2
    mixed = tl.zeros([POINTS, CHANNELS], tl.float32)
    for corner in tl.static_range(4):
        column, row = tl.floor(x) + corner % 2, tl.floor(y) + corner // 2
        inside = wanted & (column >= 0) & (column < width) & (row >= 0) & (row < height)
        pixel = image * height * width + tl.where(inside, row * width + column, 0).to(tl.int32)
        weight = tl.where(inside, (1 - tl.abs(x - column)) * (1 - tl.abs(y - row)), 0.0)
        mixed += weight[:, None] * tl.load(features + pixel[:, None] * CHANNELS + channels, inside[:, None], 0.0)
    tl.store(result + places[:, None] * CHANNELS + channels, mixed, wanted[:, None])
