"""Settles what a recipe leaves open, from the checkpoint and the machine."""

from dalidet.card import Card, Device, Engine, Limits, Preprocessing, Scheduling
from dalidet.errors import InputError
from dalidet.pipelines.checkpoint import Checkpoint
from dalidet.pipelines.recipe import Recipe
from dalidet.server.machine import gpu_count


def plan(recipe: Recipe, checkpoint: Checkpoint) -> Card:
    device: Device = recipe.device or ("gpu" if gpu_count() else "cpu")
    precision = recipe.precision or ("fp16" if device == "gpu" else "fp32")
    if device == "cpu" and precision == "fp16":
        raise InputError("fp16 needs a GPU build; a CPU build runs in fp32")
    preprocessing = _preprocessing(recipe, checkpoint)
    engine = _engine(recipe.engine, device, fixed_shape=preprocessing.canvas_hw is not None)
    return Card(
        name=recipe.name,
        model=checkpoint.source,
        weights_sha256=checkpoint.weights_sha256,
        device=device,
        engine=engine,
        precision=precision,
        preprocessing=preprocessing,
        label_format=recipe.label_format,
        max_detections=recipe.max_detections,
        limits=Limits(max_file_bytes=recipe.max_file_bytes, max_pixels=recipe.max_pixels, max_boxes=recipe.max_boxes),
        scheduling=_scheduling(recipe, device, engine, batchable=preprocessing.canvas_hw is not None),
        class_names=checkpoint.class_names,
    )


def _engine(wanted: Engine | None, device: Device, *, fixed_shape: bool) -> Engine:
    if wanted is None:
        # A GPU build on a machine without one is meant for elsewhere, so it gets the portable engine.
        return "compiled" if device == "gpu" and fixed_shape and gpu_count() else "onnx"
    if wanted == "compiled" and not fixed_shape:
        raise InputError("the compiled engine needs a fixed canvas; use letterbox or stretch, or the onnx engine")
    if wanted == "tensorrt" and device == "cpu":
        raise InputError("the tensorrt engine needs a GPU build")
    return wanted


def _preprocessing(recipe: Recipe, checkpoint: Checkpoint) -> Preprocessing:
    own = checkpoint.preprocessing
    if recipe.resize == "checkpoint":
        if recipe.canvas:
            raise InputError("resize = checkpoint takes its sizes from the checkpoint; leave out the canvas")
        return own
    canvas_hw = recipe.canvas or own.canvas_hw or _canvas_for_edges(own)
    resize = recipe.resize or (own.resize if own.canvas_hw else "letterbox")
    return own.model_copy(update={"resize": resize, "canvas_hw": canvas_hw, "edges": None})


def _canvas_for_edges(own: Preprocessing) -> tuple[int, int]:
    """A square that shows a 4:3 photo at nearly the checkpoint's own scale: 1024 for DETR's 800 to 1333."""
    assert own.edges
    side = max(32, int(min(own.edges.shortest * 4 / 3, own.edges.longest)))
    step = 64 if side >= 256 else 32
    return (side // step * step,) * 2


def _scheduling(recipe: Recipe, device: Device, engine: Engine, *, batchable: bool) -> Scheduling:
    if not batchable and (recipe.max_batch_size or 1) > 1:
        raise InputError("at the checkpoint's own sizes images differ in shape, so max_batch_size must be 1")
    on_gpu = device == "gpu"
    usual_batch_size = 4 if not on_gpu else 32 if engine == "compiled" else 16  # see docs/performance.md
    return Scheduling(
        max_batch_size=recipe.max_batch_size or (usual_batch_size if batchable else 1),
        instances=recipe.instances or 1,  # processes take a GPU in turns, which costs more than it overlaps
        max_queue_size=recipe.max_queue_size or (256 if on_gpu else 64),
    )
