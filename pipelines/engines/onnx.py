"""The portable engine: one ONNX file, for ONNX Runtime."""

import logging
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from tritonclient.grpc.model_config_pb2 import ModelConfig

from dalidet.builds.card import Card
from dalidet.builds.engines import padded_batch_sizes
from dalidet.errors import InputError
from dalidet.pipelines.engines import Builder, trial_photos
from dalidet.pipelines.models import ModelSource

if TYPE_CHECKING:
    from onnx import ModelProto

log = logging.getLogger(__name__)


def _configure(config: ModelConfig, card: Card) -> None:
    for tensor in config.input:
        tensor.allow_ragged_batch = False  # the native backend would flatten a ragged input
    if card.device == "gpu":
        config.parameters["FORCE_CPU_ONLY_INPUT_TENSORS"].string_value = "no"
        config.parameters["intra_op_thread_count"].string_value = "1"
        # cuDNN's heuristic choice: the default search takes seconds for each new batch size.
        config.parameters["cudnn_conv_algo_search"].string_value = "1"
        cuda = config.optimization.execution_accelerators.gpu_execution_accelerator.add(name="cuda")
        cuda.parameters["use_tf32"] = "0"  # it would round fp32 layers to fp16's ten bits


def _save(source: ModelSource, card: Card, path: Path) -> None:
    import onnx

    from dalidet.pipelines.models.onnx.rewrites.guard import add_guard

    source.save_onnx(card, path)
    model = onnx.load(path)
    if card.onnx:
        _try(model, card)
    add_guard(model)
    onnx.save(model, path)


def _try(model: "ModelProto", card: Card) -> None:
    """A user's file has run alone, but not yet with the nodes that the build puts around it."""
    from dalidet.pipelines.models.onnx.session import dtype_of, open_session

    pixels = trial_photos(card)[:1].astype(dtype_of(model.graph.input[0]))
    try:
        open_session(model).run(
            None, {"PIXELS": pixels, "GEOMETRY": np.array([[*pixels.shape[2:], 1, 1, 0, 0]], np.float32)}
        )
    except Exception as error:  # ONNX Runtime's errors share no base class
        cause = " ".join(str(error).split())[:400]
        raise InputError(f"{card.model} does not run as the server would run it: {cause}") from None


def _place(export: Path, card: Card, path: Path) -> None:
    import onnx

    from dalidet.pipelines.models.onnx.rewrites.branches import with_branches
    from dalidet.pipelines.models.onnx.rewrites.cropping import one_by_one
    from dalidet.pipelines.models.onnx.rewrites.placement import keep_on_gpu

    model = onnx.load(export)
    if card.device == "cpu":
        is_changed = not card.crops_padding and _suit_cpu(model, card)
        if card.crops_padding or card.shapes_hw:
            onnx.save(one_by_one(model, card), path)
        elif is_changed:
            onnx.save(model, path)
        else:
            shutil.copyfile(export, path)
        return
    if on_cpu := keep_on_gpu(model):
        log.warning(
            "%s will be slow on a GPU: ONNX Runtime may run its %s on the CPU. Export it with opset 18, not quantised",
            card.model,
            " and ".join(on_cpu),
        )
    if card.shapes_hw:  # with the canvas declared, every shape within a branch is known at load
        for axis, side in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], card.shapes_hw[-1], strict=True):
            axis.dim_value = side
    sizes = padded_batch_sizes(card.scheduling.max_batch_size)
    onnx.save(with_branches(model, sizes, card.shapes_hw) if len(sizes) > 1 or card.shapes_hw else model, path)


def _suit_cpu(model: "ModelProto", card: Card) -> bool:
    """False if nothing was changed."""
    from dalidet.pipelines.models.onnx.rewrites.channels import cut_convolutions
    from dalidet.pipelines.models.onnx.rewrites.softmax import spell_out_softmax

    is_cut = bool(card.onnx) and cut_convolutions(model)
    return spell_out_softmax(model) or is_cut


BUILDER = Builder(_save, _configure, _place)
