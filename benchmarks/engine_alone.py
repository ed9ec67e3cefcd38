"""The limit: the compiled engine on full batches of pixels that are on the GPU already. Prints their rates."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch

from dalidet.builds.inventory import cards_in
from dalidet.programs.network import BatchLayout, ShapeHw
from dalidet.server.engines.compiled import CompiledEngine


def open_engine(repository: Path) -> tuple[CompiledEngine, torch.device]:
    card = cards_in(repository)[""]
    layout = BatchLayout(card.scheduling.max_batch_size, card.shapes_hw or (card.preprocessing.canvas_hw,))
    device = torch.device("cuda:0" if card.device == "gpu" else "cpu")
    return CompiledEngine(
        repository / "detector/1/model.pt2", layout, device, lambda line: print(line, file=sys.stderr)
    ), device


def images_per_s(engine: CompiledEngine, device: torch.device, size: int, shape_hw: ShapeHw, seconds: float) -> float:
    # Not zeros, on which a GPU draws less power and so runs faster.
    pixels = torch.rand(size, *shape_hw, 3, device=device).half()
    geometry = np.tile(np.float32([*shape_hw, 1, 1, 0, 0]), (size, 1))
    earlier, batches, began = engine.launch(pixels, geometry, shape_hw), 1, time.monotonic()
    while time.monotonic() - began < seconds:
        launch, batches = engine.launch(pixels, geometry, shape_hw), batches + 1
        earlier.result()
        earlier = launch
    earlier.result()
    return size * batches / (time.monotonic() - began)


def main(repository: Path, seconds: float) -> None:
    """It measures when it is sent a line, so that several can get ready side by side."""
    engine, device = open_engine(repository)
    engine.batch_sizes = {shape: sizes[-1:] for shape, sizes in engine.batch_sizes.items()}
    engine.capture()
    print("ready", flush=True)
    sys.stdin.readline()
    shapes = engine.layout.shapes_hw
    rates = {
        f"{shape[0]}x{shape[1]}": round(
            images_per_s(engine, device, *engine.batch_sizes[shape], shape, seconds / len(shapes))
        )
        for shape in shapes
    }
    print(json.dumps(rates))


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]))
