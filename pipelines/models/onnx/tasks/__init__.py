"""The server's side of each task: from a model's own rows to the task's tensors, in the picture's pixels.

Each is written once, with PyTorch's methods. The compiled engine runs it on tensors, and `symbols` turns it into ONNX
nodes. No shape depends on a value, and nothing waits for the host, which a CUDA graph needs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

Values = Any  # a float32 `torch.Tensor` or `Symbol`, with the images along its first axis

EXTRAS, PROTOTYPES = "EXTRAS", "PROTOTYPES"  # the names of `Chosen.extras` and `Chosen.prototypes` in a graph


class Functions(Protocol):
    """What is no method of the values."""

    def arange(self, count: int) -> Values: ...

    def cat(self, parts: Sequence[Values], axis: int) -> Values: ...

    def cast(self, values: Values, dtype: str) -> Values: ...

    def length(self, values: Values, axis: int) -> Values:
        """As a scalar, for an axis whose length is known only at run time."""

    def rows_at(self, values: Values, indices: Values) -> Values:
        """The rows of (B, n, columns) that the (B, k) whole numbers name."""


@dataclass(frozen=True)
class Chosen:
    """A batch's detections, in `max_detections` rows. Those of padding have a score of 0."""

    boxes: Values  # (B, n, 4) in the picture
    scores: Values  # (B, n)
    extras: Values  # (B, n, k): what the model's rows hold beside a box, a score and a class
    geometry: Values  # (B, 6), the GEOMETRY tensor
    prototypes: Values = None  # (B, k, height, width), of masks

    def along(self, axis: str) -> tuple[Values, Values, Values]:
        """For `x` or `y`: the picture's side, and the scale and offset that put it on the canvas. Each is (B, 1)."""
        side, scale, offset = (self.geometry[..., at : at + 1] for at in {"x": (1, 2, 4), "y": (0, 3, 5)}[axis])
        return side, scale, offset


Outputs = Mapping[str, Values]
