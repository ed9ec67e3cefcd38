"""The name, type and shape of every tensor between the steps. Shapes leave out the batch axis."""

from dataclasses import dataclass

from dalidet.card import Card

RELAYED_SIZE = "RELAYED_SIZE"  # SIZE again, which makes the next step wait for this one


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str  # Triton's name for it, such as FP32
    dims: tuple[int, ...]


def file_bytes(name: str) -> Tensor:
    return Tensor(name, "UINT8", (-1,))


def tensors_of(card: Card) -> dict[str, Tensor]:
    detections, boxes = card.max_detections, card.limits.max_boxes
    tensors = [
        file_bytes("IMAGE"),
        file_bytes("LABELS"),
        file_bytes("IMAGE_FILE"),  # as admitted
        file_bytes("LABELS_FILE"),
        Tensor("SIZE", "INT32", (2,)),  # upright height and width
        Tensor(RELAYED_SIZE, "INT32", (2,)),
        Tensor("PIXELS", card.precision.upper(), (3, *(card.preprocessing.canvas_hw or (-1, -1)))),
        Tensor("GEOMETRY", "FP32", (6,)),
        Tensor("ROWS", "FP32", (boxes, 5)),
        Tensor("TARGETS", "FP32", (boxes, 5)),
        Tensor("CANVAS_TARGETS", "FP32", (boxes, 5)),
        Tensor("TARGET_COUNT", "INT32", (1,)),
        Tensor("BOXES", "FP32", (detections, 4)),
        Tensor("SCORES", "FP32", (detections,)),
        Tensor("CLASSES", "INT32", (detections,)),
        Tensor("COUNT", "INT32", (1,)),
    ]
    return {tensor.name: tensor for tensor in tensors}


DETECTOR_INPUTS = ("PIXELS", "GEOMETRY")
DETECTOR_OUTPUTS = ("BOXES", "SCORES", "CLASSES", "COUNT")
