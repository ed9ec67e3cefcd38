"""Exact greedy NMS with fixed shapes, so that a CUDA graph can hold it. Importing this registers `dalidet::nms`."""

import torch
from torch import Tensor

_has_compiler = False


def allow_gpu_kernels(allowed: bool) -> None:
    """Our own kernels need a C compiler for their launchers. Without it, the same steps run as PyTorch calls."""
    global _has_compiler
    _has_compiler = allowed


def gpu_kernels_take(tensor: Tensor) -> bool:
    return _has_compiler and tensor.is_cuda


@torch.library.custom_op("dalidet::nms", mutates_args=())
def nms(boxes: Tensor, scores: Tensor, classes: Tensor, iou: float, min_score: float, limit: int) -> Tensor:
    """The (B, limit) indices of the boxes that are kept, best first, then -1.

    `boxes` are (B, n, 4) corners, and `scores` and `classes` are (B, n), all float32. A box is dropped if it scores
    no more than `min_score`, or overlaps a better one of its class by more than `iou`. Of equal scores the earlier
    is better. A NaN score counts as the best, so that it shows.
    """
    scores, order = scores.contiguous().sort(dim=1, descending=True, stable=True)
    boxes, classes = boxes.gather(1, order[..., None].expand(-1, -1, 4)), classes.gather(1, order)
    if gpu_kernels_take(scores):
        from dalidet.nms.kernel import keep
    else:
        keep = _keep
    ranks = keep(boxes.contiguous(), scores, classes.contiguous(), iou, min_score, limit)
    return order.gather(1, ranks.clamp(min=0)).masked_fill_(ranks < 0, -1)


@nms.register_fake
def _shape(boxes: Tensor, scores: Tensor, classes: Tensor, iou: float, min_score: float, limit: int) -> Tensor:
    return scores.new_empty((scores.shape[0], limit), dtype=torch.int64)


def _keep(boxes: Tensor, scores: Tensor, classes: Tensor, iou: float, min_score: float, limit: int) -> Tensor:
    """The same for boxes in order of score: each turn keeps every image's best box that is left."""
    low, high = boxes.chunk(2, dim=2)
    areas, left = (high - low).prod(2), ~(scores <= min_score)
    ranks = torch.full((len(scores), limit), -1, device=scores.device)
    for turn in range(min(limit, scores.shape[1])):
        found, best = left.max(1, keepdim=True)
        if not scores.is_cuda and not found.any():  # a CUDA graph cannot stop early
            break
        ranks[:, turn : turn + 1] = torch.where(found, best, -1)
        best_low, best_high = boxes.gather(1, best[..., None].expand(-1, -1, 4)).chunk(2, dim=2)
        shared = (torch.minimum(high, best_high) - torch.maximum(low, best_low)).clamp(min=0).prod(2)
        covered = shared / (areas.gather(1, best) + areas - shared) > iou
        left = (left & ~(covered & (classes == classes.gather(1, best)))).scatter(1, best, False)
    return ranks
