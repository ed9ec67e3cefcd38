"""Presents the model repositories of releases 1 and 2 to the server in today's form. Nothing on disk changes.

Triton's workers import this, so DALI and PyTorch are imported only where they are used.
"""

import json
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dalidet.admit.versions import installed_dali

if TYPE_CHECKING:
    import torch

    from dalidet.builds.dali_pipeline import WatchedPipeline


def output_names(program: "torch.export.ExportedProgram") -> list[str]:
    """The names of a program's outputs, in order. Those of releases 1 and 2 return four tensors with no names."""
    returned = program.call_spec.out_spec
    return list(returned.context) if returned.type is dict else ["BOXES", "SCORES", "CLASSES", "COUNT"]


def current_config(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Adds what release 1 left unsaid to the config of the model whose files are in `folder`, and returns it."""
    if config["backend"] == "onnxruntime":
        accelerators = config.setdefault("optimization", {}).setdefault("execution_accelerators", {})
        on_gpu = accelerators.setdefault("gpu_execution_accelerator", [])
        on_gpu.insert(0, {"name": "cuda", "parameters": {"use_tf32": "0"}})  # the config's own come later, and win
    if config["backend"] == "dalidet_compiled" and "rules" not in config["parameters"]:
        # It gets only files that the `admit` step has passed, and that step checks DALI's version too.
        canvas_hw = _canvas_hw(folder / "model.pt2")
        whole_canvas = {"resize": "stretch", "canvas_hw": canvas_hw, "edges": None}  # only the shape is read from this
        added = {"rules": {"dali": installed_dali(), "preprocessing": whole_canvas}, "shapes_hw": [canvas_hw]}
        config["parameters"] |= {name: {"string_value": json.dumps(value)} for name, value in added.items()}
    return config


def _canvas_hw(program: Path) -> list[int]:
    with zipfile.ZipFile(program) as archive:
        [name] = [name for name in archive.namelist() if name.endswith("models/model.json")]
        pixels = json.loads(archive.read(name))["graph_module"]["graph"]["tensor_values"]["pixels"]
    return [side["as_int"] for side in pixels["sizes"][2:]]


class CombinedDecoder:
    """The compiled engine's decoder for release 1, whose one pipeline gives both NCHW pixels and GEOMETRY."""

    def __init__(self, pipeline: "WatchedPipeline") -> None:
        self._pipeline = pipeline

    def decode(self, files: list[Any], sizes_hw: list[tuple[int, int]]) -> tuple["torch.Tensor", NDArray[np.float32]]:
        import torch

        pixels, geometry = self._pipeline.run(IMAGE_FILE=files, SIZE=np.array(sizes_hw, np.int32))
        return torch.from_dlpack(pixels.as_tensor()).permute(0, 2, 3, 1), np.array(geometry.as_tensor())


def stored_decoder(folder: Path, batch_size: int, threads: int, device_id: int | None) -> CombinedDecoder | None:
    """A decoder for the pipelines in `folder`; None where today's reads them."""
    from dalidet.builds.dali_pipeline import WatchedPipeline, start_with_full_batch

    if (folder / "geometry.dali").exists():
        return None
    serialized = (folder / "model.dali").read_bytes()
    pipeline = WatchedPipeline(serialized, batch_size=batch_size, threads=threads, device_id=device_id)
    start_with_full_batch(pipeline)
    return CombinedDecoder(pipeline)
