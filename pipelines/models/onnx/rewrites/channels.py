"""Takes the Split and Concat of channels out of a YOLO for a CPU, by cutting up the convolutions beside them.

ONNX Runtime runs both on one core, and for each Split it leaves its own layout of channels and returns to it.
The weights are cut by nodes, which it computes once at load.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import onnx

from dalidet.pipelines.models.onnx.order import needed_nodes, read_by
from dalidet.pipelines.models.onnx.session import opset_of
from dalidet.pipelines.models.onnx.writer import FLOAT, Value, Writer

_BLOCK = 16  # channels in a block of that layout
_REPEATING = (b"nearest", b"asymmetric")  # the modes of a Resize that PyTorch writes for a plain upsampling


def cut_convolutions(model: onnx.ModelProto) -> bool:
    """Changes `model` in place. False if it has nothing to cut."""
    try:
        network = _Network(model)
    except onnx.shape_inference.InferenceError:  # ONNX is stricter than its runtime
        return False
    op, nodes = Writer(opset_of(model), "channels/"), list(model.graph.node)
    for node in nodes:
        if not (_write_split(op, node, network) or _write_joined_conv(op, node, network)):
            op.nodes.append(node)
    if len(op.nodes) == len(nodes):
        return False
    needed = needed_nodes(onnx.helper.make_graph(op.nodes, "", [], model.graph.output))
    del model.graph.node[:]
    model.graph.node.extend(needed)
    sizes = {name for node in nodes if node.op_type == "Split" for name in node.input[1:]}
    unused = sizes - {name for node in needed for name in read_by(node)}  # of which the native backend would warn
    for tensor in [tensor for tensor in model.graph.initializer if tensor.name in unused]:
        model.graph.initializer.remove(tensor)
    return True


class _Network:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._makers = {name: node for node in model.graph.node for name in node.output}
        self._readers = Counter(name for node in model.graph.node for name in node.input)
        tensors = {one.name: one.type.tensor_type for one in onnx.shape_inference.infer_shapes(model).graph.value_info}
        self._channels = {
            name: tensor.shape.dim[1].dim_value
            for name, tensor in tensors.items()
            if tensor.elem_type == FLOAT and len(tensor.shape.dim) == 4
        }

    def maker(self, value: Value, operator: str, *, readers: int = 1) -> onnx.NodeProto | None:
        """None if it is another operator, or if more nodes read the value, which would then be computed twice."""
        node = self._makers.get(value)
        return node if node and node.op_type == operator and self._readers[value] == readers else None

    def only_repeats_pixels(self, resize: onnx.NodeProto) -> bool:
        given, [source, *settings] = _attributes(resize), resize.input
        by_scales = len(settings) == 2 and self._channels.get(source) == self._channels[resize.output[0]]
        return by_scales and (given.get("mode"), given.get("coordinate_transformation_mode")) == _REPEATING

    def spans(self, parts: Sequence[Value]) -> Iterator[tuple[Value, tuple[int, int]]] | None:
        """Each with its range of channels among them all. None unless all are float32 maps of whole blocks."""
        counts = [self._channels.get(part, 0) for part in parts]
        if len(counts) < 2 or not all(count and count % _BLOCK == 0 for count in counts):
            return None
        return zip(parts, itertools.pairwise([0, *itertools.accumulate(counts)]), strict=True)


def _write_split(op: Writer, split: onnx.NodeProto, network: _Network) -> bool:
    """Convolution, SiLU and Split become a convolution and SiLU for each part."""
    if split.op_type != "Split" or _attributes(split).get("axis") != 1:
        return False
    if not (product := network.maker(split.input[0], "Mul")) or not (spans := network.spans(split.output)):
        return False
    conv, gate = network.maker(product.input[0], "Conv", readers=2), network.maker(product.input[1], "Sigmoid")
    if not (conv and gate and gate.input[0] == conv.output[0] and _attributes(conv).get("group", 1) == 1):
        return False
    for part, span in spans:
        filters = [op.cut(weights, *span, axis=0) for weights in conv.input[1:] if weights]
        own = conv.input[0], *filters
        sums = _joined(op, conv, own, network) or op("Conv", *own, **_attributes(conv))
        op("Mul", sums, op("Sigmoid", sums), name=part)
    return True


def _write_joined_conv(op: Writer, conv: onnx.NodeProto, network: _Network) -> bool:
    if conv.op_type != "Conv" or not _joined(op, conv, conv.input, network):
        return False
    op.nodes[-1].output[0] = conv.output[0]
    return True


def _joined(op: Writer, conv: onnx.NodeProto, inputs: Sequence[Value], network: _Network) -> Value | None:
    """Concat and a convolution of single pixels become the sum of a convolution of each part. None for any other."""
    pixels, filters, *bias = inputs
    if not _is_pointwise(conv) or not (concat := network.maker(pixels, "Concat")):
        return None
    if _attributes(concat)["axis"] != 1 or not (spans := network.spans(concat.input)):
        return None
    total = ""
    for part, span in spans:
        weights = op.cut(filters, *span, axis=1)
        resize = network.maker(part, "Resize")
        if resize and network.only_repeats_pixels(resize):  # then there are fewer to convolve before it
            term = op("Resize", op("Conv", resize.input[0], weights, *bias), *resize.input[1:], **_attributes(resize))
        else:
            term = op("Conv", part, weights, *bias)
        total, bias = op("Add", term, total) if total else term, []
    return total


def _is_pointwise(conv: onnx.NodeProto) -> bool:
    given = _attributes(conv)
    ones = [*given.get("kernel_shape", [0]), *given.get("strides", []), given.get("group", 1)]
    return set(ones) == {1} and not any(given.get("pads", []))


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
