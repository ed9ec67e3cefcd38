"""A detector of red, green and blue rectangles, in the forms that exporters write. It must find what is drawn."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from PIL import Image, ImageDraw
from torch import nn
from torchvision.ops import box_convert

CANVAS_HW = (96, 128)
NAMES = ["red", "green", "blue"]
RED, BLUE = (16, 24, 64, 56), (96, 16, 120, 80)
SIZE = torch.tensor(CANVAS_HW[::-1] * 2)
FAINT = torch.rand(48, 3, generator=torch.Generator().manual_seed(0)) / 2000
MEAN, STD = (torch.tensor(values)[:, None, None] for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))


def two_rectangles():
    image = Image.new("RGB", CANVAS_HW[::-1], "grey")
    for (left, top, right, bottom), colour in ((RED, "red"), (BLUE, "blue")):
        ImageDraw.Draw(image).rectangle((left, top, right - 1, bottom - 1), colour)
    return image


def rectangles(image):
    """For (3, H, W) RGB from 0 to 1: the corners around each pure colour, and 1 where there is any of it."""
    pure = ((image > 0.95) & (image.sum(0) < 1.1)).float()
    ends = []
    for seen, side in ((pure.amax(1), CANVAS_HW[1]), (pure.amax(2), CANVAS_HW[0])):
        places = torch.arange(float(side))
        ends.append((side - (seen * (side - places)).amax(1), (seen * (places + 1)).amax(1)))
    present = pure.amax((1, 2))
    corners = torch.stack([ends[0][0], ends[1][0], ends[0][1], ends[1][1]], 1)
    return corners * present[:, None] + (1 - present[:, None]) * torch.tensor([40.0, 40, 50, 50]), present


def before_nms(image):
    """(60, 4) corners and (60, 3) probabilities: each rectangle four times, and a faint box in each cell."""
    corners, present = rectangles(image)
    cells = torch.tensor([[x, y, x + 16.0, y + 16] for y in range(0, 96, 16) for x in range(0, 128, 16)])
    scores = [torch.eye(3) * present * (0.9 - copy / 10) + 1e-4 for copy in range(4)]
    boxes = torch.cat([*(corners + copy / 4 for copy in range(4)), cells])
    return boxes, torch.cat([*scores, FAINT])


def best_class(image):
    boxes, by_class = before_nms(image)
    scores, classes = by_class.max(1, keepdim=True)
    return boxes, scores, classes.float()


def chosen(image):
    """As many rows as there are rectangles, which in the build's photos is none."""
    corners, present = rectangles(image)
    classes = present.nonzero()
    return corners[classes[:, 0]], 0.9 + 0 * classes, classes.float()


def distributions(image, strides, offset):
    """For each stride: (1, cells, 3) probabilities, and (1, cells, 32) logits of each side's distance."""
    corners, present = rectangles(image)
    for stride in strides:
        lines, columns = (range(math.ceil(side / stride)) for side in CANVAS_HW)
        points = torch.tensor([[x + offset, y + offset] for y in lines for x in columns])[:, None]
        distances = torch.cat([points - corners[:, :2] / stride, corners[:, 2:] / stride - points], 2)
        inside = ((distances.amin(2) > 0) & (distances.amax(2) < 7)).float() * present
        own = (distances * inside[..., None]).sum(1).clamp(0, 7) + 1 - inside.amax(1, keepdim=True)
        shares = (1 - (own[..., None] - torch.arange(8.0)).abs()).clamp(min=1e-9)
        yield (0.9 * inside + 1e-4)[None], shares.log().flatten(1)[None]


def centres(corners):
    return box_convert(corners, "xyxy", "cxcywh")


def rows(*columns):
    return torch.cat(columns, 1)[None]


def batched(*outputs):
    return tuple(output[None] for output in outputs)


def yolo(image, scale=1):
    boxes, by_class = before_nms(image)
    return rows(centres(boxes) / scale, by_class)


def one_class_yolov7(image):
    boxes, by_class = before_nms(image)
    return rows(centres(boxes), by_class[:, :1], 0.5 + by_class[:, 1:2] / 20)


def ssd(image):
    boxes, by_class = before_nms(image)
    return batched(torch.cat([1 - by_class.sum(1, keepdim=True), by_class], 1), boxes / SIZE)


def mmdeploy(image):
    boxes, scores, classes = chosen(image)
    return rows(boxes, scores), classes.long().T


def paddle(image, size, scale):
    boxes, scores, classes = chosen(image)
    boxes = torch.minimum(boxes / scale.flip(1).repeat(1, 2), size.flip(1).repeat(1, 2))
    return torch.cat([classes, scores, boxes], 1), (scores > 0).sum(0).int()


def flat(order):
    def run(image):
        boxes, scores, classes = chosen(image)
        return torch.cat([0 * scores, boxes, *(classes, scores)[::order]], 1)

    return run


def tensorflow(image):
    """Five rows, of which those after the count hold rubbish."""
    boxes, scores, classes = chosen(image)
    count = (scores > 0).sum().float()
    boxes, scores, classes = (torch.cat([one, torch.ones(5, one.shape[1])])[:5] for one in (boxes, scores, classes))
    return batched((boxes / SIZE)[:, [1, 0, 3, 2]], classes[:, 0] + 1, scores[:, 0], count)


def torchvision(image):
    boxes, scores, classes = chosen(image)
    return boxes, classes[:, 0].long() + 1, scores[:, 0]


def d_fine(image, size):
    corners, present = rectangles(image)
    return batched(torch.arange(3) + 0 * present.long(), corners / SIZE * size.repeat(1, 2), 0.9 * present + 1e-4)


def transformers(image, mask=None):
    """Softmax logits with a last one for no object, of three queries that may find something and five that do not."""
    corners, present = rectangles(image if mask is None else image * mask.amin())
    by_class = torch.cat([torch.eye(3) * present * 0.9, torch.zeros(5, 3)]) + 1e-4
    logits = torch.cat([by_class, 1 - by_class.sum(1, keepdim=True)], 1).log() + 3
    return batched(logits, centres(torch.cat([corners, corners, corners[:2]])) / SIZE)


def picodet(image):
    scores, distances = zip(*distributions(image, (8, 16, 32, 64), 0.5), strict=True)
    return *scores, *distances


def nanodet(strides, offset):
    return lambda image: torch.cat([torch.cat(pair, 2) for pair in distributions(image, strides, offset)], 1)


def imagenet(pixels):
    return pixels[0] * STD + MEAN


def grey(pixels):
    """Pure red and pure blue, known by their luma."""
    luma = pixels[0, 0]
    return torch.stack([(luma - level).abs() < 0.004 for level in (0.299, 0.587, 0.114)]).float()


@dataclass
class Form:
    """`run` takes the (3, H, W) RGB that `as_rgb` makes of the first input, and the further inputs."""

    run: Callable
    outputs: str = "output"
    recipe: dict = field(default_factory=dict)
    names: list | dict = field(default_factory=lambda: NAMES)
    inputs: dict = field(default_factory=lambda: {"images": torch.zeros(1, 3, *CANVAS_HW)})
    as_rgb: Callable = lambda pixels: pixels[0]
    free_axes: dict | None = None
    class_ids: tuple = (0, 2)  # of the two rectangles


PIXELS, PAIR = torch.zeros(1, 3, *CANVAS_HW), torch.ones(1, 2)
LETTERBOX, FROM_1 = {"resize": "letterbox"}, {"names": dict(enumerate(NAMES, 1)), "class_ids": (1, 3)}
TENSORFLOW = FROM_1 | {
    "inputs": {"input_tensor": PIXELS.permute(0, 2, 3, 1).byte()},
    "as_rgb": lambda pixels: pixels[0].permute(2, 0, 1).float() / 255,
}
FORMS = {
    "transposed YOLOv8": Form(yolo),
    "grey YOLOv8": Form(lambda image: yolo(image).transpose(1, 2), inputs={"images": PIXELS[:, :1]}, as_rgb=grey),
    "normalised YOLOv8": Form(lambda image: yolo(image, SIZE).transpose(1, 2)),
    "one-class YOLOv7": Form(one_class_yolov7, names=["red"], class_ids=(0,)),
    "YOLOv7 end2end": Form(flat(1)),
    "DeepStream": Form(lambda image: rows(*best_class(image))),
    "one-class DeepStream": Form(
        lambda image: rows(*best_class(image * torch.eye(3)[0, :, None, None])[:2], torch.zeros(60, 1)),
        names=["red"],
        class_ids=(0,),
    ),
    "older DeepStream": Form(
        lambda image: batched(centres(best_class(image)[0]), *best_class(image)[1:]), "boxes scores classes"
    ),
    "YOLO-NAS": Form(lambda image: batched(*before_nms(image)), "a b", LETTERBOX),
    "YOLO-NAS flat": Form(flat(-1), "graph2_flat_predictions", LETTERBOX),
    "scores by class first": Form(
        lambda image: batched(before_nms(image)[0], before_nms(image)[1].T), "a b", LETTERBOX
    ),
    "Darknet": Form(
        lambda image: batched(before_nms(image)[0][:, None] / SIZE, before_nms(image)[1]), "boxes confs", LETTERBOX
    ),
    "SSD": Form(ssd, "scores boxes", LETTERBOX),
    "SSD with a named background": Form(ssd, "scores boxes", LETTERBOX, ["background", *NAMES], class_ids=(1, 3)),
    "MMDeploy": Form(mmdeploy, "dets labels", LETTERBOX),
    "Paddle": Form(paddle, "rows count", inputs={"image": PIXELS, "im_shape": PAIR, "scale_factor": PAIR + 1}),
    "TensorFlow": Form(tensorflow, "detection_boxes detection_classes detection_scores num_detections", **TENSORFLOW),
    "TensorFlow without names": Form(tensorflow, "a b c d", LETTERBOX, **TENSORFLOW),
    "torchvision": Form(torchvision, "a b c", inputs={"images": PIXELS[0]}, as_rgb=lambda x: x, **FROM_1),
    "D-FINE": Form(d_fine, "labels boxes scores", inputs={"images": PIXELS, "orig_target_sizes": PAIR.long()}),
    "pixel_mask": Form(
        transformers,
        "logits pred_boxes",
        inputs={"pixel_values": PIXELS, "pixel_mask": torch.ones(1, 64, 64, dtype=torch.int64)},
        as_rgb=imagenet,
    ),
    "free channel axis": Form(
        transformers,
        "logits pred_boxes",
        {"canvas": CANVAS_HW},
        inputs={"pixel_values": PIXELS},
        as_rgb=imagenet,
        free_axes={"pixel_values": dict(enumerate(["batch_size", "num_channels", "height", "width"]))},
    ),
    "PicoDet": Form(picodet, "a b c d e f g h", as_rgb=imagenet),
    "NanoDet": Form(nanodet((8, 16, 32), 0.5), as_rgb=lambda pixels: imagenet(pixels.flip(1))),
    "NanoDet-Plus": Form(nanodet((8, 16, 32, 64), 0.0), as_rgb=lambda pixels: imagenet(pixels.flip(1))),
}


class Exported(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form = form

    def forward(self, pixels, *further):
        return self.form.run(self.form.as_rgb(pixels), *further)


def save_form(path, form, opset=13):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the older exporter, which wrote most published files
        torch.onnx.export(
            Exported(form),
            tuple(form.inputs.values()),
            path,
            input_names=list(form.inputs),
            output_names=form.outputs.split(),
            dynamic_axes=form.free_axes,
            opset_version=opset,
            dynamo=False,
        )
    return str(path)
