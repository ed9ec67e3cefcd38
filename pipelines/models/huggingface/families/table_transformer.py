"""Table Transformer."""

from dalidet.pipelines.models.huggingface.families import Family, best_class_by_softmax

FAMILY = Family(
    model_types=("table-transformer",),
    choose=best_class_by_softmax,
    masked=True,
    fp32_heads=("bbox_predictor", "class_labels_classifier"),
)
