"""The forms in which detectors are exported. A new exporter is a new row; docs/models.md has the same table."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from dalidet.boxes import OutputBoxFormat
from dalidet.builds.card import Activation
from dalidet.pipelines.models.onnx.heads import Layout, Readout, signs
from dalidet.pipelines.models.onnx.heads.grids import strides_of
from dalidet.pipelines.models.onnx.heads.in_numpy import values_at
from dalidet.pipelines.models.onnx.heads.signs import Sign, all_of, boxes_named, has_input
from dalidet.pipelines.recipe import HeadName


@dataclass(frozen=True, eq=False)
class Exporter:
    name: str
    head: HeadName
    holds: str  # what a row holds, in the words of the recipe's `row`; a comma begins another output
    box_formats: tuple[OutputBoxFormat, ...]  # the first that the file does not contradict is taken
    preprocessing: Mapping[str, object] = field(default_factory=dict)  # unless the recipe says otherwise
    when: Sign = signs.always
    nms: bool | None = None  # whether it is still to come; None where the file must show it
    activation: Activation | None = None
    coding: Literal["offsets", "distributions"] | None = None
    cell_offset: float = 0.0  # of the point that coded boxes are measured from, in strides from the cell's corner
    settings: Mapping[str, Any] = field(default_factory=dict)  # under [onnx], unless the recipe says otherwise
    val_pairs: int = 30_000  # of a box and a class, that go into NMS with `val`. The default is Ultralytics'
    max_detections: int | None = None  # that its own NMS keeps, if not the usual number
    fixes_colours: bool = True  # if not, its models differ in their channels, mean and std
    must_be_named: bool = False  # by the recipe, since nothing shows that its preprocessing is the file's


_ULTRALYTICS = {"resize": "letterbox", "centred": True, "pad_level": 114, "antialias": False}
_STRETCH = {"resize": "stretch", "antialias": False}
_IMAGENET = _STRETCH | {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_IMAGENET_BGR = _STRETCH | {"channels": "bgr", "mean": (0.406, 0.456, 0.485), "std": (0.225, 0.224, 0.229)}
_BGR_LEVELS = _ULTRALYTICS | {"centred": False, "rounding": "down", "channels": "bgr", "std": (1 / 255,) * 3}
_AROUND_GREY = _STRETCH | {"mean": (127 / 255,) * 3, "std": (128 / 255,) * 3}

_CORNERS: tuple[OutputBoxFormat, ...] = ("xyxy",)
_CENTRES: tuple[OutputBoxFormat, ...] = ("cxcywh",)
_NORMALISED_CENTRES: tuple[OutputBoxFormat, ...] = ("cxcywh_normalised",)
_ANY_FORMAT: tuple[OutputBoxFormat, ...] = (
    *("xyxy", "yxyx", "cxcywh"),
    *("xyxy_normalised", "yxyx_normalised", "cxcywh_normalised"),
)


def any_exporter(holds: str, when: Sign = signs.always) -> Exporter:
    """One of which nothing is known but what its rows hold."""
    name = f"outputs of {holds}" if "," in holds else f"rows of {holds.replace(' ', ', ')}"
    return Exporter(name, "boxes", holds, _ANY_FORMAT, when=when, fixes_colours=False)


def _shows_its_order(outputs: Readout, layout: Layout) -> bool:
    """Rows of zeros fit any order, and with a batch axis they are taken to have YOLO's."""
    return not layout.has_batch_axis or bool(values_at(layout.scores, layout, outputs.arrays).any())


def _has_no_metadata(outputs: Readout, layout: Layout) -> bool:
    return layout.has_batch_axis and "imgsz" not in outputs.metadata.entries and not signs.has_nms(outputs)


def _has_scores_in_a_column(outputs: Readout, layout: Layout) -> bool:
    return len(outputs.shapes[layout.scores[0].output]) == 3 and not signs.has_nms(outputs)


def _may_be_rt_detr(outputs: Readout, layout: Layout) -> bool:
    is_named = "rt_detr" in (outputs.settings.head, outputs.metadata.head)
    return not layout.boxes[0].transposed and (is_named or not signs.is_dense(outputs, layout))


def _has_anchors(outputs: Readout, layout: Layout) -> bool:
    """With one row for each cell, small numbers are YOLOX's offsets, and no shares of the canvas."""
    return not signs.has_cells(outputs, layout)


def _is_yolov7(outputs: Readout, layout: Layout) -> bool:
    return not layout.has_batch_axis and layout.outputs == ["output"]


def _is_ssd(outputs: Readout, layout: Layout) -> bool:
    """Its background comes first, where DETR's comes last."""
    scores = values_at(layout.scores, layout, outputs.arrays)
    return signs.has_background(outputs, layout) and signs.background_column(scores) == 0


def _has_four_strides(outputs: Readout, layout: Layout) -> bool:
    return len(strides_of(layout.rows, outputs.canvas_hw)) == 4


_YOLO = Exporter("YOLOv8 and later", "yolo", "box scores", _CENTRES, _ULTRALYTICS, nms=True)
_YOLO_NORMALISED = replace(_YOLO, box_formats=_NORMALISED_CENTRES)
_YOLOV5 = replace(_YOLO, name="YOLOv5 or YOLOv7", holds="box objectness scores")
_YOLOX = replace(_YOLOV5, name="YOLOX", head="yolox", preprocessing=_BGR_LEVELS, when=signs.has_cells)
_END_TO_END = Exporter("YOLO with one class for each box", "yolo_end_to_end", "box score class", _CORNERS, _ULTRALYTICS)
_RT_DETR = Exporter("Ultralytics' RT-DETR", "rt_detr", "box score class", _NORMALISED_CENTRES, _STRETCH, nms=False)
_OLD_RT_DETR = replace(_RT_DETR, holds="box scores")
_DETR = Exporter("DETR", "detr", "box, scores", _NORMALISED_CENTRES, _IMAGENET, activation="sigmoid")
_TRANSFORMERS = replace(_DETR, name="a Transformers model", when=has_input("pixel_values"))
_PICODET = Exporter(
    "PicoDet",
    "gfl",
    "scores, box",
    _CORNERS,
    _IMAGENET,
    nms=True,
    coding="distributions",
    cell_offset=0.5,
    settings={"iou": 0.6, "min_score": 0.025, "val": True},
    val_pairs=1000,
    max_detections=100,
)
_NANODET = replace(_PICODET, name="NanoDet", holds="scores box", preprocessing=_IMAGENET_BGR)
_THREE = "box, score, class"

# Each has a sign of its own. The first that fits is taken.
KNOWN = (
    replace(_YOLOX, when=all_of(signs.has_cells, signs.has_offsets), coding="offsets"),
    replace(_YOLOV5, name="YOLOv6", when=signs.has_objectness_of_1),
    replace(_YOLO_NORMALISED, when=signs.is_dense),
    replace(_RT_DETR, when=signs.has_queries),
    replace(_OLD_RT_DETR, when=signs.has_queries),
    replace(_END_TO_END, name="DeepStream-Yolo", box_formats=("xyxy", "cxcywh"), when=_has_no_metadata),
    Exporter("DeepStream-Yolo", "boxes", _THREE, ("xyxy", "cxcywh"), _ULTRALYTICS, _has_scores_in_a_column),
    Exporter("YOLOv7 with NMS", "boxes", "image box class score", _CORNERS, _ULTRALYTICS, _is_yolov7),
    replace(any_exporter("image box score class", boxes_named(".*flat_predictions")), name="YOLO-NAS"),
    replace(_DETR, name="RF-DETR", when=boxes_named("dets"), settings={"activation": "sigmoid"}),
    replace(_TRANSFORMERS, when=all_of(_TRANSFORMERS.when, signs.has_background), activation="softmax"),
    replace(_TRANSFORMERS, when=has_input("pixel_mask")),
    replace(  # as RT-DETR and D-FINE are; head = "detr" has always meant ImageNet's mean and std
        _TRANSFORMERS,
        when=all_of(_TRANSFORMERS.when, lambda outputs, _: not outputs.settings.head),
        preprocessing=_STRETCH,
        fixes_colours=False,
    ),
    Exporter(
        "RT-DETR, D-FINE or DEIM",
        "boxes",
        _THREE,
        _CORNERS,
        {"resize": "stretch"},
        has_input("orig_target_sizes"),
        fixes_colours=False,
    ),
    Exporter(
        "PaddleDetection",
        "boxes",
        "class score box",
        _CORNERS,
        _STRETCH,
        has_input("scale_factor"),
        fixes_colours=False,
    ),
    Exporter(
        "MMDeploy",
        "boxes",
        "box score, class",
        _CORNERS,
        {"antialias": False},
        boxes_named("dets"),
        fixes_colours=False,
    ),
    Exporter(
        "TensorFlow's Object Detection API",
        "boxes",
        _THREE,
        ("yxyx_normalised",),
        {"resize": "stretch"},
        boxes_named("(detection_boxes|TFLite_Detection_PostProcess)(:0)?"),
        fixes_colours=False,
    ),
    Exporter(
        "torchvision",
        "boxes",
        _THREE,
        _CORNERS,
        {"resize": "letterbox", "antialias": False},
        lambda outputs, _: not outputs.inputs.has_batch_axis,
    ),
    Exporter(
        "UltraFace",
        "boxes",
        "box, scores",
        ("xyxy_normalised",),
        _AROUND_GREY,
        all_of(signs.has_ultraface_priors, signs.has_background),
        settings={"iou": 0.3},
    ),
    replace(any_exporter("box, scores", _is_ssd), name="an SSD", settings={"iou": 0.45}),
    replace(_NANODET, name="NanoDet-Plus", when=_has_four_strides, cell_offset=0.0),
    replace(_NANODET, holds="scores, box", when=boxes_named("dis_pred.*")),
)

# These have only their shapes. Where a file's behaviour leaves several of them, the build asks.
GENERAL = (
    _YOLO,
    _YOLO_NORMALISED,
    _YOLOV5,
    replace(_YOLOV5, box_formats=_NORMALISED_CENTRES, when=_has_anchors),
    _YOLOX,
    _END_TO_END,
    replace(_RT_DETR, when=_may_be_rt_detr, must_be_named=True),
    replace(_OLD_RT_DETR, when=_may_be_rt_detr),
    any_exporter(_THREE),
    any_exporter("box score, class"),
    any_exporter("box, scores"),
    replace(_DETR, must_be_named=True),
    any_exporter("class score box", _shows_its_order),
    any_exporter("image box class score", _shows_its_order),
    any_exporter("image box score class", _shows_its_order),
    any_exporter("image class score box", _shows_its_order),
    _PICODET,
    _NANODET,
)
