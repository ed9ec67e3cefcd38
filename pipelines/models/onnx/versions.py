"""Keeps a file within what the ONNX Runtime of NVIDIA's image loads."""

import logging

import onnx

from dalidet.errors import InputError
from dalidet.pipelines.models.onnx.session import opset_of

log = logging.getLogger(__name__)

_OLDEST_OPSET = 11  # the first with every operator that the wrapper uses
_OLDEST_IR = 6  # older ones list weights as inputs
_NEWEST_IR, _NEWEST_OPSET = 13, 25  # of ONNX Runtime 1.24


def check_opset(model: onnx.ModelProto) -> None:
    opset = opset_of(model)
    if opset < _OLDEST_OPSET:
        raise InputError(f"it has opset {opset}; export it with opset {_OLDEST_OPSET} or later")
    if opset > _NEWEST_OPSET:
        log.warning("the file has opset %d, and NVIDIA's image loads only up to %d", opset, _NEWEST_OPSET)


def settle_ir_version(model: onnx.ModelProto) -> None:
    """Tools stamp a file with their own version. What a newer one adds also needs a newer opset, which is named."""
    model.ir_version = min(max(model.ir_version, _OLDEST_IR), _NEWEST_IR)
