"""Compiles a program with Inductor, in a process of its own: `python -m` this module, with the arguments of `main`.

Each line that it prints on stdout names the step that it is at.
"""

import functools
import gc
import json
import math
import sys
from pathlib import Path
from typing import Any
from unittest import mock

if __name__ == "__main__":
    gc.set_threshold(100_000)  # PyTorch and its compiler make millions of small objects

import torch
from torch import Tensor
from torch._inductor.codegen import triton, triton_utils
from torch._inductor.lowering import constrain_to_fx_strides, make_fallback
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from dalidet.programs.network import BatchLayout, Network, Program, ShapeHw, run_steps
from dalidet.programs.silu_fusion import with_fused_silu
from dalidet.server.engines.cache import ARTIFACT, WEIGHTS, configure_torch, load_compiled

_OPTIONS = {
    "force_layout_optimization": True,  # Inductor would give up channels-last for a free batch size
    "size_asserts": False,
    "alignment_asserts": False,
}
_FEWEST_PIXELS = 256 * 256
_SCORE_TOLERANCE = {torch.float16: 0.03, torch.float32: 2e-3}


@torch.no_grad()
def compile_program(path: Path, layout: BatchLayout, device: torch.device, folder: Path) -> None:
    """Writes to `folder` what `load_compiled` reads. One compilation serves every batch size and shape."""
    print("reading the model", flush=True)
    program = Program(path, device)
    print("tracing", flush=True)
    mode = FakeTensorMode(shape_env=ShapeEnv())
    blocks, geometry = _example(layout, layout.max_batch_size, layout.shapes_hw[-1], program.dtype, device)
    free = [0] + [axis for side, axis in enumerate((1, 3)) if len({shape[side] for shape in layout.shapes_hw}) > 1]
    inputs: list[Any] = [mode.from_tensor(weight, static_shapes=True) for weight in program.weights]
    inputs += [_symbolic(mode, blocks, free), _symbolic(mode, geometry, [0])]
    torch._check(inputs[-1].shape[0] == inputs[-2].shape[0])
    steps = with_fused_silu(program.steps) if _fuses_silu(layout, device) else program.steps
    with mode:
        graph = make_fx(lambda *tensors: run_steps(steps, *tensors), tracing_mode="symbolic")(*inputs)
    print("making and tuning kernels", flush=True)
    for call in {node.target for node in graph.graph.nodes if getattr(node.target, "namespace", "") == "dalidet"}:
        # Left to itself, Inductor first describes all that leads up to the call, which can take for ever.
        make_fallback(call, constrain_to_fx_strides, warn=False)  # type: ignore[no-untyped-call]
    # Free sizes get the type of their kernel's indices, as in a template. In 64 bits they are slow to divide by.
    narrow = functools.partial(triton_utils.signature_to_meta, is_template=True)
    with (
        torch._guards.tracing(torch._guards.TracingContext(mode)),
        mock.patch.object(triton, "signature_to_meta", narrow),
    ):
        artifact = torch._inductor.standalone_compile(
            graph, inputs, dynamic_shapes="from_tracing_context", options={"config_patches": _OPTIONS}
        )
    artifact.save(path=str(folder / ARTIFACT))
    torch.save({"weights": program.weights, "dtype": program.dtype, "names": program.names}, folder / WEIGHTS)
    print("checking the result", flush=True)
    _check(load_compiled(folder, device)[0], program, layout, device)


def _fuses_silu(layout: BatchLayout, device: torch.device) -> bool:
    """Our convolutions are fitted to Hopper GPUs. On a tiny canvas they are not worth compiling."""
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
    return is_hopper and math.prod(layout.shapes_hw[-1]) >= _FEWEST_PIXELS


def _symbolic(mode: FakeTensorMode, tensor: Tensor, free_axes: list[int]) -> Any:
    sizes = [DimDynamic.DYNAMIC if axis in free_axes else DimDynamic.STATIC for axis in range(tensor.ndim)]
    return mode.from_tensor(tensor, symbolic_context=StatelessSymbolicContext(dynamic_sizes=sizes))


def _example(
    layout: BatchLayout, images: int, shape_hw: ShapeHw, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Smooth colours, which a detector answers more steadily than noise."""
    colours = torch.rand(images, 3, 6, 6, generator=torch.Generator().manual_seed(0)).to(device)
    pixels = torch.nn.functional.interpolate(colours, shape_hw, mode="bicubic").permute(0, 2, 3, 1)
    blocks = pixels.to(dtype).contiguous().view(layout.blocks(images, shape_hw))
    return blocks, torch.tensor([[*shape_hw, 1.0, 1, 0, 0]] * images, device=device)


def _check(compiled: Network, program: Program, layout: BatchLayout, device: torch.device) -> None:
    """The compiler saw only the largest batch, and may have assumed something of it that others lack."""
    batches = [(layout.max_batch_size, layout.shapes_hw[0]), *((1, shape) for shape in layout.shapes_hw)]
    for images, shape_hw in batches:
        inputs = _example(layout, images, shape_hw, program.dtype, device)
        found, expected = (network(*inputs)["SCORES"] for network in (compiled, program))
        apart = (found - expected).abs().mean().item()
        usual = expected.mean().item()  # a YOLO finds little here, and scores it low
        tolerance = min(_SCORE_TOLERANCE[program.dtype], usual / 3 + 2e-4)
        if apart > tolerance or found.isnan().any() != expected.isnan().any():
            raise RuntimeError(f"on {images} images of {shape_hw}, the compiled scores differ by {apart:.3f}")


def main(path: str, layout: str, device: str, folder: str) -> None:
    max_batch_size, shapes = json.loads(layout)
    configure_torch(torch.device(device), has_compiler=True)
    compile_program(
        Path(path), BatchLayout(max_batch_size, tuple(map(tuple, shapes))), torch.device(device), Path(folder)
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
