"""Opens an ONNX file, tries it on real photos, and refuses a recipe that does not fit it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from dalidet.boxes import corners_of, layout_of
from dalidet.builds.card import OnnxSettings, Preprocessing
from dalidet.errors import InputError
from dalidet.pipelines.models import STRIDE
from dalidet.pipelines.models.onnx.heads import Array, Candidates, Readout
from dalidet.pipelines.models.onnx.heads.choice import Chooser
from dalidet.pipelines.models.onnx.heads.in_numpy import compute_candidates
from dalidet.pipelines.models.onnx.heads.reading import Reading
from dalidet.pipelines.models.onnx.inputs import Inputs, read_inputs
from dalidet.pipelines.models.onnx.metadata import Metadata
from dalidet.pipelines.models.onnx.photos import photo_pixels
from dalidet.pipelines.models.onnx.probes import Probe
from dalidet.pipelines.models.onnx.session import SessionRunner, operators_of
from dalidet.pipelines.models.onnx.tasks.ultralytics import FileTask, split_rows, task_of
from dalidet.pipelines.models.onnx.versions import settle_ir_version, settle_opset
from dalidet.pipelines.recipe import Recipe

USUAL_DETECTIONS = 300  # Ultralytics' `max_det`

_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE, onnx.TensorProto.UNDEFINED)


@dataclass(frozen=True)
class OnnxFile:
    model: onnx.ModelProto
    sha256: str
    chooser: Chooser
    reading: Reading
    probe: Probe
    preprocessing: Preprocessing

    @property
    def outputs(self) -> Readout:
        return self.reading.outputs

    @property
    def task(self) -> FileTask:
        return self.outputs.task

    @property
    def inputs(self) -> Inputs:
        return self.outputs.inputs

    @property
    def settings(self) -> OnnxSettings:
        """The recipe's, with the head and its tensors settled."""
        return self.reading.settings

    @property
    def fixed_batch(self) -> int | None:
        return self.inputs.fixed_batch if self.reading.layout.has_batch_axis else 1

    @property
    def max_detections(self) -> int:
        """The model's own limit: all of its rows if it chooses its boxes itself, and otherwise the usual one."""
        if self.reading.needs_nms:
            return self.reading.exporter.max_detections or USUAL_DETECTIONS
        return max(self.probe.rows, USUAL_DETECTIONS) if self.reading.rows_may_vary else self.probe.rows

    @property
    def why_whole_canvas(self) -> str | None:
        """What keeps it from running on a part of the canvas, if anything does."""
        inputs, layout = self.inputs, self.reading.layout
        causes = {
            "the file's size is fixed": not inputs.has_free_size,
            "a stretched image has no padding": self.preprocessing.resize == "stretch",
            "the file takes a fixed batch": (inputs.fixed_batch or 1) > 1,
            "the file's inputs or boxes depend on the size of the canvas": bool(
                inputs.further or layout.coding or layout_of(layout.box_format)[1]
            ),
            f"the canvas is no multiple of {self._cell}": any(side % self._cell for side in inputs.canvas_hw),
        }
        return next((cause for cause, holds in causes.items() if holds), None)

    @property
    def stride(self) -> int | None:
        """See `ModelSource`. A free size proves little, so unless the recipe asks, the file must state its stride."""
        is_wanted = self.outputs.metadata.stride if self.settings.rect is None else self.settings.rect
        return self._cell if is_wanted and not self.why_whole_canvas else None

    @property
    def _cell(self) -> int:
        return max(STRIDE, self.outputs.metadata.stride or 0)

    @property
    def misreading(self) -> str | None:
        return self.reading.misreading

    def run(self, pixels: Array) -> dict[str, Array]:
        """Every output, for one image of (3, H, W)."""
        return self.chooser.run(np.stack([pixels] * (self.fixed_batch or 1)))

    def candidates(self, arrays: dict[str, Array]) -> Candidates[Array]:
        """Before any NMS, with the boxes as corners on the canvas."""
        layout = self.reading.layout
        found = compute_candidates(layout, arrays)
        return found._replace(boxes=corners_of(found.boxes, layout.box_format, self.inputs.canvas_hw))


def open_onnx(path: Path, recipe: Recipe, *, name: Path | None = None) -> OnnxFile:
    """`name` is what a message calls the file, if the user does not know it by its path."""
    with _naming(name or path):
        model, sha256, chooser = _load(path, recipe)
        reading = chooser.choose()
        probe = Probe(reading.answers, reading.layout)
        return OnnxFile(
            model, sha256, chooser, reading, probe, reading.preprocessing(_resize(recipe, reading, chooser))
        )


def chooser_of(path: Path, recipe: Recipe) -> Chooser:
    """The ways to read a file. This works where `open_onnx` would ask for a choice or for `resize`."""
    with _naming(path):
        return _load(path, recipe)[2]


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _load(path: Path, recipe: Recipe) -> tuple[onnx.ModelProto, str, Chooser]:
    try:
        model = onnx.load(path)
    except Exception as error:  # protobuf's, the file system's and ONNX's errors share no base class
        raise InputError(f"it cannot be read as ONNX: {error}") from None
    sha256 = hashlib.sha256(model.SerializeToString()).hexdigest()
    settings = recipe.onnx or OnnxSettings()
    metadata = Metadata({entry.key: entry.value for entry in model.metadata_props}, "TopK" in operators_of(model))
    metadata.require_detector()
    settle_opset(model)
    settle_ir_version(model)
    inputs = read_inputs(model, recipe, metadata)
    class_names = _class_names(settings, metadata)
    split_rows(model, metadata, len(class_names))
    run = SessionRunner(model, inputs.feed)
    arrays, batch = _first_run(run, inputs)
    task = task_of(metadata, {name: array.shape for name, array in arrays.items()}, class_names)
    outputs = Readout(
        arrays={name: array for name, array in arrays.items() if name not in task.outputs},
        batch=batch,
        integers=frozenset(one.name for one in model.graph.output if one.type.tensor_type.elem_type not in _FLOATS),
        operators=operators_of(model),
        inputs=inputs,
        class_names=class_names,
        metadata=metadata,
        settings=settings,
        task=task,
    )
    return model, sha256, Chooser(outputs, run)


def _first_run(run: SessionRunner, inputs: Inputs) -> tuple[dict[str, Array], int]:
    """Declared shapes are often missing or wrong, so they are taken from a run. Two images show the batch axis."""
    photos = photo_pixels(Preprocessing(resize="stretch", canvas_hw=inputs.canvas_hw))
    photos *= 255 if inputs.dtype == np.uint8 else 1
    if not inputs.fixed_batch:
        with suppress(InputError):  # many an input takes any batch only in name
            arrays = run(photos)
            if any(rows.ndim >= 3 and len(rows) == len(photos) for rows in arrays.values()):
                return arrays, len(photos)
    batch = inputs.fixed_batch or 1
    return run(photos[np.arange(batch) % len(photos)]), batch


def _class_names(settings: OnnxSettings, metadata: Metadata) -> dict[int, str]:
    names = settings.names or metadata.literal("names")
    numbered = dict(enumerate(names)) if isinstance(names, list) else names
    if not (numbered and isinstance(numbered, dict) and all(str(number).isdecimal() for number in numbered)):
        raise InputError("its metadata has no class names; list them under [onnx] in the recipe: names = [...]")
    return {int(number): str(name) for number, name in numbered.items()}


def _resize(recipe: Recipe, reading: Reading, chooser: Chooser) -> str:
    resize = recipe.resize or reading.exporter.preprocessing.get("resize")
    if not resize and reading.misreading:  # the right reading may know its resize
        raise InputError(f"{reading.misreading}{chooser.advice()}")
    if resize not in ("letterbox", "stretch"):
        raise InputError("it does not say how to resize; set resize to letterbox or stretch, as in training")
    return str(resize)
