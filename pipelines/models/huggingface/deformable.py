"""What the models that descend from Deformable DETR share."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def place_in_fp32(model: Any) -> None:
    """The library gives proposals and reference points the type of the features, which may be too coarse for them."""
    ratio, propose = model.get_valid_ratio, model.gen_encoder_output_proposals
    model.get_valid_ratio = lambda mask, dtype: ratio(mask, torch.float32)
    model.gen_encoder_output_proposals = lambda features, *others: propose(features.float(), *others)


def attend_by_level(
    values: Tensor,
    _sizes: Tensor,
    sizes_hw: list[tuple[int, int]],
    _starts: Tensor,
    points: Tensor,
    weights: Tensor,
    _step: int,
) -> Tensor:
    """Deformable attention that holds one level's samples at a time. All of an encoder's take 350 MB for an image.

    `values` is (B, places, heads, channels), `weights` (B, queries, heads, levels, points), and `points` their x and y.
    """
    heads = values.shape[2]
    grids, weights = ((tensor.transpose(1, 2).flatten(0, 1)) for tensor in (2 * points - 1, weights))
    terms = []
    for level, rows in enumerate(torch.split(values, [height * width for height, width in sizes_hw], 1)):
        features = torch.unflatten(rows.permute(0, 2, 3, 1).flatten(0, 1), 2, sizes_hw[level])
        samples = functional.grid_sample(features, grids[:, :, level], align_corners=False)
        terms.append((samples * weights[:, None, :, level]).sum(-1))
    return torch.unflatten(sum(terms[1:], terms[0]), 0, (-1, heads)).flatten(1, 2).transpose(1, 2)
