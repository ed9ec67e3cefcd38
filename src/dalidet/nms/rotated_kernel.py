"""Rotated NMS as one GPU kernel, in Triton (the language). A program holds one block against all better boxes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 64


def keep(fields: Tensor, distance: float, min_score: float) -> Tensor:
    """Which of (B, n) boxes are kept. `fields` are their (B, 8, n) scores, classes and Gaussians, best first."""
    images, _, total = fields.shape
    kept = torch.empty((images, total), dtype=torch.int32, device=fields.device)
    _uncovered[(images, triton.cdiv(total, _BLOCK))](
        fields, kept, total, distance, min_score, BLOCK=_BLOCK, num_warps=8
    )
    return kept > 0


@triton.jit
def _uncovered(
    fields: tl.tensor, kept: tl.tensor, total: tl.tensor, distance: tl.tensor, min_score: tl.tensor, BLOCK: tl.constexpr
) -> None:
    image, first = tl.program_id(0), tl.program_id(1) * BLOCK
    fields += image * 8 * total
    ranks = first + tl.arange(0, BLOCK)
    own = tl.minimum(ranks, total - 1)
    left = (tl.load(fields + own) <= min_score) == 0
    stop = tl.where(tl.sum(left.to(tl.int32)) > 0, first + BLOCK, 0)  # most blocks score too low
    start = tl.zeros((), tl.int32)
    while start < stop:
        others = tl.minimum(start + tl.arange(0, BLOCK), total - 1)
        covers = _are_near(fields + own[:, None], fields + others[None, :], total, distance)
        left &= tl.max((covers & (others[None, :] < own[:, None])).to(tl.int32), 1) == 0
        start += BLOCK
    tl.store(kept + image * total + ranks, left.to(tl.int32), ranks < total)


@triton.jit
def _are_near(one: tl.tensor, other: tl.tensor, total: tl.tensor, distance: tl.tensor) -> tl.tensor:
    """Whether two boxes have one class, and `distance_between` them is less than `distance`."""
    x = tl.load(one + 2 * total) - tl.load(other + 2 * total)
    y = tl.load(one + 3 * total) - tl.load(other + 3 * total)
    of_x = tl.load(one + 4 * total) + tl.load(other + 4 * total)
    of_y = tl.load(one + 5 * total) + tl.load(other + 5 * total)
    both = tl.load(one + 6 * total) + tl.load(other + 6 * total)
    determinant = of_x * of_y - both * both
    apart = (of_y * x * x + of_x * y * y - 2 * both * x * y) / determinant
    unlike = tl.log(determinant / (4 * tl.load(one + 7 * total) * tl.load(other + 7 * total)))
    return (apart / 4 + unlike / 2 < distance) & (tl.load(one + total) == tl.load(other + total))
