"""The operators whose number of rows depends on the image, with a fixed number instead, as a CUDA graph needs.

Each returns all the rows that it can ever have, and then which of them are real. Those come first, and the others
are padding, which `padded.py` follows through the rest of the graph.
"""

import torch
from torch import Tensor

from dalidet.nms import nms
from dalidet.pipelines.models.onnx.importer.call import Call
from dalidet.pipelines.models.onnx.importer.indexing import with_images

LOWEST = torch.finfo(torch.float32).min


def non_max_suppression(call: Call, boxes: Tensor, scores: Tensor) -> list[Tensor]:
    """Each class of each image is a list of its own for `nms`."""
    batch, classes, _ = call.shape(1)
    limit = call.result[0] // (batch * classes)
    boxes, scores = with_images([boxes.float(), scores.float()])
    first, second = boxes.chunk(2, dim=-1)
    if call.get("center_point_box"):
        first, second = first - second / 2, first + second / 2
    corners = torch.cat([torch.minimum(first, second), torch.maximum(first, second)], -1)
    corners, scores = corners[:, :, None].expand(-1, -1, classes, -1, -1).flatten(0, 2), scores.flatten(0, 2)
    iou, min_score = call.number(3, default=0.0), max(call.number(4, default=LOWEST), LOWEST)
    kept = nms(corners, scores, torch.zeros_like(scores), iou, min_score, limit).reshape(-1, call.result[0])
    real, places = _first(kept >= 0)
    rows = torch.stack([places // (classes * limit), places // limit % classes, kept.gather(1, places).clamp(min=0)], 2)
    return [rows, real[..., None].expand_as(rows)]


def non_zero(call: Call, values: Tensor) -> list[Tensor]:
    real, places = _first(values.reshape(-1, call.result[1]) != 0)
    indices = []
    for length in reversed(call.shape()):
        indices.append(places % length)
        places = places // length
    rows = torch.stack(indices[::-1], 1)
    return [rows, real[:, None].expand_as(rows)]


def _first(wanted: Tensor) -> tuple[Tensor, Tensor]:
    """(B, n) `wanted` with its true ones first, and the places that they came from."""
    ranked, places = wanted.int().sort(dim=1, descending=True, stable=True)
    return ranked > 0, places
