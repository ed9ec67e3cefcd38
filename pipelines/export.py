"""Exports the detector once for each set of weights and options, into the cache."""

import gc
import hashlib
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import onnx
import torch

from dalidet.card import Card
from dalidet.files import cache_folder, cached
from dalidet.pipelines import network
from dalidet.pipelines.checkpoint import Checkpoint
from dalidet.pipelines.onnx_models.inspection import OnnxFile
from dalidet.pipelines.onnx_models.wrapping import wrap
from dalidet.pipelines.tensors import DETECTOR_INPUTS, DETECTOR_OUTPUTS

log = logging.getLogger(__name__)


def export_detector(checkpoint: Checkpoint, card: Card) -> Path:
    """The file that holds the detector: from PIXELS and GEOMETRY to boxes in the original image."""
    name, save = ("model.pt2", _save_program) if card.engine == "compiled" else ("model.onnx", _save_onnx)
    path = cache_folder() / "exports" / f"{_cache_key(checkpoint, card)}-{name[6:]}" / name
    if not path.exists():
        log.info("Exporting %s; later builds reuse the result", checkpoint.source)
        with cached(path.parent) as scratch, warnings.catch_warnings(), _rare_collections():
            warnings.simplefilter("ignore")  # the exporters' notes to library authors
            if isinstance(checkpoint.kind, OnnxFile):
                onnx.save(wrap(checkpoint.kind, card), scratch / name)
            else:
                save(_trace(checkpoint, card), scratch / name)
    return path


@contextmanager
def _rare_collections() -> Iterator[None]:
    """The exporters make millions of small objects, and lose a fifth of their time to the garbage collector."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _cache_key(checkpoint: Checkpoint, card: Card) -> str:
    here = Path(__file__).parent
    code = [Path(__file__), Path(network.__file__), *here.glob("families/*.py"), *here.glob("onnx_models/*.py")]
    facts = [
        card.model_dump(include={"weights_sha256", "precision", "max_detections", "onnx", "libraries"}),
        card.preprocessing.model_dump(include={"resize", "canvas_hw"}),
        [path.read_bytes().hex() for path in (*checkpoint.path.glob("config.json"), *sorted(code))],
        version("onnxscript"),
    ]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:24]


def _trace(checkpoint: Checkpoint, card: Card) -> torch.export.ExportedProgram:
    height, width = card.preprocessing.canvas_hw or (224, 288)
    dtype = torch.float16 if card.precision == "fp16" else torch.float32
    # A batch of one would be taken for a fixed size.
    example = (torch.zeros(2, 3, height, width, dtype=dtype), torch.tensor([[height, width, 1.0, 1, 0, 0]] * 2))
    free = torch.export.Dim.DYNAMIC
    pixel_axes = [0] if card.preprocessing.canvas_hw else [0, 2, 3]
    detector = network.load_detector(checkpoint, card, (height, width))
    library_code = sys.modules[type(detector.network).__module__]
    with (
        torch.no_grad(),
        mock.patch.object(library_code, "len", _symbolic_len, create=True),
        mock.patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"),  # assertions, which ONNX cannot hold
    ):
        return torch.export.export(detector, example, dynamic_shapes=(dict.fromkeys(pixel_axes, free), {0: free}))


def _symbolic_len(value: Sized) -> int:
    """RT-DETR takes its batch size from `len`, whose plain integer would fix that size in the export."""
    return value.shape[0] if isinstance(value, torch.Tensor) else len(value)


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
