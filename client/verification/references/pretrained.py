"""The reference for a Hugging Face checkpoint: its own processor, model and post-processing, in fp32."""

import inspect
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForObjectDetection, RfDetrImageProcessor
from transformers.image_utils import SizeDict
from transformers.utils import logging

from dalidet.builds.card import BoxFrame
from dalidet.client.metrics.verdicts.verdict import Origin
from dalidet.client.verification.references.reference import Framed, Pixels, Reference
from dalidet.detections import Detections
from dalidet.errors import InputError
from dalidet.hub import hash_weights, locate
from dalidet.machine import usable_gpus


class PretrainedReference(Reference):
    """A processor that takes a limit of detections keeps its own, or the build's `max_detections` if that is more."""

    def __init__(self, model: str, boxes_relative_to: BoxFrame | None = None, max_detections: int = 0) -> None:
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        source, folder = locate(model)
        self._device = f"cuda:{gpus[0].ordinal}" if (gpus := usable_gpus()) and torch.cuda.is_available() else "cpu"
        try:
            self._processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
            self._model = AutoModelForObjectDetection.from_pretrained(
                folder, dtype=torch.float32, trust_remote_code=False
            ).to(self._device)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read the reference {model}: {str(error).splitlines()[0]}") from None
        if (longest := self._processor.size.get("longest_edge")) and not self._processor.size.get("shortest_edge"):
            # Table Transformer v1.1 is saved so, and the processor refuses to run on it.
            self._processor.size = SizeDict(shortest_edge=longest, longest_edge=longest)
        # Early RF-DETR checkpoints name DETR's processor, whose softmax is not what they were trained with.
        self._reader = RfDetrImageProcessor() if self._model.config.model_type == "rf_detr" else self._processor
        top_k = inspect.signature(self._reader.post_process_object_detection).parameters.get("top_k")
        self._limit = {"top_k": max(top_k.default, max_detections)} if top_k and top_k.default else {}
        self.class_names = {int(index): name for index, name in self._model.config.id2label.items() if name != "N/A"}
        libraries = {name: version(name) for name in ("torch", "transformers")}
        self.origin = Origin(
            source,
            hash_weights(folder),
            libraries,
            "by the checkpoint's own image processor",
            runner="Transformers",
            cannot_show="that the saved image processor is the one that was used in training",
        )
        self.padding = np.zeros(3, np.float32)
        self._heeds_mask = self._try_mask()
        self._boxes_relative_to = boxes_relative_to or self._box_frame()

    def prepare(self, image: Image.Image) -> Framed:
        content = self._process(image, do_pad=False)
        pixels = self._process(image) if self._processor.do_pad and self._processor.pad_size else content
        return Framed(pixels, image.size[::-1], (content.shape[1], content.shape[2]))

    def pixels_at(self, image: Image.Image, size_hw: tuple[int, int]) -> Pixels:
        return self._process(image, size={"height": size_hw[0], "width": size_hw[1]}, do_pad=False)

    def detect(self, framed: Framed) -> Detections:
        frame_hw = framed.content_hw if self._boxes_relative_to == "image" else framed.pixels.shape[1:]
        [found] = self._reader.post_process_object_detection(
            self._run(framed, masked=self._heeds_mask), threshold=0.0, target_sizes=[frame_hw], **self._limit
        )
        order = found["scores"].argsort(descending=True)
        boxes, scores, classes = (found[name][order].cpu().numpy() for name in ("boxes", "scores", "labels"))
        return Detections(framed.to_original(boxes), scores, classes.astype(np.int32), self.class_names)

    def _process(self, image: Image.Image, **options: Any) -> Pixels:
        return np.asarray(self._processor(images=image, return_tensors="pt", **options)["pixel_values"][0])

    def _run(self, framed: Framed, *, masked: bool) -> Any:
        inputs = {"pixel_values": torch.tensor(framed.pixels)}
        if masked:
            inputs["pixel_mask"] = torch.zeros(framed.pixels.shape[1:], dtype=torch.int64)
            inputs["pixel_mask"][framed.region] = 1
        with torch.no_grad():
            return self._model(**{name: tensor[None].to(self._device) for name, tensor in inputs.items()})

    def _box_frame(self) -> BoxFrame:
        """What the model learned to measure boxes against, going by the labels that its processor makes."""
        if not self._heeds_mask:
            return "canvas"
        for width, height in ((600, 200), (200, 600)):  # one of them has padding, if any image has
            whole = {"bbox": [0, 0, width, height], "area": width * height, "category_id": 0}
            labelled = self._processor(
                images=Image.new("RGB", (width, height)),
                annotations={"image_id": 0, "annotations": [whole]},
                format="coco_detection",
                return_tensors="pt",
            )
            if labelled["labels"][0]["boxes"][0, 2:].min() < 0.99:
                return "canvas"
        return "image"

    def _try_mask(self) -> bool:
        """Whether a padding mask changes the answer. Several models ignore it, and measure boxes against the canvas."""
        pixels = self.prepare(Image.linear_gradient("L").convert("RGB").resize((600, 200))).pixels
        half = Framed(pixels, (1, 1), (pixels.shape[1], pixels.shape[2] // 2))
        plain, masked = (self._run(half, masked=masked).logits for masked in (False, True))
        return not torch.equal(plain, masked)
