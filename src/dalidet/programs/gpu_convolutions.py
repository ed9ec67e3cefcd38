"""Convolutions with their bias, activation and shortcut for Hopper GPUs, in Triton (the language).

Tensors are fp16 with the channels last. The tiles follow the size of the batch, but the order of each sum does not.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

_ON_GPU = tl.constexpr(not triton.knobs.runtime.interpret)  # the interpreter runs no assembly


@dataclass(frozen=True)
class _Tile:
    """The part of the result that one block of threads makes."""

    pixels: tuple[int, int, int]  # images, rows and columns
    filters: int

    @property
    def box(self) -> list[int]:
        return [*self.pixels, self.filters]

    def count(self, shape: Sequence[int]) -> int:
        """How many cover a result of this shape."""
        return math.prod(map(triton.cdiv, shape, self.box))


def convolve(parts: list[Tensor], weight: Tensor, bias: Tensor, shortcut: Tensor | None, stride: int) -> Tensor:
    """`dalidet::convolution_silu`, for the layers that `silu_fusion` gives it."""
    images, height, width, _ = parts[0].shape
    result = weight.new_empty((images, triton.cdiv(height, stride), triton.cdiv(width, stride), len(weight)))
    weight, bias = weight.contiguous(), bias.contiguous()
    if weight.shape[3] == 1:
        _convolve_depthwise(parts[0].contiguous(), weight, bias, result)
    elif weight.shape[3] == 3:
        _convolve_colours(parts[0].contiguous(), weight, bias, result)
    else:
        _convolve_dense(parts, weight, bias, shortcut, stride, result)
        return result
    return result if shortcut is None else result.add_(shortcut)


def convolve_with_relu(features: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None) -> Tensor:
    """A 1 x 1 layer of a ResNet, whose shortcut is added before the activation."""
    result = weight.new_empty((*features.shape[:3], len(weight)))
    _convolve_dense([features], weight.contiguous(), bias.contiguous(), shortcut, 1, result, relu=True)
    return result


def _convolve_dense(
    parts: list[Tensor],
    weight: Tensor,
    bias: Tensor,
    shortcut: Tensor | None,
    stride: int,
    result: Tensor,
    *,
    relu: bool = False,
) -> None:
    """The GPU's copy engine (TMA) moves each tile. It reads zeros outside a tensor, and those are the padding."""
    taps, depth = weight.shape[1], math.gcd(64, *(part.shape[3] for part in parts))
    processors = torch.cuda.get_device_properties(result.device).multi_processor_count if _ON_GPU else 4
    result = _aligned(result, taps)
    tile = _tile_for(result.shape, taps, processors)
    tiles = tile.count(result.shape)
    # A short sum is over before its loads get under way. So there each block makes many tiles, and loads ahead.
    is_short = taps == 1 and weight.shape[3] <= 512 and shortcut is None
    repeats = is_short and tile.filters == 128 and tiles > 6 * processors
    blocks, depth, stages = (2 * processors, min(depth, 32), 4) if repeats else (tiles, depth, 3)

    sources = [_source(_aligned(part, taps), stride, tile, depth) for part in parts]
    sources += [sources[0] if taps == 1 else None] * (4 - len(parts))  # one kernel for one to four parts
    weights = TensorDescriptor.from_tensor(weight.flatten(1), [tile.filters, depth])
    added = None if shortcut is None else TensorDescriptor.from_tensor(_aligned(shortcut, taps), tile.box)
    results = TensorDescriptor.from_tensor(result, tile.box)
    # As the second factor, a box of pixels goes from shared memory to the tensor cores without passing the registers.
    transposed = tile.filters >= 64 and not repeats
    _dense[(blocks,)](
        *sources, weights, bias, added, results, tiles, taps, transposed, repeats, relu, num_stages=stages
    )


def _tile_for(shape: Sequence[int], taps: int, processors: int) -> _Tile:
    """The largest that keeps the GPU busy. The rule is fitted to the layers of YOLO11m and YOLOv8n on an H200."""
    filters = min(128, triton.next_power_of_2(shape[3]))
    one_line = [(1, 1, 256), (1, 1, 128), (1, 1, 64)]
    largest, *large, small = one_line if taps == 1 else [(4, 8, 8), (2, 8, 8), (8, 4, 4), (1, 8, 8)]
    for boxes, fewest_per_processor in (([largest] if filters <= 32 else [], 4), (large, 0.7), ([small], 0.7)):
        tiles = [_Tile(box, filters) for box in boxes if shape[0] % box[0] == 0]  # reading past the batch is slow
        tile = min(tiles, key=lambda one: one.count(shape), default=None)
        if tile and tile.count(shape) >= fewest_per_processor * processors:
            return tile
    return _Tile(small, min(filters, 64))


def _aligned(tensor: Tensor, taps: int) -> Tensor:
    """With its pixels evenly spaced, each at a multiple of 16 bytes. For one tap, they are all one row of one image."""
    rows = tensor.flatten(0, 2)
    if rows.stride(1) != 1 or rows.stride(0) < rows.shape[1] or rows.stride(0) % 8 or rows.data_ptr() % 16:
        rows = rows.clone(memory_format=torch.contiguous_format)
    images, height, width = (1, 1, len(rows)) if taps == 1 else tensor.shape[:3]
    pitch = rows.stride(0)
    return rows.as_strided((images, height, width, rows.shape[1]), (height * width * pitch, width * pitch, pitch, 1))


def _source(features: Tensor, stride: int, tile: _Tile, depth: int) -> TensorDescriptor:
    """(B, H / stride, stride, W / stride, the channels of `stride` pixels), in which a tap's pixels are one box."""
    if features.shape[1] % stride or features.shape[2] % stride:
        features = torch.nn.functional.pad(features, (0, 0, 0, features.shape[2] % 2, 0, features.shape[1] % 2))
    (images, height, width, channels), (image, row, pixel, _) = features.shape, features.stride()
    shape = [images, height // stride, stride, width // stride, (stride - 1) * pixel + channels]
    box = [*tile.pixels[:2], 1, tile.pixels[2], depth]
    return TensorDescriptor(features, shape, [image, stride * row, row, stride * pixel, 1], box)


def _convolve_colours(pixels: Tensor, weight: Tensor, bias: Tensor, result: Tensor) -> None:
    """A first layer, of 3 x 3 taps in steps of 2. Its three channels are too few for the copy engine."""
    images, rows, columns, filters = result.shape
    block = min(128, triton.next_power_of_2(filters))
    grid = (triton.cdiv(rows * columns, 128), triton.cdiv(filters, block), images)
    _colours[grid](pixels, weight, bias, result, *pixels.shape[1:3], filters, 128, block)


def _convolve_depthwise(features: Tensor, weight: Tensor, bias: Tensor, result: Tensor) -> None:
    images, height, width, channels = result.shape
    rows, columns, depth = 4, 16, 64
    grid = (triton.cdiv(channels, depth) * triton.cdiv(width, columns), triton.cdiv(height, rows), images)
    by_tap = weight.flatten(1).t().contiguous()
    _depthwise[grid](features, by_tap, bias, result, height, width, channels, rows, columns, depth)


@triton.jit
def _silu(values: tl.tensor) -> tl.tensor:
    """Through tanh, which is one instruction, and as exact as fp16."""
    half = 0.5 * values
    if _ON_GPU:
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, True, 1)
    else:
        tanh = 2 * tl.sigmoid(values) - 1
    return half + half * tanh


@triton.jit(do_not_specialize=["tiles"])
def _dense(
    first: tl.tensor_descriptor,
    second: tl.tensor_descriptor,
    third: tl.tensor_descriptor,
    fourth: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor,
    shortcut: tl.tensor_descriptor,
    result: tl.tensor_descriptor,
    tiles: tl.tensor,
    TAPS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    REPEATS: tl.constexpr,
    RELU: tl.constexpr,
) -> None:
    if REPEATS:
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            _dense_tile(tile, first, second, third, fourth, weight, bias, shortcut, result, TAPS, TRANSPOSED, RELU)
    else:
        _dense_tile(
            tl.program_id(0), first, second, third, fourth, weight, bias, shortcut, result, TAPS, TRANSPOSED, RELU
        )


@triton.jit
def _dense_tile(
    tile: tl.tensor,
    first: tl.tensor_descriptor,
    second: tl.tensor_descriptor,
    third: tl.tensor_descriptor,
    fourth: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor,
    shortcut: tl.tensor_descriptor,
    result: tl.tensor_descriptor,
    TAPS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    RELU: tl.constexpr,
) -> None:
    """A matrix product of pixels and filters, summed over blocks of channels and over taps."""
    IMAGES: tl.constexpr = result.block_shape[0]
    ROWS: tl.constexpr = result.block_shape[1]
    COLUMNS: tl.constexpr = result.block_shape[2]
    FILTERS: tl.constexpr = result.block_shape[3]
    DEPTH: tl.constexpr = weight.block_shape[1]
    PIXELS: tl.constexpr = IMAGES * ROWS * COLUMNS
    groups = tl.cdiv(result.shape[3], FILTERS)
    down, across = tl.cdiv(result.shape[1], ROWS), tl.cdiv(result.shape[2], COLUMNS)
    place, lowest = tile // groups, tile % groups * FILTERS
    if TAPS == 1:
        image, y, x = 0, 0, place * COLUMNS
    else:
        image, y, x = place // across // down * IMAGES, place // across % down * ROWS, place % across * COLUMNS
    channels = weight.shape[1] // (TAPS * TAPS)
    sums = tl.zeros([FILTERS, PIXELS] if TRANSPOSED else [PIXELS, FILTERS], tl.float32)
    for step in range(weight.shape[1] // DEPTH):
        channel, tap = step // (TAPS * TAPS) * DEPTH, step % (TAPS * TAPS)
        if TAPS == 1:
            box = _load_part(first, second, third, fourth, x, channel)
        else:
            box = _load_tap(first, image, y, x, tap // TAPS - TAPS // 2, tap % TAPS - TAPS // 2, channel, channels)
        pixels, weights = box.reshape(PIXELS, DEPTH), weight.load([lowest, tap * channels + channel])
        sums = tl.dot(weights, pixels.T, sums) if TRANSPOSED else tl.dot(pixels, weights.T, sums)
    filters = lowest + tl.arange(0, FILTERS)
    shift = tl.load(bias + filters, filters < result.shape[3]).to(tl.float32)
    values = (sums.T if TRANSPOSED else sums) + shift[None, :]
    if not RELU:
        values = _silu(values)
    if shortcut is not None:
        values += shortcut.load([image, y, x, lowest]).reshape(PIXELS, FILTERS).to(tl.float32)
    if RELU:
        values = tl.maximum(values, 0.0, tl.PropagateNan.ALL)
    result.store([image, y, x, lowest], values.to(tl.float16).reshape(IMAGES, ROWS, COLUMNS, FILTERS))


@triton.jit
def _load_part(
    first: tl.tensor_descriptor,
    second: tl.tensor_descriptor,
    third: tl.tensor_descriptor,
    fourth: tl.tensor_descriptor,
    x: tl.tensor,
    channel: tl.tensor,
) -> tl.tensor:
    """From the part that holds `channel` of the concatenation."""
    part, start, end = first, 0, first.shape[4]
    if channel >= end:
        part, start, end = second, end, end + second.shape[4]
    if channel >= end:
        part, start, end = third, end, end + third.shape[4]
    if channel >= end:
        part, start = fourth, end
    return part.load([0, 0, 0, x, channel - start])


@triton.jit
def _load_tap(
    source: tl.tensor_descriptor,
    image: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    dy: tl.tensor,
    dx: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
) -> tl.tensor:
    """With a stride of 2, the lowest bit of `dy` and `dx` chooses within a pair of rows or pixels."""
    bits, pitch = source.shape[2] - 1, source.shape[4] - channels
    return source.load([image, y + (dy >> bits), dy & bits, x + (dx >> bits), (dx & bits) * pitch + channel])


@triton.jit(do_not_specialize=["height", "width"])
def _colours(
    pixels: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    PIXELS: tl.constexpr,
    FILTERS: tl.constexpr,
) -> None:
    """One matrix product, over the 27 values under each of `count` filters."""
    image, down, across = tl.program_id(2).to(tl.int64), tl.cdiv(height, 2), tl.cdiv(width, 2)
    places = (tl.program_id(0) * PIXELS + tl.arange(0, PIXELS))[:, None]
    filters, terms = (tl.program_id(1) * FILTERS + tl.arange(0, FILTERS))[None, :], tl.arange(0, 32)
    top, left = places // across * 2 - 1, places % across * 2 - 1
    dy, rest = terms[None, :] // 9, terms[None, :] % 9
    y, x = top + dy, left + rest // 3
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width) & (dy < 3)
    under = tl.load(
        pixels + image * height * width * 3 + (top * width + left) * 3 + (dy * width * 3 + rest), inside, 0.0
    )
    weights = tl.load(weight + filters * 27 + terms[:, None], (filters < count) & (terms[:, None] < 27), 0.0)
    values = _silu(tl.dot(under, weights) + tl.load(bias + filters, filters < count).to(tl.float32))
    wanted = (places < down * across) & (filters < count)
    tl.store(result + image * down * across * count + (places * count + filters), values.to(tl.float16), wanted)


@triton.jit(do_not_specialize=["height", "width"])
def _depthwise(
    features: tl.tensor,
    by_tap: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """3 x 3 taps over `count` channels. Each row is read once, and added to the three rows of the result around it."""
    groups, top = tl.cdiv(count, DEPTH), tl.program_id(1) * ROWS
    channels = (tl.program_id(0) % groups * DEPTH + tl.arange(0, DEPTH))[None, :]
    x = (tl.program_id(0) // groups * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    first = (tl.program_id(2).to(tl.int64) * height + top) * width * count
    places, real = x * count + channels, channels < count
    shift = tl.load(bias + channels, real).to(tl.float32).broadcast_to(COLUMNS, DEPTH)
    weights = [tl.load(by_tap + tap * count + channels, real).to(tl.float32) for tap in (0, 1, 2, 3, 4, 5, 6, 7, 8)]
    above, level = shift, shift
    for row in tl.static_range(-1, ROWS + 1):
        below = shift
        for dx in tl.static_range(3):
            inside = real & (x + dx >= 1) & (x + dx <= width) & (top + row >= 0) & (top + row < height)
            values = tl.load(features + first + (places + (row * width + dx - 1) * count), inside, 0.0).to(tl.float32)
            above += values * weights[6 + dx]
            level += values * weights[3 + dx]
            below += values * weights[dx]
        if row > 0:
            wanted = real & (x < width) & (top + row <= height)
            tl.store(result + first + (places + (row - 1) * width * count), _silu(above).to(tl.float16), wanted)
        above, level = level, below
