"""Writes the demo's data set: photos from the scikit-image wheel, model-labelled by the checkpoint in PyTorch."""

import json
import shutil
import sys
from importlib.resources import files
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForObjectDetection
from transformers.utils import logging

from dalidet.pipelines import Recipe

PHOTOS = ("astronaut.png", "camera.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "motorcycle_right.png")
PHOTOS += ("clock_motion.png", "coins.png", "horse.png", "rocket.jpg")  # verify passes nothing on fewer than 10
MIN_SCORE = 0.9


def main(folder: Path) -> None:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    checkpoint = Recipe().model
    processor = AutoImageProcessor.from_pretrained(checkpoint)
    model = AutoModelForObjectDetection.from_pretrained(checkpoint)
    folder.mkdir(parents=True, exist_ok=True)
    images, annotations = [], []
    for image_id, name in enumerate(PHOTOS, 1):
        photo = Image.open(shutil.copy(str(files("skimage") / "data" / name), folder)).convert("RGB")
        images.append({"id": image_id, "file_name": name, "height": photo.height, "width": photo.width})
        with torch.no_grad():
            outputs = model(**processor(images=photo, return_tensors="pt"))
        [found] = processor.post_process_object_detection(outputs, MIN_SCORE, [photo.size[::-1]])
        for (x1, y1, x2, y2), label in zip(found["boxes"].tolist(), found["labels"].tolist(), strict=True):
            annotations.append({"image_id": image_id, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]})
    dataset = {
        "info": {"description": f"Photos from scikit-image, model-labelled by {checkpoint}"},
        "images": images,
        "annotations": [{"id": index, **annotation} for index, annotation in enumerate(annotations, 1)],
        "categories": [{"id": index, "name": name} for index, name in model.config.id2label.items() if name != "N/A"],
    }
    (folder / "labels.json").write_text(json.dumps(dataset), encoding="utf-8")
    print(f"Model-labelled {len(annotations)} boxes on {len(images)} photos from scikit-image")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
