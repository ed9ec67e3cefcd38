"""What the answers should be, from Pillow, NumPy, PyTorch and pycocotools. Nothing here imports dalidet."""

import contextlib
import functools
import io
import json

import numpy as np
from PIL import Image, ImageOps
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.support.models.detectors import MEAN, STD


def upright(file):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")


def letterbox_size(image, canvas_hw):
    scale = min(canvas_hw[0] / image.height, canvas_hw[1] / image.width)
    return max(1, round(image.width * scale)), max(1, round(image.height * scale))


def resize(image, size_wh, box=None):
    """Pillow's bilinear resize. Where its filter passes the border it drops the taps and DALI repeats the edge,
    which shows in the outermost pixels of a reduced image; so Pillow is given the repeated edge."""
    margins = [int(np.ceil(old / new)) + 1 for old, new in zip(image.size, size_wh, strict=True)]
    padded = np.pad(np.asarray(image), [(margins[1],) * 2, (margins[0],) * 2, (0, 0)], "edge")
    region = np.add(box or (0, 0, *image.size), margins * 2).tolist()
    return np.asarray(Image.fromarray(padded).resize(size_wh, Image.BILINEAR, region))


def letterbox(image, canvas_hw=(128, 128)):
    """Normalised CHW pixels, at the top left of a canvas of zeros."""
    resized = resize(image, letterbox_size(image, canvas_hw))
    canvas = np.zeros((*canvas_hw, 3), np.float32)
    canvas[: resized.shape[0], : resized.shape[1]] = (resized / 255 - MEAN) / STD
    return canvas.transpose(2, 0, 1)


def levels_apart(pixels, expected):
    """The difference of two normalised CHW images, in levels of 255."""
    assert pixels.shape == expected.shape
    return np.abs(pixels - expected) * 255 * np.reshape(STD, (3, 1, 1))


@functools.cache
def library_model(folder):
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    return AutoModelForObjectDetection.from_pretrained(folder).eval(), AutoImageProcessor.from_pretrained(folder)


def library_detections(folder, size_hw, frame_hw=None, **inputs):
    """Boxes, scores and classes, best first, from the library's model and its own post-processing."""
    import torch

    model, processor = library_model(folder)
    with torch.no_grad():
        outputs = model(**{name: torch.as_tensor(np.array(value))[None] for name, value in inputs.items()})
    [found] = processor.post_process_object_detection(outputs, threshold=0, target_sizes=[frame_hw or size_hw])
    order = found["scores"].argsort(descending=True)
    boxes = found["boxes"][order].numpy().clip(0, size_hw[::-1] * 2)
    return boxes, found["scores"][order].numpy(), found["labels"][order].numpy()


def assert_same_detections(found, expected, *, pixels=0.05, score=1e-3):
    """Near ties may swap places, so each expected detection looks for its twin."""
    if not isinstance(expected, tuple):
        expected = expected.boxes_xyxy, expected.scores, expected.class_ids
    boxes, scores, classes = expected
    assert len(found) == len(scores)
    np.testing.assert_allclose(found.scores, scores, atol=score)
    twins = (
        (np.abs(boxes[:, None] - found.boxes_xyxy).max(-1) <= pixels)
        & (np.abs(scores[:, None] - found.scores) <= score)
        & (classes[:, None] == found.class_ids)
    )
    may_be_cut_off = (scores <= scores[-1:] + score) & (len(scores) in (100, 300))
    assert (twins.any(axis=1) | may_be_cut_off).all()


def coco_stats(truth, detections, image_ids=None):
    """pycocotools' twelve figures for two files or their contents."""
    with contextlib.redirect_stdout(io.StringIO()):
        labels = COCO()
        labels.dataset = {"info": {}} | (truth if isinstance(truth, dict) else json.loads(truth.read_text()))
        labels.createIndex()
        results = detections if isinstance(detections, list) else json.loads(detections.read_text())
        evaluator = COCOeval(labels, labels.loadRes(results), "bbox")
        if image_ids:
            evaluator.params.imgIds = image_ids
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return evaluator.stats


def coco_truth(samples, class_ids=range(5)):
    """A COCO annotation file for `{key: (image, rows)}`."""
    annotations = []
    for key, (image, rows) in samples.items():
        for *box, category in rows.tolist():
            x1, y1, x2, y2 = np.clip(box, 0, Image.open(io.BytesIO(image)).size * 2).tolist()
            shape = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
            annotations.append(
                {"id": len(annotations) + 1, "image_id": int(key), "category_id": int(category), **shape}
            )
    return {
        "images": [{"id": int(key), "file_name": f"{key}.jpg"} for key in samples],
        "categories": [{"id": number, "name": str(number)} for number in class_ids],
        "annotations": annotations,
    }
