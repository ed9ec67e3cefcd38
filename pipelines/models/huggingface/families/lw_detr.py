"""LW-DETR."""

from dalidet.pipelines.models.huggingface.deformable import place_in_fp32
from dalidet.pipelines.models.huggingface.families import Family, best_pairs_by_sigmoid

FAMILY = Family(
    model_types=("lw_detr",),
    choose=best_pairs_by_sigmoid,
    top_k=100,
    masked=True,
    window_step=lambda config: config.backbone_config.patch_size * config.backbone_config.num_windows_side,
    fp32_heads=("reference_point_embed", "bbox_embed", "class_embed"),
    adapt=lambda network, size_hw: place_in_fp32(network.model),
)
