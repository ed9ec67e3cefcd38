"""Runs a program on the CPU through the steps that the engine takes: loading, fusing, and batches of its layout."""

from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dalidet.programs.network import BatchLayout, Program

_LAYERS = {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
_LAYERS |= {"convolution_relu", "linear", "linear_relu", "matmul", "bmm", "einsum"}


class SumsInFp32(TorchFunctionMode):
    """fp16 layers add up in fp32 and round once, as on a GPU. Most CPUs would take minutes over them otherwise."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_layer = function.__name__.partition(".")[0] in _LAYERS
        if is_layer and all(one.dtype == torch.float16 for one in args if isinstance(one, Tensor)):
            widened = (one.float() if isinstance(one, Tensor) else one for one in args)
            return function(*widened, **kwargs or {}).half()
        return function(*args, **kwargs or {})


def try_program(path: Path, *photo_sets: NDArray[Any]) -> bool:
    """Runs the first of each set of (n, 3, H, W) photos alone, and then all. Returns whether every answer is finite."""
    program, outputs = Program(path, torch.device("cpu")), list[Tensor]()
    for photos in photo_sets:
        shape_hw = (photos.shape[2], photos.shape[3])
        pixels = torch.from_numpy(photos).permute(0, 2, 3, 1).to(program.dtype).contiguous()
        for images in sorted({1, len(photos)}):
            blocks = pixels[:images].view(BatchLayout(images, (shape_hw,)).blocks(images, shape_hw))
            with torch.no_grad(), SumsInFp32():
                outputs += program(blocks, torch.tensor([[*shape_hw, 1.0, 1, 0, 0]] * images)).values()
    return all(output.isfinite().all() for output in outputs)
