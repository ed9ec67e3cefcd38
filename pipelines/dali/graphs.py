"""The DALI models: each is a function of its inputs, in the order listed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nvidia.dali import Pipeline, fn, types
from nvidia.dali._utils import dali_trace
from nvidia.dali.data_node import DataNode

from dalidet.builds.card import Card
from dalidet.pipelines.dali import boxes, pixels
from dalidet.pipelines.dali.geometry import Placement, constant, place
from dalidet.pipelines.dali.samples import prepare_sample
from dalidet.pipelines.ensembles.tensors import LABEL_OUTPUTS, RELAYED_SIZE, Tensors, named, sample_tensors

_TYPES = {name: getattr(types, name) for name in ("UINT8", "UINT16", "INT32", "INT64")}
_TYPES |= {"FP16": types.FLOAT16, "FP32": types.FLOAT}


@dataclass(frozen=True)
class DaliGraph:
    define: Callable[..., Sequence[DataNode]]
    inputs: Tensors
    outputs: Tensors
    handles_pixels: bool = False
    borrowed: str = ""  # an input that is read in place, so that whoever feeds it must keep it until the batch ends

    def nodes(self, card: Card) -> Sequence[DataNode]:
        """Its outputs, in the pipeline that is being defined."""
        sources = [
            fn.external_source(
                name=one.name, dtype=_TYPES[one.dtype], ndim=len(one.dims), no_copy=one.name == self.borrowed or None
            )
            for one in self.inputs
        ]
        return self.define(card, *sources)


def decode_image(card: Card, image_file: DataNode, size_hw: DataNode) -> Sequence[DataNode]:
    placement = place(size_hw, card.preprocessing)
    return pixels.onto_canvas(pixels.decode(image_file, card), placement, card), placement.geometry()


def decode_npy(card: Card, labels_file: DataNode, size_hw: DataNode) -> Sequence[DataNode]:
    return boxes.decode_rows(labels_file, card.limits.max_boxes), size_hw


def prepare_boxes(card: Card, rows: DataNode, size_hw: DataNode) -> Sequence[DataNode]:
    return *boxes.targets_and_count(boxes.to_pixel_corners(rows, size_hw, card.label_format), rows), size_hw


def prepare_canvas_boxes(card: Card, rows: DataNode, geometry: DataNode) -> Sequence[DataNode]:
    corners = boxes.to_pixel_corners(rows, geometry[:2], card.label_format)
    return boxes.targets_and_count(boxes.onto_canvas(corners, geometry), rows)


def graphs_of(card: Card) -> dict[str, DaliGraph]:
    wiring: list[tuple[Callable[..., Sequence[DataNode]], Sequence[str], Sequence[str]]] = [
        (decode_image, ("IMAGE_FILE", "SIZE"), ("PIXELS", "GEOMETRY")),
        (decode_npy, ("LABELS_FILE", "SIZE"), ("ROWS", RELAYED_SIZE)),
        (prepare_boxes, ("ROWS", "SIZE"), ("TARGETS", "TARGET_COUNT", RELAYED_SIZE)),
        (prepare_canvas_boxes, ("ROWS", "GEOMETRY"), ("CANVAS_TARGETS", "TARGET_COUNT")),
    ]
    graphs = {
        define.__name__: DaliGraph(define, named(card, *inputs), named(card, *outputs), define is decode_image)
        for define, inputs, outputs in wiring
    }
    return graphs | ({"prepare_sample": sample_graph(card)} if card.sample else {})


def engine_graphs(card: Card) -> dict[str, DaliGraph]:
    """By file name, for an engine that runs them itself. Its pixels are HWC, in the type that the network takes."""
    own = card.model_copy(update={"pixel_precision": None})

    def resized_pixels(_: Card, image_file: DataNode, resized_hw: DataNode) -> Sequence[DataNode]:
        size_hw = fn.cast(resized_hw, dtype=types.FLOAT)
        placement = Placement(size_hw, size_hw, constant([0, 0]))  # without a crop, only the new size is read
        return [pixels.onto_canvas(pixels.decode(image_file, own), placement, own, "HWC")]

    def geometry(_: Card, size_hw: DataNode) -> Sequence[DataNode]:
        return [place(size_hw, card.preprocessing).geometry()]

    def labels(_: Card, labels_file: DataNode, size_hw: DataNode) -> Sequence[DataNode]:
        return prepare_boxes(card, *decode_npy(card, labels_file, size_hw))[:2]

    return {
        "model.dali": DaliGraph(
            resized_pixels,
            named(own, "IMAGE_FILE", "SIZE"),
            named(own, "PIXELS"),
            handles_pixels=True,
            borrowed="IMAGE_FILE",
        ),
        "geometry.dali": DaliGraph(geometry, named(card, "SIZE"), named(card, "GEOMETRY")),
        "labels.dali": DaliGraph(labels, named(card, "LABELS_FILE", "SIZE"), named(card, *LABEL_OUTPUTS)),
    }


def sample_graph(card: Card) -> DaliGraph:
    _, inputs, outputs = sample_tensors(card)
    if card.sample and card.sample.augment:
        inputs += named(card, "SEED")

    def define(card: Card, *sources: DataNode) -> Sequence[DataNode]:
        nodes = prepare_sample(card, {tensor.name: node for tensor, node in zip(inputs, sources, strict=True)})
        return [nodes[tensor.name] for tensor in outputs]

    return DaliGraph(define, inputs, outputs, handles_pixels=True)


def serialize(graph: DaliGraph, card: Card) -> bytes:
    """The same bytes on every machine, with or without a GPU."""
    dali_trace.set_tracing(enabled=False)  # a trace would store this machine's source paths
    pipeline = Pipeline(
        batch_size=card.scheduling.max_batch_size,
        num_threads=1,
        device_id=None,
        seed=0,
        exec_dynamic=False,  # the native backend's executor: this refuses what it could not run
        output_dtype=[_TYPES[tensor.dtype] for tensor in graph.outputs],
        output_ndim=[len(tensor.dims) for tensor in graph.outputs],
    )
    with pipeline:
        pipeline.set_outputs(*graph.nodes(card))
    return bytes(pipeline.serialize())
