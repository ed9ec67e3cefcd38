"""A build's exported program as a function of the engine's buffers."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

import dalidet.nms.rotated  # noqa: F401 - a program may call either NMS
from dalidet.migrations.repository import output_names

ShapeHw = tuple[int, int]
# From `BatchLayout.blocks` of the pixels and (B, 6) GEOMETRY, to the detector's outputs by name.
Network = Callable[[Tensor, Tensor], dict[str, Tensor]]


@dataclass(frozen=True)
class BatchLayout:
    """The batches that a network must take."""

    max_batch_size: int
    shapes_hw: tuple[ShapeHw, ...]  # the largest last

    @property
    def block(self) -> int:
        return math.gcd(32, *(side for shape in self.shapes_hw for side in shape))

    def batch_sizes(self, shape_hw: ShapeHw) -> list[int]:
        """1, 2, 3, 4, 6, 8, 12 and so on, each with a CUDA graph that costs time at every start.

        Where there are several shapes there are fewer sizes, and the last shape, which is rare and the
        largest, gets smaller batches.
        """
        sizes, largest = {factor << power for factor in (1, 3) for power in range(9)}, self.max_batch_size
        if len(self.shapes_hw) > 1:
            sizes -= {3, 6}
            largest -= largest // 4 if shape_hw == self.shapes_hw[-1] else 0
        return sorted({min(size, largest) for size in sizes})

    def blocks(self, images: int, shape_hw: ShapeHw) -> tuple[int, ...]:
        """NHWC with each side cut into blocks, so that the compiler knows that the strides divide it evenly."""
        return images, shape_hw[0] // self.block, self.block, shape_hw[1] // self.block, self.block, 3


class Program(torch.nn.Module):
    """The fused program, which runs step by step. Its weights are arguments, so that Inductor's cache can hold it."""

    def __init__(self, path: Path, device: torch.device) -> None:
        from torch.export.passes import move_to_device_pass

        from dalidet.programs.archive import load_program
        from dalidet.programs.fusion import fuse

        super().__init__()
        program = move_to_device_pass(load_program(path), device)
        self.dtype = next(node.meta["val"].dtype for node in program.graph.nodes if node.name == "pixels")
        self.names = output_names(program)
        module = program.module(check_guards=False)
        fuse(module)
        self.weights, self.steps = _with_weights_as_arguments(module)

    def forward(self, blocks: Tensor, geometry: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.names, run_steps(self.steps, *self.weights, blocks, geometry), strict=True))


def run_steps(steps: torch.fx.GraphModule, *tensors: Tensor) -> list[Tensor]:
    *weights, blocks, geometry = tensors
    pixels = blocks.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
    return list(steps(*weights, pixels, geometry))


def _with_weights_as_arguments(module: torch.fx.GraphModule) -> tuple[list[Tensor], torch.fx.GraphModule]:
    graph = torch.fx.Graph()
    weights: list[Tensor] = []
    copies: dict[torch.fx.Node, torch.fx.Node] = {}
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(value := operator.attrgetter(node.target)(module), Tensor):
            copies[node] = graph.placeholder(f"weight_{len(weights)}")
            copies[node].meta["val"] = value
            weights.append(value.detach())
    for node in module.graph.nodes:
        if node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return weights, torch.fx.GraphModule(module, graph)
