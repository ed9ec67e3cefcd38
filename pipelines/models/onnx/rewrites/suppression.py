"""NMS for a whole batch at once, with the same result as ONNX's operator.

On a GPU, ONNX Runtime's operator takes one image after another and waits for the GPU twice for each. Here the best
candidates of all images are compared as one matrix. Only an image that this does not settle goes to the operator.
"""

import math

import onnx

from dalidet.pipelines.models.onnx.writer import FLOAT, Value, Writer

# The values of the wrapper's NMS that are replaced: the operator's rows, and the zeros on which they are marked.
SELECTED, UNMARKED = "dalidet/nms/selected", "dalidet/nms/unmarked"

_MOST_CONTENDERS = 1024
_ROUNDS = 10  # YOLOv8n needs at most 9 on 200 COCO images


def contenders_for(canvas_hw: tuple[int, int]) -> int:
    """How many candidates are compared. Their matrix then fits into the memory of a small YOLO's first layer."""
    return min(32 * max(1, math.isqrt(2 * math.prod(canvas_hw)) // 32), _MOST_CONTENDERS)


def write_with_batched_nms(op: Writer, nodes: list[onnx.NodeProto], contenders: int) -> None:
    """Appends `nodes`, which are in an order that runs, with the wrapper's NMS replaced if they have it."""
    marks = ""
    for node in nodes:
        if node.output[0].endswith(SELECTED):
            marks, is_open = _mark_best(op, *node.input, count=contenders)
            _select_in_open_images(op, node, is_open)
        elif node.output[0].endswith(UNMARKED):
            op("Add", op(node.op_type, *node.input), marks, name=node.output[0])
        else:
            op.nodes.append(node)


def _mark_best(
    op: Writer, boxes: Value, scores: Value, limit: Value, iou: Value, min_score: Value, *, count: int
) -> tuple[Value, Value]:
    """From the operator's inputs to (B, n) marks, 1 for what it keeps, and (B,) flags of the images left unmarked."""
    scores = op("Reshape", scores, [0, -1])
    scores = op("Pad", op("Where", op("Greater", scores, min_score), scores, 0.0), [0, 0, 0, count])
    best = op.top_indices(scores, count)
    best_scores = op.rows_at(scores, best)
    precedes = _precedes(op, best_scores, best)
    overlaps = _overlaps(op, op.rows_at(op("Pad", boxes, [0, 0, 0, 0, count, 0]), best, [4]))
    covers = op("Where", op("Greater", overlaps, iou), precedes, 0.0)

    # The last score is 0 if no candidate was left out. Otherwise some that equal it may have been, so none counts.
    best_scores = _as_column(op, best_scores)
    last_score = op.cut(best_scores, count - 1, count, axis=1)
    kept = earlier = counts = op("Cast", op("Greater", best_scores, last_score), to=FLOAT)
    for _ in range(_ROUNDS):  # once a round changes nothing, this is what greedy NMS keeps
        earlier, kept = kept, op("Relu", op("Sub", counts, op("MatMul", covers, kept)))

    limit = op("Cast", limit, to=FLOAT)
    still_changes = op("Greater", op.reduced("ReduceSum", op("Abs", op("Sub", kept, earlier)), [1, 2]), 0.0)
    needs_more = op("And", op("Less", op.reduced("ReduceSum", kept, [1, 2]), limit), op("Greater", last_score, 0.0))
    is_open = op("Or", still_changes, needs_more)
    is_within_limit = op("Less", op("MatMul", precedes, kept), limit)
    kept = op("Reshape", op("Where", op("And", is_within_limit, op("Not", is_open)), kept, 0.0), [0, -1])
    marks = op("ScatterElements", op("Mul", scores, 0.0), best, kept, axis=1)
    return op.cut(marks, 0, -count, axis=1), op("Reshape", is_open, [-1])


def _precedes(op: Writer, scores: Value, places: Value) -> Value:
    """(B, k, k): 1 where the column's candidate is better than the row's. Of equal scores, the earlier is better."""
    scores, places, one, step = (
        op("Cast", values, to=onnx.TensorProto.DOUBLE) for values in (scores, places, 1.0, 2.0**-50)
    )
    ranks = op("Mul", scores, op("Sub", one, op("Mul", places, step)))  # less than float32's last digit is taken off
    return op("Cast", op("Greater", _as_row(op, ranks), _as_column(op, ranks)), to=FLOAT)


def _overlaps(op: Writer, boxes: Value) -> Value:
    """(B, k, k): the IoU of each pair, by the operator's own arithmetic. Where they are apart it is not positive."""
    shared_sides, own_sides = [], []
    for axis in (0, 1):
        ends = [op.cut(boxes, column, column + 1, axis=2) for column in (axis, axis + 2)]
        low, high = op("Min", *ends), op("Max", *ends)
        own_sides.append(op("Sub", high, low))
        shared_sides.append(op("Sub", op("Min", high, _as_row(op, high)), op("Max", low, _as_row(op, low))))
    shared, areas = op("Mul", op("Relu", shared_sides[0]), shared_sides[1]), op("Mul", *own_sides)
    return op("Div", shared, op("Sub", op("Add", areas, _as_row(op, areas)), shared))


def _select_in_open_images(op: Writer, operator: onnx.NodeProto, is_open: Value) -> None:
    """Runs the operator on those images, usually none. Its rows then name each by its place in the whole batch."""
    boxes, scores, *settings = operator.input
    images = op("Reshape", op("NonZero", is_open), [-1])
    rows = op("NonMaxSuppression", op("Gather", boxes, images), op("Gather", scores, images), *settings)
    places = op("Gather", images, op.pick(rows, [0], axis=1))
    op("Concat", places, op.pick(rows, [1, 2], axis=1), axis=1, name=operator.output[0])


def _as_column(op: Writer, values: Value) -> Value:
    return op("Reshape", values, [0, -1, 1])


def _as_row(op: Writer, values: Value) -> Value:
    return op("Reshape", values, [0, 1, -1])
