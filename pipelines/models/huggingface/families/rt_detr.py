"""RT-DETR, RT-DETRv2 and D-FINE, which share one image processor."""

from dalidet.pipelines.models.huggingface.families import Family, as_many_pairs_as_queries

FAMILY = Family(
    model_types=("rt_detr", "rt_detr_v2", "d_fine"),
    choose=as_many_pairs_as_queries,
    fp32_heads=("bbox_embed", "pre_bbox_head"),
)
