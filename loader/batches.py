"""What a loader yields."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dalidet.loader.decoder import Decoded

FrameworkTensor = Any  # PyTorch's, or any object with `__dlpack__`
Convert = Callable[[Any], FrameworkTensor]


@dataclass(frozen=True, eq=False)
class Batch:
    """Boxes are `x1, y1, x2, y2` on the canvas. Nothing overwrites a batch that is kept."""

    images: FrameworkTensor  # PIXELS, the first camera's pixels, or CLIP
    targets: Any  # (B, M, 5) padded with -1, or a dict for each sample; None without boxes
    keys: list[str]
    scales: FrameworkTensor  # (B, 2): x and y, canvas pixels for each pixel of the original
    is_padding: FrameworkTensor  # (B,): True for a blank that only evens out the ranks
    seeds: list[int]  # with which the `sample` ensemble gives the same result
    drawn_for: list[int]  # under `balance`, the class that each sample stands for; otherwise -1
    tensors: dict[str, FrameworkTensor]  # every output, named as in the `sample` ensemble

    def __len__(self) -> int:
        return len(self.keys)


def make_batch(decoded: Decoded, convert: Convert, *, as_dicts: bool) -> Batch:
    rows, arrays = decoded.rows, decoded.tensors
    tensors = {name: convert(array) for name, array in arrays.items()}
    return Batch(
        images=next(iter(tensors.values())),
        targets=_dicts(decoded, convert) if as_dicts else tensors.get("CANVAS_TARGETS"),
        keys=[row.key for row in rows],
        scales=convert(arrays["GEOMETRY"][:, 2:4].copy()),
        is_padding=convert(np.array([row.is_padding for row in rows])),
        seeds=[row.seed for row in rows],
        drawn_for=[row.for_class for row in rows],
        tensors=tensors,
    )


def to_torch(device_id: int | None) -> Convert:
    """Called on the caller's thread, so its current stream waits for the pixels; the host does not."""
    import torch

    def convert(array: Any) -> FrameworkTensor:
        if not isinstance(array, np.ndarray):
            with torch.cuda.device(device_id):
                return torch.from_dlpack(array)
        tensor = torch.from_numpy(array)
        if device_id is None:
            return tensor
        # A copy, even if DALI's buffer is pinned: PyTorch keeps only its own until the stream has read it.
        pinned = torch.empty_like(tensor, pin_memory=True)
        pinned.numpy()[...] = array  # `copy_` would wake a spinning thread on every core
        return pinned.to(f"cuda:{device_id}", non_blocking=True)

    return convert


def _dicts(decoded: Decoded, convert: Convert) -> list[dict[str, Any]]:
    """Without boxes that have no area, which torchvision's detectors refuse."""
    targets = decoded.tensors["CANVAS_TARGETS"]
    kept = (targets[..., 2:4] > targets[..., :2]).all(axis=2)
    columns = {"boxes": targets[..., :4][kept], "labels": targets[..., 4][kept].astype(np.int64)}
    if "BOX_MULTI_HOT" in decoded.tensors:
        columns["multi_hot"] = decoded.tensors["BOX_MULTI_HOT"][kept]
    joined = {name: convert(column) for name, column in columns.items()}  # one copy to the GPU for the whole batch
    counts = kept.sum(axis=1)
    return [
        {name: column[end - count : end] for name, column in joined.items()} | {"image_id": row.image_id}
        for row, count, end in zip(decoded.rows, counts.tolist(), counts.cumsum().tolist(), strict=True)
    ]
