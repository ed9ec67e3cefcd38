"""Settles what a recipe leaves open, from the checkpoint and the machine."""

import logging
import math
from importlib.metadata import version

from dalidet import __version__, machine
from dalidet.builds.card import Card, Device, Limits, Precision, Scheduling
from dalidet.builds.engines import ENGINES, Engine
from dalidet.errors import InputError
from dalidet.pipelines.models import ModelSource, NoProgram
from dalidet.pipelines.models.onnx.tasks.masks import logits_for
from dalidet.pipelines.recipe import MOST_DETECTIONS, Recipe
from dalidet.pipelines.shapes import Shapes, shapes_of

log = logging.getLogger(__name__)

_CPU_BATCH_SIZE = 4
_FEWEST_DETECTIONS = 100  # by default, so that the tensors of small models share one shape
_AERIAL_BOXES = 3000  # labels of one picture: a harbour or a car park has many more than the usual limit
_SMALL_CANVAS_PIXELS = 640 * 640
_GPU_BYTES_PER_PIXEL = {"fp16": 220, "fp32": 440}  # of the canvas, for each image of a batch: DETR's, the largest


def plan(recipe: Recipe, source: ModelSource, no_program: NoProgram | None = None) -> Card:
    """`no_program` is why the program of an earlier plan failed."""
    device: Device = recipe.device or _device_here()
    if recipe.sample and not source.preprocessing.canvas_hw:
        raise InputError("the [sample] options need a fixed canvas; set resize to letterbox or stretch")
    if device == "cpu" and recipe.precision == "fp16":
        raise InputError("fp16 needs a GPU build; a CPU build runs in fp32")
    engine, precision = _engine_and_precision(recipe, device, source, no_program)
    pixel_type = (source.own_precision or precision) if device == "gpu" else "fp32"
    max_detections = recipe.max_detections or min(max(source.max_detections, _FEWEST_DETECTIONS), MOST_DETECTIONS)
    keeps_all = max_detections >= source.max_detections and not source.finds_more
    shapes_hw = shapes_of(source, engine, device)
    is_aerial = source.task == "oriented" and "max_boxes" not in recipe.model_fields_set
    max_boxes = _AERIAL_BOXES if is_aerial else recipe.max_boxes
    return Card(
        name=recipe.name,
        model=source.name,
        weights_sha256=source.weights_sha256,
        device=device,
        engine=engine,
        precision=precision,
        pixel_precision=None if pixel_type == precision else pixel_type,
        shapes_hw=shapes_hw,
        preprocessing=source.preprocessing,
        label_format=recipe.label_format,
        max_detections=max_detections,
        own_max_detections=None if keeps_all else source.max_detections,
        limits=Limits(max_file_bytes=recipe.max_file_bytes, max_pixels=recipe.max_pixels, max_boxes=max_boxes),
        scheduling=_scheduling(recipe, device, ENGINES[engine], precision, source, shapes_hw),
        class_names=source.class_names,
        columns=source.columns,
        task=source.task,
        skeleton=source.skeleton,
        mask_logits=logits_for(source.preprocessing.largest_hw(), max_detections) if source.task == "masks" else 0,
        onnx=source.onnx,
        sample=recipe.sample,
        recipe=recipe.model_dump(mode="json", exclude_unset=True, exclude_none=True),
        libraries=_libraries(source, ENGINES[engine]),
    )


def _device_here() -> Device:
    if machine.usable_gpus():
        return "gpu"
    if cause := machine.too_old(machine.gpus()):
        log.warning("building for the CPU: %s", cause)
    return "cpu"


def _libraries(source: ModelSource, engine: Engine) -> dict[str, str]:
    import nvidia.dali

    used = (*source.libraries, "torch") if engine.runs_program else source.libraries
    return {"dalidet": __version__, "dali": nvidia.dali.__version__} | {name: version(name) for name in used}


def _engine_and_precision(
    recipe: Recipe, device: Device, source: ModelSource, no_program: NoProgram | None
) -> tuple[str, Precision]:
    fixed_canvas = source.preprocessing.canvas_hw is not None
    # A GPU build on a machine without one is meant for elsewhere, so it gets the portable engine.
    name = recipe.engine or ("compiled" if device == "gpu" and fixed_canvas and machine.usable_gpus() else "onnx")
    if ENGINES[name].needs_fixed_canvas and not fixed_canvas:
        raise InputError(f"the {name} engine needs a fixed canvas; use letterbox or stretch, or the onnx engine")
    if ENGINES[name].needs_gpu and device == "cpu":
        raise InputError(f"the {name} engine needs a GPU build")
    usual: Precision = "fp16" if device == "gpu" else "fp32"
    if ENGINES[name].runs_program:
        try:
            if no_program:
                raise no_program
            return name, _checked_precision(source, recipe.precision or usual, may_widen=not recipe.precision)
        except NoProgram as cause:
            if recipe.engine:
                raise InputError(f"{source.name} cannot be compiled: {cause}; build with --engine onnx") from None
            log.warning("%s gets the onnx engine, which is several times slower: %s", source.name, cause)
            name = "onnx"
    if source.own_precision is None:
        return name, recipe.precision or usual
    own = source.own_precision if device == "gpu" else "fp32"
    if recipe.precision not in (None, own):
        raise InputError(f"the {name} engine keeps an ONNX file's precision, and this file's input is {own}")
    return name, own


def _checked_precision(source: ModelSource, precision: Precision, *, may_widen: bool) -> Precision:
    """`precision` or, if the model agrees with itself only there and that is allowed, fp32."""
    source.check_program("fp32")
    if precision == "fp16":
        try:
            source.check_program("fp16")
        except NoProgram as cause:
            if not may_widen:
                raise
            log.warning("%s runs in fp32, which is several times slower: %s", source.name, cause)
            return "fp32"
    return precision


def _scheduling(
    recipe: Recipe, device: Device, engine: Engine, precision: Precision, source: ModelSource, shapes_hw: Shapes
) -> Scheduling:
    wanted, canvas_hw = recipe.max_batch_size, source.preprocessing.canvas_hw
    if canvas_hw is None:
        if (wanted or 1) > 1:
            raise InputError("at the checkpoint's own sizes images differ in shape, so max_batch_size must be 1")
        usual = 1
    elif device == "gpu":
        pixels, (on_small, on_large) = math.prod(shapes_hw[-1] if shapes_hw else canvas_hw), engine.gpu_batch_sizes
        usual = on_small if pixels <= _SMALL_CANVAS_PIXELS else on_large
        usual = _fitting_batch_size(usual, pixels * _GPU_BYTES_PER_PIXEL[precision])
    else:
        usual = _CPU_BATCH_SIZE
    return Scheduling(
        max_batch_size=(wanted or usual) if engine.runs_program else source.onnx_batch_size(usual, wanted),
        # Processes take a GPU in turns, which costs more than it overlaps. For a CPU, see ensembles/configs.py.
        instances=recipe.instances or (2 if device == "cpu" and not engine.decodes else 1),
        max_queue_size=recipe.max_queue_size or (256 if device == "gpu" else 64),
    )


def _fitting_batch_size(size: int, bytes_per_image: int) -> int:
    """Halved until a batch takes at most half of this machine's GPU, which leaves room for a second version."""
    memory = machine.gpu_memory_bytes()
    while memory and size > 1 and size * bytes_per_image > memory / 2:
        size //= 2
    return size
