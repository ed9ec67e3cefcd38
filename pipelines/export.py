"""Exports the detector once for each set of weights and options, into the cache."""

import hashlib
import json
import logging
import warnings
from importlib.metadata import version
from pathlib import Path

import torch

from dalidet.card import Card
from dalidet.files import cache_folder, cached
from dalidet.pipelines import network
from dalidet.pipelines.checkpoint import Checkpoint
from dalidet.pipelines.tensors import DETECTOR_INPUTS, DETECTOR_OUTPUTS

log = logging.getLogger(__name__)


def export_detector(checkpoint: Checkpoint, card: Card) -> Path:
    """The file that holds the detector: from PIXELS and GEOMETRY to boxes in the original image."""
    name, save = ("model.pt2", _save_program) if card.engine == "compiled" else ("model.onnx", _save_onnx)
    path = cache_folder() / "exports" / f"{_cache_key(checkpoint, card)}-{name[6:]}" / name
    if not path.exists():
        log.info("Exporting %s; later builds reuse the result", checkpoint.source)
        with cached(path.parent) as scratch, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the exporters' notes to library authors
            save(_trace(checkpoint, card), scratch / name)
    return path


def _cache_key(checkpoint: Checkpoint, card: Card) -> str:
    facts = [
        card.model_dump(include={"weights_sha256", "precision", "max_detections"}),
        card.preprocessing.model_dump(include={"resize", "canvas_hw"}),
        (checkpoint.folder / "config.json").read_bytes().hex(),
        [version(library) for library in ("torch", "transformers", "onnxscript")],
        [Path(source).read_bytes().hex() for source in (__file__, network.__file__)],
    ]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:24]


def _trace(checkpoint: Checkpoint, card: Card) -> torch.export.ExportedProgram:
    height, width = card.preprocessing.canvas_hw or (224, 288)
    dtype = torch.float16 if card.precision == "fp16" else torch.float32
    # A batch of one would be taken for a fixed size.
    example = (torch.zeros(2, 3, height, width, dtype=dtype), torch.tensor([[height, width, 1.0, 1, 0, 0]] * 2))
    free = torch.export.Dim.DYNAMIC
    pixel_axes = [0] if card.preprocessing.canvas_hw else [0, 2, 3]
    with torch.no_grad():
        return torch.export.export(
            network.load_detector(checkpoint, card),
            example,
            dynamic_shapes=(dict.fromkeys(pixel_axes, free), {0: free}),
        )


def _save_program(program: torch.export.ExportedProgram, path: Path) -> None:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # this machine's paths
    program.example_inputs = None
    torch.export.save(program, path)


def _save_onnx(program: torch.export.ExportedProgram, path: Path) -> None:
    for chatty in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    exported = torch.onnx.export(
        program, input_names=DETECTOR_INPUTS, output_names=DETECTOR_OUTPUTS, opset_version=18, verbose=False
    )
    assert exported
    for node in exported.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    exported.save(path, external_data=False)
