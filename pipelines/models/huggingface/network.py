"""The detector as one PyTorch module: the network, the choice of boxes and their way back to the image."""

import math
import os
import sys
from collections.abc import Sized
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dalidet.builds.card import DTYPES, Card
from dalidet.errors import InputError
from dalidet.pipelines.models.huggingface.families import Family
from dalidet.pipelines.models.huggingface.padding import HiddenPadding, content_mask
from dalidet.pipelines.tracing import example_size, export_program, finish, rows_at


class CheckpointDetector(nn.Module):
    def __init__(self, network: nn.Module, family: Family, card: Card) -> None:
        super().__init__()
        self.network = network
        self.choose = family.choose
        self.max_detections = card.max_detections
        settings = card.preprocessing
        padded = settings.resize == "letterbox" and not card.crops_padding
        self.masked = family.masked and padded
        self.hides_padding = settings.hides_padding and padded
        self.boxes_on_canvas = padded and (settings.boxes_relative_to or family.usual_box_frame) == "canvas"

    def forward(self, pixels: Tensor, geometry: Tensor) -> dict[str, Tensor]:
        content_wh = (geometry[:, :2].flip(1) * geometry[:, 2:4]).round()
        mask = {"pixel_mask": content_mask(pixels.shape[2:], content_wh)} if self.masked else {}
        hiding = HiddenPadding(pixels, content_wh) if self.hides_padding else nullcontext()
        with _Rewrites(masks_padding=self.masked), hiding:
            outputs = self.network(pixel_values=pixels, **mask)
        frame_wh = content_wh  # what the network measures boxes against
        if self.boxes_on_canvas:
            ones = torch.ones_like(content_wh[:, :1])
            frame_wh = torch.cat([ones * pixels.shape[3], ones * pixels.shape[2]], 1)
        scores, classes, queries = self.choose(outputs.logits.float(), self.max_detections)
        total = outputs.logits.float().sum((1, 2)) + outputs.pred_boxes.float().sum((1, 2))
        scores = scores.where(total.abs()[:, None] < math.inf, math.nan)  # which a choice of the best would hide
        boxes = rows_at(outputs.pred_boxes.float(), queries)
        return finish(corners(boxes) * frame_wh.repeat(1, 2)[:, None], scores, classes, geometry, self.max_detections)


def trace(folder: Path, family: Family, card: Card) -> torch.export.ExportedProgram:
    detector = _load(folder, family, card, example_size(card))
    library_code = sys.modules[type(detector.network).__module__]
    with (
        mock.patch.object(library_code, "len", _symbolic_len, create=True),
        mock.patch.object(library_code, "inverse_sigmoid", _inverse_sigmoid, create=True),
        mock.patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"),  # assertions, which ONNX cannot hold
    ):
        return export_program(detector, card)


class _Rewrites(TorchFunctionMode):
    """Changes a few of the library's calls while it is traced.

    fp32 boxes may meet fp16 features: a layer computes in the type of its weights, and sampling in fp32. And since
    padding hides the same keys from every query, attention reads only one row of its mask. The sizes of
    feature maps stay free, and never come from the host's memory.
    """

    def __init__(self, *, masks_padding: bool) -> None:
        super().__init__()
        self._masks_padding = masks_padding

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.linear:
            args = (_typed(args[0], args[1].dtype), *args[1:])
        elif function is functional.layer_norm and kwargs.get("weight") is not None:
            args = (_typed(args[0], kwargs["weight"].dtype), *args[1:])
        elif function is functional.grid_sample:
            args = tuple(_typed(tensor, torch.float32) for tensor in args)
        elif function is functional.scaled_dot_product_attention and self._masks_padding:
            mask = kwargs.get("attn_mask")
            kwargs |= {"attn_mask": None if mask is None else mask[..., :1, :]}
        elif function is torch.as_tensor and isinstance(args[0], list):
            return _filled(args[0], **kwargs)
        elif function is torch.linspace and statically_known_true(args[1] - args[0] == args[2] - 1):
            return torch.arange(args[2], **kwargs) + args[0]
        return function(*args, **kwargs)


def _filled(values: Any, **options: Any) -> Tensor:
    if isinstance(values, list | tuple):
        return torch.stack([_filled(value, **options) for value in values])
    return torch.full((), values, **options)


def _typed(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values if values.dtype == dtype else values.to(dtype)


def _symbolic_len(value: Sized) -> int:
    """RT-DETR takes its batch size from `len`, whose plain integer would fix that size in the export."""
    return value.shape[0] if isinstance(value, torch.Tensor) else len(value)


def _inverse_sigmoid(values: Tensor, eps: float = 1e-5) -> Tensor:
    """The library's clamps twice in a row. ONNX's optimiser merges those, and breaks a graph that repeats them."""
    return torch.log(values.clamp(eps, 1.0) / (1 - values).clamp(eps, 1.0))


def _load(folder: Path, family: Family, card: Card, size_hw: tuple[int, int]) -> CheckpointDetector:
    from transformers import AutoModelForObjectDetection
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    network, report = AutoModelForObjectDetection.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{card.model} lacks {len(missing)} of the model's weights, such as {missing[0]}")
    network.eval().requires_grad_(False)
    _fold_batch_norms(network, size_hw)
    if family.adapt:
        family.adapt(network, size_hw)
    if DTYPES[card.precision] == "float16":
        _halve(network, keep=family.fp32_heads)
    return CheckpointDetector(network, family, card).eval()


def corners(boxes_cxcywh: Tensor) -> Tensor:
    centre, extent = boxes_cxcywh[..., :2], boxes_cxcywh[..., 2:]
    return torch.cat([centre - extent / 2, centre + extent / 2], -1)


def _fold_batch_norms(network: nn.Module, size_hw: tuple[int, int]) -> None:
    """Merges each batch norm into the convolution that feeds it, while the weights are still fp32."""
    for convolution, norm in _convolution_norm_pairs(network, size_hw):
        scale = norm.weight * (norm.running_var + getattr(norm, "eps", 1e-5)).rsqrt()
        bias = norm.bias - norm.running_mean * scale
        if convolution.bias is not None:
            bias = bias + convolution.bias * scale
        convolution.weight = nn.Parameter(convolution.weight * scale[:, None, None, None], requires_grad=False)
        convolution.bias = nn.Parameter(bias, requires_grad=False)
        norm.forward = lambda features: features


def _convolution_norm_pairs(network: nn.Module, size_hw: tuple[int, int]) -> list[tuple[nn.Conv2d, Any]]:
    """Found by running the network: a pair is a norm whose input is the very tensor that a convolution made."""
    pairs: list[tuple[nn.Conv2d, Any]] = []
    latest: list[Any] = [None, None]

    def watch(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if type(module) is nn.Conv2d:
            latest[:] = module, output
        elif inputs[0] is latest[1]:
            pairs.append((latest[0], module))

    watched = [
        module
        for module in network.modules()
        if type(module) in (nn.Conv2d, nn.BatchNorm2d) or type(module).__name__.endswith("FrozenBatchNorm2d")
    ]
    hooks = [module.register_forward_hook(watch) for module in watched]
    try:
        network(pixel_values=torch.zeros(1, 3, *size_hw))
    except RuntimeError as error:
        advice = "try a larger canvas whose sides are multiples of 32"
        raise InputError(f"the model does not run on {size_hw[0]}x{size_hw[1]} pixels ({error}); {advice}") from None
    for hook in hooks:
        hook.remove()
    uses = [module for pair in pairs for module in pair]
    return [pair for pair in pairs if uses.count(pair[0]) == uses.count(pair[1]) == 1]


def _halve(network: nn.Module, *, keep: tuple[str, ...]) -> None:
    """Converts to fp16, but for the heads and tensors named in `keep`, wherever they lie."""
    for path, module in network.named_modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if tensor.is_floating_point() and not {*path.split("."), name} & set(keep):
                is_weight = isinstance(tensor, nn.Parameter)
                setattr(module, name, nn.Parameter(tensor.half(), requires_grad=False) if is_weight else tensor.half())
