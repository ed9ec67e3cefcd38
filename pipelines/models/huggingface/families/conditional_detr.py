"""Conditional DETR."""

from dalidet.pipelines.models.huggingface.families import Family, best_pairs_by_sigmoid

FAMILY = Family(
    model_types=("conditional_detr",),
    choose=best_pairs_by_sigmoid,
    top_k=100,
    masked=True,
    fp32_heads=("bbox_predictor", "class_labels_classifier"),
)
