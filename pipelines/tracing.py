"""What every detector in PyTorch shares: its last step, and its export."""

import math

import torch
from torch import Tensor, nn

from dalidet.card import Card

_EXAMPLE_HW = (224, 288)  # where there is no canvas


def finish(
    canvas_boxes: Tensor, scores: Tensor, classes: Tensor, geometry: Tensor, rows: int, real: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Maps (B, n, 4) boxes back to the original image, clips them to it and pads the outputs to `rows`.

    `real` marks the rows that are detections, if not all are. They come first.
    """
    size, scale, offset = (
        pair.repeat(1, 2)[:, None] for pair in (geometry[:, :2].flip(1), geometry[:, 2:4], geometry[:, 4:])
    )
    boxes = torch.minimum(((canvas_boxes - offset) / scale).clamp(min=0), size)
    scores = scores.where((canvas_boxes.abs() < math.inf).all(2), math.nan)  # the clip would hide it
    if real is not None:
        boxes, scores, classes = boxes.where(real[..., None], 0), scores.where(real, 0), classes.where(real, -1)
    count = (torch.ones_like(scores) if real is None else real).sum(1, keepdim=True)
    spare = rows - scores.shape[1]
    return (
        nn.functional.pad(boxes, (0, 0, 0, spare)),
        nn.functional.pad(scores, (0, spare)),
        nn.functional.pad(classes, (0, spare), value=-1).int(),
        count.int(),
    )


def example_size(card: Card) -> tuple[int, int]:
    """Where height and width are free, they differ here, or the export would take them to be equal always."""
    return card.shapes_hw[0] if card.shapes_hw else card.preprocessing.canvas_hw or _EXAMPLE_HW


def export_program(detector: nn.Module, card: Card) -> torch.export.ExportedProgram:
    """With a free batch size, and a free height and width unless every image has the same."""
    height, width = example_size(card)
    dtype = torch.float16 if card.precision == "fp16" else torch.float32
    # A batch of one would be taken for a fixed size.
    example = (torch.zeros(2, 3, height, width, dtype=dtype), torch.tensor([[height, width, 1.0, 1, 0, 0]] * 2))
    free = torch.export.Dim.DYNAMIC
    pixel_axes = [0] if card.preprocessing.canvas_hw and not card.shapes_hw else [0, 2, 3]
    with torch.no_grad():
        return torch.export.export(detector, example, dynamic_shapes=(dict.fromkeys(pixel_axes, free), {0: free}))
