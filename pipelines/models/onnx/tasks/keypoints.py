"""Keypoints. A row's extras are x and y on the canvas for each point, and perhaps a score."""

from dalidet.builds.card import Card
from dalidet.pipelines.models.onnx.tasks import Chosen, Functions, Outputs


def keypoint_outputs(functions: Functions, chosen: Chosen, card: Card, *, values_per_point: int) -> Outputs:
    """Points are moved onto the picture, as boxes are. Where the model gives no scores, each is 1."""
    columns = []
    for start, axis in enumerate("xy"):
        side, scale, offset = (one[..., None] for one in chosen.along(axis))
        on_canvas = chosen.extras[..., start::values_per_point]
        moved = ((on_canvas - offset) / scale).clamp(min=0).minimum(side)
        columns.append(moved + 0 * on_canvas)  # the clip would hide a NaN or an infinity
    columns.append(chosen.extras[..., 2::3] if values_per_point == 3 else 0 * columns[0] + 1)
    points = functions.cat([column[..., None] for column in columns], -1)
    return {"KEYPOINTS": points.where(chosen.scores[..., None, None] > 0, 0)}
