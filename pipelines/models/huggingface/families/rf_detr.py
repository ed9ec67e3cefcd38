"""RF-DETR."""

from typing import Any

import torch
from torch import nn

from dalidet.pipelines.models.huggingface.deformable import place_in_fp32
from dalidet.pipelines.models.huggingface.families import Family, as_many_pairs_as_queries


def _adapt(network: Any, size_hw: tuple[int, int]) -> None:
    place_in_fp32(network.model)
    _resize_positions(network.model.backbone.backbone.embeddings, size_hw)


def _resize_positions(embeddings: Any, size_hw: tuple[int, int]) -> None:
    """Once and for all, since ONNX's antialiased bicubic filter is not PyTorch's."""
    patches = (size_hw[0] // embeddings.patch_size) * (size_hw[1] // embeddings.patch_size)
    tokens = torch.empty(1, 1 + patches, embeddings.position_embeddings.shape[2])
    table = embeddings.interpolate_pos_encoding(tokens, *size_hw)
    embeddings.position_embeddings = nn.Parameter(table, requires_grad=False)
    embeddings.interpolate_pos_encoding = lambda *_: embeddings.position_embeddings


FAMILY = Family(
    model_types=("rf_detr",),
    choose=as_many_pairs_as_queries,
    masked=True,
    window_step=lambda config: config.backbone_config.patch_size * config.backbone_config.num_windows,
    fp32_heads=("reference_point_embed", "bbox_embed", "class_embed"),
    adapt=_adapt,
)
