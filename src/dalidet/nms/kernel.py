"""NMS as one GPU kernel, in Triton (the language). Each image has one program, which walks its boxes in blocks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


def keep(boxes: Tensor, scores: Tensor, classes: Tensor, iou: float, min_score: float, limit: int) -> Tensor:
    """The (B, limit) ranks of the boxes that are kept, then -1. The inputs are contiguous and in order of score."""
    ranks = torch.full((len(scores), limit), -1, dtype=torch.int32, device=scores.device)
    arguments = (boxes, scores, classes, ranks, scores.shape[1], limit, iou, min_score)
    _greedy[(len(scores),)](*arguments, BLOCK=_BLOCK, num_warps=8, enable_fp_fusion=False)
    return ranks.long()


@triton.jit
def _greedy(
    boxes: tl.tensor,
    scores: tl.tensor,
    classes: tl.tensor,
    ranks: tl.tensor,
    total: tl.tensor,
    limit: tl.tensor,
    iou: tl.tensor,
    min_score: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    image = tl.program_id(0)
    boxes += image * total * 4
    scores += image * total
    classes += image * total
    ranks += image * limit
    kept = tl.zeros((), tl.int32)
    start = tl.zeros((), tl.int32)
    while (start < total) & (kept < limit):
        block = start + tl.arange(0, BLOCK)
        inside = block < total
        left = inside & ((tl.load(scores + block, inside, 0.0) <= min_score) == 0)
        # Once a score is too low, so are all later ones.
        start = tl.where(tl.sum(left.to(tl.int32)) < BLOCK, total, start + BLOCK)
        x1 = tl.load(boxes + 4 * block, inside, 0.0)
        y1 = tl.load(boxes + 4 * block + 1, inside, 0.0)
        x2 = tl.load(boxes + 4 * block + 2, inside, 0.0)
        y2 = tl.load(boxes + 4 * block + 3, inside, 0.0)
        kind = tl.load(classes + block, inside, 0.0)
        for turn in range(kept):  # what earlier blocks have kept
            left &= _survives(boxes, classes, tl.load(ranks + turn, volatile=True), x1, y1, x2, y2, kind, iou)
        best = tl.min(tl.where(left, block, total))
        while (best < total) & (kept < limit):
            tl.store(ranks + kept, best)
            kept += 1
            left &= (block != best) & _survives(boxes, classes, best, x1, y1, x2, y2, kind, iou)
            best = tl.min(tl.where(left, block, total))
        tl.debug_barrier()  # every thread must see this block's ranks


@triton.jit
def _survives(
    boxes: tl.tensor,
    classes: tl.tensor,
    best: tl.tensor,
    x1: tl.tensor,
    y1: tl.tensor,
    x2: tl.tensor,
    y2: tl.tensor,
    kind: tl.tensor,
    iou: tl.tensor,
) -> tl.tensor:
    """Which boxes of a block are left when the one of rank `best` is kept."""
    left, top = tl.load(boxes + 4 * best), tl.load(boxes + 4 * best + 1)
    right, bottom = tl.load(boxes + 4 * best + 2), tl.load(boxes + 4 * best + 3)
    width = tl.maximum(tl.minimum(x2, right) - tl.maximum(x1, left), 0.0)
    shared = width * tl.maximum(tl.minimum(y2, bottom) - tl.maximum(y1, top), 0.0)
    union = (right - left) * (bottom - top) + (x2 - x1) * (y2 - y1) - shared
    return ((tl.div_rn(shared, union) > iou) & (kind == tl.load(classes + best))) == 0
