"""The DALI models: each is a function of its inputs, in the order listed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nvidia.dali import Pipeline, fn, types
from nvidia.dali._utils import dali_trace
from nvidia.dali.data_node import DataNode

from dalidet.card import Card
from dalidet.pipelines import boxes, pixels
from dalidet.pipelines.geometry import place
from dalidet.pipelines.tensors import RELAYED_SIZE, Tensor, tensors_of

_TYPES = {"UINT8": types.UINT8, "INT32": types.INT32, "FP16": types.FLOAT16, "FP32": types.FLOAT}


@dataclass(frozen=True)
class Graph:
    define: Callable[..., Sequence[DataNode]]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    handles_pixels: bool = False


def decode_image(card: Card, image_file: DataNode, size_hw: DataNode) -> Sequence[DataNode]:
    placement = place(size_hw, card.preprocessing)
    image = pixels.decode(image_file, card)
    resized = pixels.resize(image, placement, card.preprocessing)
    return pixels.normalise(resized, card), placement.geometry()


def decode_npy(card: Card, labels_file: DataNode, size_hw: DataNode) -> Sequence[DataNode]:
    return boxes.decode_rows(labels_file, card.limits.max_boxes), size_hw


def prepare_boxes(card: Card, rows: DataNode, size_hw: DataNode) -> Sequence[DataNode]:
    return *boxes.targets_and_count(boxes.to_pixel_corners(rows, size_hw, card.label_format), rows), size_hw


def prepare_canvas_boxes(card: Card, rows: DataNode, geometry: DataNode) -> Sequence[DataNode]:
    corners = boxes.to_pixel_corners(rows, geometry[:2], card.label_format)
    return boxes.targets_and_count(boxes.onto_canvas(corners, geometry), rows)


def graphs_of(card: Card) -> dict[str, Graph]:
    return {
        "decode_image": Graph(decode_image, ("IMAGE_FILE", "SIZE"), ("PIXELS", "GEOMETRY"), handles_pixels=True),
        "decode_npy": Graph(decode_npy, ("LABELS_FILE", "SIZE"), ("ROWS", RELAYED_SIZE)),
        "prepare_boxes": Graph(prepare_boxes, ("ROWS", "SIZE"), ("TARGETS", "TARGET_COUNT", RELAYED_SIZE)),
        "prepare_canvas_boxes": Graph(prepare_canvas_boxes, ("ROWS", "GEOMETRY"), ("CANVAS_TARGETS", "TARGET_COUNT")),
    }


def serialize(graph: Graph, card: Card) -> bytes:
    """The same bytes on every machine, with or without a GPU."""
    tensors = tensors_of(card)
    dali_trace.set_tracing(enabled=False)  # a trace would store this machine's source paths
    pipeline = Pipeline(
        batch_size=card.scheduling.max_batch_size,
        num_threads=1,
        device_id=None,
        seed=0,
        exec_dynamic=False,  # the native backend's executor: this refuses what it could not run
        output_dtype=[_TYPES[tensors[name].dtype] for name in graph.outputs],
        output_ndim=[len(tensors[name].dims) for name in graph.outputs],
    )
    with pipeline:
        pipeline.set_outputs(*graph.define(card, *(source(tensors[name]) for name in graph.inputs)))
    return bytes(pipeline.serialize())


def source(tensor: Tensor) -> DataNode:
    return fn.external_source(name=tensor.name, dtype=_TYPES[tensor.dtype], ndim=len(tensor.dims))
