"""RT-DETR, RT-DETRv2 and D-FINE, which share one image processor."""

from torch import Tensor

from dalidet.pipelines.models.huggingface.families import Choice, Family, best_pairs_by_sigmoid


def _choose(logits: Tensor, limit: int) -> Choice:
    return best_pairs_by_sigmoid(logits, min(limit, logits.shape[1]))  # no more detections than queries


FAMILY = Family(
    model_types=("rt_detr", "rt_detr_v2", "d_fine"), choose=_choose, fp32_heads=("bbox_embed", "pre_bbox_head")
)
