"""What every detector in PyTorch shares: its last step, and its export."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from dalidet.builds.card import DTYPES, Card

_EXAMPLE_HW = (224, 288)  # where there is no canvas


def rows_at(values: Tensor, indices: Tensor) -> Tensor:
    """The rows of (B, n, ...) `values` that (B, k) `indices` name."""
    return values.gather(1, _across(indices, values).expand(-1, -1, *values.shape[2:]))


def _across(rows: Tensor, values: Tensor) -> Tensor:
    """(B, k) `rows` with an axis of length 1 for each further axis of `values`."""
    return rows[(..., *[None] * (values.ndim - 2))]


def finish(
    canvas_boxes: Tensor,
    scores: Tensor,
    classes: Tensor,
    geometry: Tensor,
    rows: int,
    real: Tensor | None = None,
    columns: Mapping[str, Tensor] | None = None,
) -> dict[str, Tensor]:
    """The detector's outputs by name, padded to `rows`, with the (B, n, 4) boxes mapped back to the original image.

    `real` marks the rows that are detections, if not all are. They come first. `columns` are (B, n, ...).
    """
    size, scale, offset = (
        pair.repeat(1, 2)[:, None] for pair in (geometry[:, :2].flip(1), geometry[:, 2:4], geometry[:, 4:])
    )
    boxes = torch.minimum(((canvas_boxes - offset) / scale).clamp(min=0), size)
    scores = scores.where((canvas_boxes.abs() < math.inf).all(2), math.nan)  # the clip would hide it

    def padded(values: Tensor, padding: int = 0) -> Tensor:
        if real is not None:
            values = values.masked_fill(~_across(real, values), padding)
        further_axes = [0, 0] * (values.ndim - 2)
        return nn.functional.pad(values, (*further_axes, 0, rows - values.shape[1]), value=padding)

    count = (torch.ones_like(scores) if real is None else real).sum(1, keepdim=True)
    outputs = {
        "BOXES": padded(boxes),
        "SCORES": padded(scores),
        "CLASSES": padded(classes, -1).int(),
        "COUNT": count.int(),
    }
    return outputs | {name.upper(): padded(values) for name, values in (columns or {}).items()}


def example_size(card: Card) -> tuple[int, int]:
    """Where height and width are free, they differ here, or the export would take them to be equal always."""
    oblong = [shape for shape in card.shapes_hw if shape[0] != shape[1]]
    return _fixed_size(card) or (oblong[0] if oblong else _EXAMPLE_HW)


def _fixed_size(card: Card) -> tuple[int, int] | None:
    return None if card.shapes_hw or card.crops_padding else card.preprocessing.canvas_hw


def without_stack_traces() -> AbstractContextManager[object]:
    """A trace for each node takes time, and would store this machine's paths."""
    return mock.patch("torch.fx.config.do_not_emit_stack_traces", True)


def export_program(detector: nn.Module, card: Card, stride: int | None = None) -> torch.export.ExportedProgram:
    """With a free batch size, and a free height and width unless every image has the same.

    With `stride`, those are multiples of it, which keeps the size of each feature map a simple formula.
    """
    height, width = example_size(card)
    dtype = getattr(torch, DTYPES[card.precision])
    # A batch of one would be taken for a fixed size.
    example = (torch.zeros(2, 3, height, width, dtype=dtype), torch.tensor([[height, width, 1.0, 1, 0, 0]] * 2))
    free = torch.export.Dim.DYNAMIC
    pixel_axes: dict[int, Any] = dict.fromkeys([0] if _fixed_size(card) else [0, 2, 3], free)
    if stride:
        pixel_axes |= {2: stride * torch.export.Dim("lines", min=2), 3: stride * torch.export.Dim("columns", min=2)}
    with torch.no_grad(), without_stack_traces():
        return torch.export.export(
            detector,
            example,
            dynamic_shapes=(pixel_axes, {0: free}),
            prefer_deferred_runtime_asserts_over_guards=bool(stride),
        )
