"""Deformable DETR, with or without box refinement and a second stage."""

from typing import Any

import torch
from torch import Tensor

from dalidet.pipelines.models.huggingface.deformable import attend_by_level, place_in_fp32
from dalidet.pipelines.models.huggingface.families import Family, best_pairs_by_sigmoid


def _adapt(network: Any, size_hw: tuple[int, int]) -> None:
    model = network.model
    place_in_fp32(model)
    # Over the padding, the position embedding divides by 1e-6, which is NaN in fp16.
    embed = model.position_embedding.forward
    model.position_embedding.forward = lambda **given: embed(**given | {"dtype": torch.float32})
    model.encoder.get_reference_points = _cell_centres
    for layer in model.encoder.layers:
        layer.self_attn.attn.forward = attend_by_level


def _cell_centres(sizes_hw: list[tuple[int, int]], valid_ratios: Tensor, device: torch.device) -> Tensor:
    """(B, places, levels, 2): where each cell lies on every level. The library's `linspace` would fix the sizes."""
    centres = []
    for level, size_hw in enumerate(sizes_hw):
        y, x = torch.meshgrid([(torch.arange(side, device=device) + 0.5) / side for side in size_hw], indexing="ij")
        centres.append(torch.stack([x, y], -1).flatten(0, 1) / valid_ratios[:, None, level])
    return torch.cat(centres, 1)[:, :, None] * valid_ratios[:, None]


FAMILY = Family(
    model_types=("deformable_detr",),
    choose=best_pairs_by_sigmoid,
    top_k=100,
    masked=True,
    fp32_heads=("query_position_embeddings", "reference_points", "bbox_embed", "class_embed"),
    adapt=_adapt,
)
