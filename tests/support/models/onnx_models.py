"""Small ONNX detectors with the outputs and metadata of real exports, and what they should answer, in NumPy."""

import warnings
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn

from tests.support.models.detectors import CLASS_NAMES

CANVAS_HW = (64, 96)
NAMES = {"names": list(CLASS_NAMES.values())}
PLAIN = NAMES | {"head": "boxes"}
USUAL = {"names": str(CLASS_NAMES), "imgsz": str(list(CANVAS_HW))}
OLD_RT_DETR = USUAL | {"author": "Ultralytics", "description": "Ultralytics rtdetr-l model trained on coco.yaml"}
PAIRS = {"detr": ["dets", "labels"], "softmax": ["logits", "pred_boxes"]}
# By the form of the outputs: how the file is exported, and its recipe.
CASES = {
    "raw": ({"opset": 12}, {}),
    "objectness": ({"batch": 1, "opset": 11}, {}),
    "end_to_end": ({"batch": 3, "opset": 20}, {}),
    "yolox": ({"batch": 1, "opset": 11, "metadata": {}}, {"onnx": NAMES}),
    "rt_detr": ({"metadata": OLD_RT_DETR}, {}),
    "detr": ({"batch": 1}, {"onnx": NAMES}),
    "softmax": ({}, {"onnx": NAMES | {"head": "detr", "activation": "softmax"}}),
    "val": ({}, {"onnx": {"val": True}}),
    "sized": ({}, {"resize": "stretch", "onnx": PLAIN | {"size_input": "sizes"}}),
    "torchvision": ({"batch": 1}, {"resize": "letterbox", "onnx": PLAIN}),
    "tensorflow": ({}, {"resize": "stretch", "onnx": PLAIN | {"count": "count", "box_format": "xyxy_normalized"}}),
}


class Grid(nn.Module):
    """One box and five class scores for each cell of 8 x 8 pixels. `form` is how they are handed out."""

    def __init__(self, form):
        super().__init__()
        torch.manual_seed(0)
        self.form = form
        self.cells = nn.Conv2d(3, 10, 8, stride=8)
        self.cells.weight.data = 0.05 * torch.randn(10, 3, 1, 1) + 0.02 * torch.randn(10, 3, 8, 8)
        ys, xs = torch.meshgrid(*(torch.arange(4.0, side, 8) for side in CANVAS_HW), indexing="ij")
        self.register_buffer("centres", torch.stack([xs.flatten(), ys.flatten()]))

    def forward(self, images, sizes=None):
        if self.form == "tensorflow":
            images = images.permute(0, 3, 1, 2).float() / 255
        if self.form == "yolox":
            grids = [nn.functional.avg_pool2d(self.cells(images / 255 - 0.4), side) for side in (1, 2, 4)]
            rows = torch.cat([grid.flatten(2) for grid in grids], 2).transpose(1, 2)
            return torch.cat([rows[..., :2].tanh(), 2.2 + rows[..., 2:4].tanh() / 5, rows[..., 4:].sigmoid()], 2)
        logits = self.cells((images / 4 if self.form in PAIRS else images) - 0.4).flatten(2)
        features = logits.sigmoid()
        centres, extents, by_class = self.centres + 8 * features[:, :2], 30 + 20 * features[:, 2:4], features[:, 5:]
        queries = torch.cat([centres, extents], 1).transpose(1, 2) / torch.tensor(CANVAS_HW[::-1] * 2)
        if self.form == "rt_detr":
            return torch.cat([queries, by_class.transpose(1, 2)], 2)
        if self.form in PAIRS:
            return (queries, logits[:, 4:].transpose(1, 2))[:: 1 if self.form == "detr" else -1]
        if self.form in ("raw", "val"):
            return torch.cat([centres, extents, by_class], 1)
        if self.form == "objectness":
            return torch.cat([centres, extents, features[:, 4:]], 1).transpose(1, 2)
        boxes = torch.cat([centres - extents / 2, centres + extents / 2], 1).transpose(1, 2)
        scores, classes = by_class.max(1)
        if self.form == "end_to_end":
            return torch.cat([boxes, scores[..., None], classes[..., None].float()], 2)
        if self.form == "torchvision":  # one image, and as many rows as it has objects
            keep = scores[0] > 0.8
            return boxes[0][keep], scores[0][keep], classes[0][keep]
        boxes = boxes / torch.tensor(CANVAS_HW[::-1] * 2)
        if self.form == "tensorflow":
            return boxes, scores, classes.float(), torch.full_like(scores[:, 0], 30)
        return boxes * sizes.repeat(1, 2)[:, None], scores, classes


def save_onnx(path, form, *, batch=None, opset=17, metadata=None, model=None, canvas_hw=CANVAS_HW):
    pixels = torch.zeros(batch or 2, 3, *canvas_hw)
    inputs = {"images": pixels.permute(0, 2, 3, 1).byte() if form == "tensorflow" else pixels}
    if form == "sized":
        inputs["sizes"] = torch.ones(batch or 2, 2, dtype=torch.int64)
    yolo = form in ("raw", "objectness", "end_to_end", "yolox", "rt_detr", "val")
    outputs = (
        ["output0"] if yolo else PAIRS.get(form, ["boxes", "scores", "labels", *["count"] * (form == "tensorflow")])
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # this older exporter is the one that Ultralytics uses
        torch.onnx.export(
            model or Grid(form),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes=None if batch else {name: {0: "batch"} for name in (*inputs, *outputs)},
            opset_version=opset,
            dynamo=False,
        )
    exported = onnx.load(path)
    usual = USUAL if yolo else {}
    onnx.helper.set_model_props(exported, usual if metadata is None else metadata)
    onnx.save(exported, path)
    return path


def opencv_resize(image, height, width):
    """INTER_LINEAR: two taps along each axis, whatever the scale."""
    pixels = np.asarray(image, float)
    for axis, size in enumerate((height, width)):
        at = ((np.arange(size) + 0.5) * pixels.shape[axis] / size - 0.5).clip(0, pixels.shape[axis] - 1)
        share = (at % 1).reshape(-1, *[1] * (2 - axis))
        pixels = (
            pixels.take(np.floor(at).astype(int), axis) * (1 - share)
            + pixels.take(np.ceil(at).astype(int), axis) * share
        )
    return pixels


def yolo_letterbox(image):
    """CHW pixels from 0 to 1, and the padding to the left and on top."""
    ratio = min(CANVAS_HW[0] / image.height, CANVAS_HW[1] / image.width)
    height, width = round(image.height * ratio), round(image.width * ratio)
    spare_y, spare_x = (CANVAS_HW[0] - height) / 2, (CANVAS_HW[1] - width) / 2
    pads = [(round(spare - 0.1), round(spare + 0.1)) for spare in (spare_y, spare_x)]
    canvas = np.pad(opencv_resize(image, height, width), [*pads, (0, 0)], constant_values=114)
    return canvas.transpose(2, 0, 1) / 255, (pads[1][0], pads[0][0])


def by_transformers(form, boxes, logits):
    """The last logit has no name: it is RF-DETR's spare one, or DETR's for no object."""
    import transformers

    processor = transformers.RTDetrImageProcessor() if form == "detr" else transformers.DetrImageProcessor()
    logits = logits[:, :-1] if form == "detr" else logits
    outputs = SimpleNamespace(logits=torch.tensor(logits)[None], pred_boxes=torch.tensor(boxes)[None])
    [found] = processor.post_process_object_detection(outputs, threshold=0, target_sizes=[CANVAS_HW])
    return [found[name].numpy() for name in ("boxes", "scores", "labels")]


def expected_detections(path, form, pixels, geometry):
    from torchvision.ops import batched_nms, box_convert

    session = onnxruntime.InferenceSession(path)
    batch = session.get_inputs()[0].shape[0]
    images = np.repeat(pixels[None], batch if isinstance(batch, int) else 1, 0)
    feed = {"images": images.transpose(0, 2, 3, 1).round().astype(np.uint8) if form == "tensorflow" else images}
    if form == "sized":
        feed["sizes"] = np.array([CANVAS_HW[::-1]] * len(images))
    outputs = [output if form == "torchvision" else output[0] for output in session.run(None, feed)]
    if form == "yolox":
        cells = [(x, y, step) for step in (8, 16, 32) for y, x in np.ndindex(*np.floor_divide(CANVAS_HW, step))]
        for row, (x, y, step) in zip(outputs[0], cells, strict=True):
            row[:4] = step * np.array([x + row[0], y + row[1], *np.exp(row[2:4])])
    if form in PAIRS:
        outputs = by_transformers(form, *outputs[:: 1 if form == "detr" else -1])
    elif form == "rt_detr":
        boxes = box_convert(torch.tensor(outputs[0][:, :4]), "cxcywh", "xyxy").numpy() * (CANVAS_HW[::-1] * 2)
        outputs = boxes, outputs[0][:, 4:].max(1), outputs[0][:, 4:].argmax(1)
    elif form in ("raw", "val", "objectness", "yolox"):
        rows = torch.tensor(outputs[0].T if form in ("raw", "val") else outputs[0])
        scores, classes = (rows[:, 4:] if form in ("raw", "val") else rows[:, 4:5] * rows[:, 5:]).max(1)
        boxes = box_convert(rows[:, :4], "cxcywh", "xyxy")
        if form == "val":
            boxes, scores, classes = boxes.repeat_interleave(5, 0), rows[:, 4:].flatten(), torch.arange(5).repeat(96)
        keep = batched_nms(boxes, scores, classes, 0.7)
        assert len(batched_nms(boxes, scores, classes * 0, 0.7)) < len(keep) < len(boxes)
        outputs = [values[keep[:300]].numpy() for values in (boxes, scores, classes)]
    elif form == "end_to_end":
        outputs = outputs[0][:, :4], outputs[0][:, 4], outputs[0][:, 5]
    elif form == "tensorflow":
        outputs = outputs[0][:30] * (CANVAS_HW[::-1] * 2), outputs[1][:30], outputs[2][:30]
    boxes, scores, classes = (values[np.argsort(-outputs[1])] for values in outputs)
    boxes = (boxes - np.tile(geometry[4:], 2)) / np.tile(geometry[2:4], 2)
    return boxes.clip(0, np.tile(geometry[1::-1], 2)), scores, classes


class BrightBox(nn.Module):
    """A real, if simple, detector: its first row is the box around all that is white, as the first class."""

    def __init__(self, score=0.9):
        super().__init__()
        self.score = score

    def forward(self, images):
        is_white = (images.mean(1) > 0.7).float()
        starts, ends = [], []
        for along, side in ((is_white.amax(1), CANVAS_HW[1]), (is_white.amax(2), CANVAS_HW[0])):
            starts.append(side - (along * torch.arange(side, 0, -1.0)).amax(1))
            ends.append((along * torch.arange(1.0, side + 1)).amax(1))
        score = self.score * is_white.amax((1, 2))
        row = torch.stack([*map(torch.minimum, starts, ends), *ends, score, 0 * score], 1)
        return row[:, None] * torch.eye(8)[:, :1]
