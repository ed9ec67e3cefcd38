"""The compiled engine: an exported PyTorch program, which the server fuses and captures."""

from pathlib import Path

from dalidet.builds.card import Card
from dalidet.pipelines.engines import Builder
from dalidet.pipelines.models import ModelSource


def _save(source: ModelSource, card: Card, path: Path) -> None:
    import torch

    program = source.program(card)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # this machine's paths
    program.example_inputs = None
    torch.export.save(program, path)


BUILDER = Builder(_save)
