"""DEIMv2, on HGNetv2 or DINOv3."""

from typing import Any

import torch

from dalidet.pipelines.models.huggingface.families import Family, as_many_pairs_as_queries


def _adapt(network: Any, size_hw: tuple[int, int]) -> None:
    anchors = network.model.generate_anchors
    network.model.generate_anchors = lambda shapes, device, dtype: anchors(shapes, device=device, dtype=torch.float32)


FAMILY = Family(
    model_types=("deimv2",),
    choose=as_many_pairs_as_queries,
    fp32_heads=("bbox_embed", "pre_bbox_head", "up", "reg_scale", "rope_embeddings"),
    adapt=_adapt,
)
