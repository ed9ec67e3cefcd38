"""NMS of oriented boxes with fixed shapes. Importing this registers `dalidet::rotated_nms`."""

import torch
from torch import Tensor

from dalidet.nms import gpu_kernels_take
from dalidet.tasks.gaussians import distance_at, distance_between, gaussian_of

_BLOCK = 128


@torch.library.custom_op("dalidet::rotated_nms", mutates_args=())
def rotated_nms(boxes: Tensor, scores: Tensor, classes: Tensor, iou: float, min_score: float, limit: int) -> Tensor:
    """As `nms`, for (B, n, 5) centres, sizes and angles, and by ProbIoU.

    As in Ultralytics, a box that is dropped still drops the worse ones that it overlaps.
    """
    scores, order = scores.contiguous().sort(dim=1, descending=True, stable=True)
    x, y, width, height, angle = boxes.gather(1, order[..., None].expand(-1, -1, 5)).unbind(2)
    fields = torch.stack(
        [scores, classes.gather(1, order), *gaussian_of(x, y, width, height, angle.cos(), angle.sin())], 1
    )
    if gpu_kernels_take(scores):
        from dalidet.nms.rotated_kernel import keep

        kept = keep(fields, distance_at(iou), min_score)
    else:
        kept = _keep(fields, distance_at(iou), min_score, limit)
    places = (kept.cumsum(1) - 1).masked_fill(~kept, limit).clamp(max=limit)  # the last place takes all the others
    return order.new_full((len(order), limit + 1), -1).scatter(1, places, order)[:, :limit].clone()


@rotated_nms.register_fake
def _shape(boxes: Tensor, scores: Tensor, classes: Tensor, iou: float, min_score: float, limit: int) -> Tensor:
    return scores.new_empty((scores.shape[0], limit), dtype=torch.int64)


def _keep(fields: Tensor, distance: float, min_score: float, limit: int) -> Tensor:
    """(B, n) from the (B, 8, n) scores, classes and Gaussians in order of score. It is exact up to `limit` boxes."""
    kept = ~(fields[:, 0] <= min_score)
    for start in range(0, kept.shape[1], _BLOCK):
        stop = start + _BLOCK
        if not fields.is_cuda and not (kept[:, start] & (kept[:, :start].sum(1) < limit)).any():
            break  # a CUDA graph cannot stop early
        own, better = fields[:, :, start:stop, None].unbind(1), fields[:, :, None, :stop].unbind(1)
        covers = (distance_between(own[2:], better[2:], torch.log) < distance) & (own[1] == better[1])
        kept[:, start:stop] &= ~covers.tril(start - 1).any(2)
    return kept
