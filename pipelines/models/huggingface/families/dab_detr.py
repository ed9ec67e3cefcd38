"""DAB-DETR."""

from dalidet.pipelines.models.huggingface.families import Family, best_pairs_by_sigmoid

FAMILY = Family(
    model_types=("dab-detr",),
    choose=best_pairs_by_sigmoid,
    top_k=100,
    masked=True,
    # Cross-attention divides its queries by the sides of their boxes, so a thin box would overflow fp16.
    fp32_heads=("query_refpoint_embeddings", "bbox_embed", "bbox_predictor", "class_embed", "cross_attn"),
)
