"""Small models of each task in Ultralytics' forms, which find an object in each red cell of the canvas."""

import io
import warnings

import numpy as np
import onnx
import torch
from PIL import Image
from torch import nn

from dalidet.client import Detections
from dalidet.pipelines import Recipe, build_repository
from dalidet.tasks.keypoints import Keypoints
from dalidet.tasks.masks import Masks
from dalidet.tasks.oriented import OrientedBoxes, hulls_of
from tests.support.models.yolo_models import ultralytics

SIDE, STRIDE, POINTS = 160, 8, 4
OWN_NAMES = {"masks": "segment", "keypoints": "pose", "oriented": "obb"}


class RedCells(nn.Module):
    """Before NMS, each cell gives its object twice. The shapes follow the picture's green and blue."""

    def __init__(self, task, *, end_to_end=False, values_per_point=3, box_scale=1, any_size=False):
        super().__init__()
        torch.manual_seed(0)
        self.task, self.end_to_end, self.values, self.box_scale = task, end_to_end, values_per_point, box_scale
        self.any_size = any_size
        self.cells, self.prototypes = nn.Conv2d(3, 32, STRIDE, STRIDE), nn.Conv2d(3, 8, 4, 4)
        centres = torch.arange(STRIDE / 2, SIDE, STRIDE)
        self.register_buffer("centres", torch.stack(torch.meshgrid(centres, centres, indexing="xy")).flatten(1)[None])
        self.register_buffer("waves", torch.randn(1, 8, SIDE // 4, SIDE // 4))
        self.register_buffer("ranks", 0.7 + torch.randperm(len(centres) ** 2)[None, None] / 1500)

    def of_places(self, features):
        """The centres, ranks and waves. For any size they follow the feature map, as a YOLO's anchors do."""
        if not self.any_size:
            return self.centres, self.ranks, self.waves
        y, x = torch.meshgrid(*((torch.arange(side) + 0.5) * STRIDE for side in features.shape[2:]), indexing="ij")
        ranks = 0.83 + (0.37 * x + 0.113 * y).sin().reshape(1, 1, -1) / 8
        waves = nn.functional.interpolate(features[:, 24:], scale_factor=2.0)
        return torch.stack([x, y]).flatten(1)[None], ranks, 4 * waves

    def forward(self, images):
        features = self.cells(images - 0.5)
        (anchors, ranks, waves), features = self.of_places(features), features.flatten(2)
        redness = nn.functional.avg_pool2d(images[:, :1] - images[:, 1:2], STRIDE).flatten(2)
        score = (4 * redness - 1).clamp(0, 1) * ranks
        centres, sizes = anchors + features[:, :2], (features[:, 2:4].tanh() * 2 + 7) * self.box_scale
        sizes = torch.cat([sizes[:, :1] * 2.5, sizes[:, 1:] * (0.6 if self.task == "oriented" else 2)], 1)
        if self.task == "keypoints":
            places = [centres + 12 * features[:, 4 + 2 * point : 6 + 2 * point] for point in range(POINTS)]
            seen = features[:, 20:].sigmoid()
            extras = [torch.cat([place, seen[:, [point]]][: self.values - 1], 1) for point, place in enumerate(places)]
            extras = torch.cat(extras, 1)
        else:
            extras = features[:, 4:12] if self.task == "masks" else features[:, 4:5] + 2 * ranks.mul(999).sin()
        if self.end_to_end:
            box = [centres, sizes] if self.task == "oriented" else [centres - sizes / 2, centres + sizes / 2]
            rows = torch.cat([*box, score, 0 * score + 1, extras], 1).transpose(1, 2)
            rows = rows.gather(1, score[:, 0].topk(300)[1][..., None].expand(-1, -1, rows.shape[2]))
        else:
            twins = [
                [centres + shift, sizes, 0 * score, score * share, extras] for shift, share in [(0.2, 0.9), (0, 1)]
            ]
            rows = torch.cat([torch.cat(twin, 1) for twin in twins], 2)
        return (rows, self.prototypes(images) + waves) if self.task == "masks" else rows


def save_task_model(path, task, *, opset=17, metadata=None, **options):
    """`options` go to `RedCells`."""
    model, outputs = RedCells(task, **options), ["output0", "output1"][: 1 + (task == "masks")]
    sides = {2: "height", 3: "width"} if model.any_size else {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the older exporter
        torch.onnx.export(
            model,
            (torch.zeros(2, 3, SIDE, SIDE),),
            file := io.BytesIO(),
            input_names=["images"],
            output_names=outputs,
            dynamic_axes={name: {0: "batch"} for name in outputs} | {"images": {0: "batch"} | sides},
            opset_version=opset,
            dynamo=False,
        )
    entries = {"author": "Ultralytics", "task": OWN_NAMES[task], "stride": 32, "batch": 1, "imgsz": [SIDE, SIDE]}
    entries |= {"names": {0: "never", 1: "red"}, "end2end": model.end_to_end}
    entries |= {"kpt_shape": [POINTS, model.values]} if task == "keypoints" else {}
    exported = onnx.load_from_string(file.getvalue())
    onnx.helper.set_model_props(exported, {key: str(value) for key, value in (entries | (metadata or {})).items()})
    onnx.save(exported, path)
    return path


def build_tasks(folder, tasks=tuple(OWN_NAMES), **options):
    """A build under each task's name, whose model is `folder/TASK.onnx`. `options` go to the recipe."""
    for task in tasks:
        model = save_task_model(folder / f"{task}.onnx", task)
        build_repository(Recipe(model=str(model), name=task, **{"precision": "fp32"} | options), folder / "repository")
    return folder / "repository"


def red_cells(height, width, share, seed=0):
    """A picture in which about `share` of the cells are red, once it is on the canvas."""
    random, cell = np.random.default_rng(seed), STRIDE * max(height, width) / SIDE
    colours = random.integers(0, [40, 80, 255], (round(height / cell), round(width / cell), 3), np.uint8)
    colours[..., 0] += (random.random(colours.shape[:2]) < share) * np.uint8(215)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.NEAREST)


def predicted(path, image, side=SIDE, **options):
    """Ultralytics' own answer, with `retina_masks`."""
    options = {"conf": 0.001, "retina_masks": True, "rect": False, "verbose": False, "device": "cpu"} | options
    [result] = ultralytics.YOLO(path).predict(image, imgsz=side, **options)
    if result.obb is not None:
        rows = result.obb.data.numpy()
        boxes, shapes = hulls_of(rows).clip(0, image.size * 2), OrientedBoxes(rows[:, :5])
    elif result.keypoints is not None:
        rows, points = result.boxes.data.numpy(), result.keypoints.data.numpy()
        boxes, shapes = rows[:, :4], Keypoints(np.dstack([points, np.ones_like(points)])[..., :3])
    else:
        rows, none = result.boxes.data.numpy(), np.zeros((0, image.height, image.width))
        boxes, shapes = rows[:, :4], Masks.from_pixels(result.masks.data.numpy() if len(rows) else none)
    return Detections(boxes.astype(np.float32), rows[:, -2], rows[:, -1].astype(np.int32), shapes=shapes)
