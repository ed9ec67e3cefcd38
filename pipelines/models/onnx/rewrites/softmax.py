"""Spells out the Softmax of YOLO's box head for a CPU, where ONNX Runtime spends a seventh of YOLOv8n's time on it.

Its kernel takes one row at a time, and this Softmax has 33,600 rows of 16 values, which it must first transpose.
"""

import onnx

from dalidet.pipelines.models.onnx.session import opset_of
from dalidet.pipelines.models.onnx.writer import Writer

_ONE_AXIS_FROM_OPSET = 13  # before it, a Softmax spans every axis from its own on


def spell_out_softmax(model: onnx.ModelProto) -> bool:
    """Changes each Softmax that follows a Transpose and does not run along the last axis. False if there is none."""
    if (opset := opset_of(model)) < _ONE_AXIS_FROM_OPSET:
        return False
    nodes, count = model.graph.node, len(model.graph.node)
    ranks = {one.output[0]: len(one.attribute[0].ints) for one in nodes if one.op_type == "Transpose" and one.attribute}
    for index, node in reversed(list(enumerate(nodes))):
        if node.op_type != "Softmax" or not node.attribute or not (rank := ranks.get(node.input[0])):
            continue
        if (axis := node.attribute[0].i % rank) == rank - 1:
            continue
        op, [logits], [result] = Writer(opset, f"{node.output[0]}/softmax/"), node.input, node.output
        powers = op("Exp", op("Sub", logits, op.reduced("ReduceMax", logits, [axis])))
        op("Div", powers, op.reduced("ReduceSum", powers, [axis]), name=result)
        del nodes[index]
        for step in reversed(op.nodes):
            nodes.insert(index, step)
    return len(nodes) > count
