"""Two usual ways to feed PyTorch from shards. Each yields letterboxed pixels and padded boxes without end."""

import functools
import io
import os
from collections.abc import Generator
from pathlib import Path

import numpy as np
import torch
import webdataset
from nvidia.dali import Pipeline, fn, types
from PIL import Image

from dalidet.admit.shrink import resized_size
from dalidet.builds.card import Card
from dalidet.pipelines.dali import boxes, pixels
from dalidet.pipelines.dali.geometry import place

Batches = Generator[tuple[torch.Tensor, torch.Tensor], None, None]


def pillow_loader(shards: list[str], card: Card, batch_size: int, *, normalise_on: str) -> Batches:
    """A worker on every core. They usually normalise too; leaving that to the GPU sends fewer bytes."""
    on_gpu = card.device == "gpu"
    prepare = functools.partial(_with_pillow, card=card, normalise=normalise_on == "workers")
    samples = webdataset.WebDataset(shards, shardshuffle=len(shards)).repeat().shuffle(100).map(prepare)
    loader = torch.utils.data.DataLoader(
        samples, batch_size, num_workers=len(os.sched_getaffinity(0)), pin_memory=on_gpu
    )
    for batch in loader:
        canvases, sizes, targets = (tensor.to("cuda" if on_gpu else "cpu", non_blocking=True) for tensor in batch)
        yield canvases if normalise_on == "workers" else _normalised(canvases, sizes, card), targets


def _with_pillow(sample: dict[str, bytes], card: Card, *, normalise: bool) -> tuple[torch.Tensor, ...]:
    height, width = card.preprocessing.canvas_hw
    image = Image.open(io.BytesIO(sample["jpg"])).convert("RGB")
    size = resized_size(image.size[::-1], card.preprocessing.model_dump())[::-1]
    scale_xy = np.divide(size, image.size)
    canvas = np.zeros((height, width, 3), np.uint8)
    canvas[: size[1], : size[0]] = image.resize(size, Image.BILINEAR)
    rows, targets = np.load(io.BytesIO(sample["label.npy"])), np.full((card.limits.max_boxes, 5), -1, np.float32)
    targets[: len(rows)] = rows * [*scale_xy, *scale_xy, 1]
    canvas, size, targets = torch.from_numpy(canvas), torch.tensor(size), torch.from_numpy(targets)
    return _normalised(canvas[None], size[None], card)[0] if normalise else canvas, size, targets


def _normalised(canvases: torch.Tensor, sizes_wh: torch.Tensor, card: Card) -> torch.Tensor:
    settings, device = card.preprocessing, canvases.device
    mean, std = (255 * torch.tensor(values, device=device).view(3, 1, 1) for values in (settings.mean, settings.std))
    result = canvases.permute(0, 3, 1, 2).contiguous().float().sub_(mean).div_(std)
    result *= torch.arange(result.shape[3], device=device) < sizes_wh[:, 0].view(-1, 1, 1, 1)
    result *= torch.arange(result.shape[2], device=device)[:, None] < sizes_wh[:, 1].view(-1, 1, 1, 1)
    return result.half() if card.pixel_type == "fp16" else result


def dali_reader(shards: list[str], card: Card, batch_size: int, *, threads: int) -> Batches:
    """Our operators behind `fn.readers.webdataset`: nothing is checked, and no Python runs for a sample."""
    with Pipeline(batch_size, threads, 0 if card.device == "gpu" else None, prefetch_queue_depth=3) as pipeline:
        indexes = [str(Path(shard).with_suffix(".idx")) for shard in shards]
        image, labels = fn.readers.webdataset(
            paths=shards, index_paths=indexes, ext=["jpg", "label.npy"], random_shuffle=True
        )
        size_hw = fn.cast(fn.peek_image_shape(image)[:2], dtype=types.INT32)
        placement, rows = place(size_hw, card.preprocessing), boxes.decode_rows(labels, card.limits.max_boxes)
        corners = boxes.onto_canvas(boxes.to_pixel_corners(rows, size_hw, "xyxy"), placement.geometry())
        targets, _ = boxes.targets_and_count(corners, rows)
        canvas = pixels.onto_canvas(pixels.decode(image, card), placement, card)
        pipeline.set_outputs(canvas, targets.gpu() if card.device == "gpu" else targets)
    while True:
        canvases, targets = (torch.from_dlpack(output.as_tensor()) for output in pipeline.run())
        yield canvases, targets
