"""The rules of NVIDIA's native DALI backend, so that our adapter accepts nothing that it would refuse or mangle."""

import ctypes
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nvidia.dali
from nvidia.dali import types

_TRITON_TYPES = {
    int(getattr(types.DALIDataType, dali)): f"TYPE_{triton}"
    for dali, triton in {
        **{name: name for name in ("UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64", "BOOL")},
        "FLOAT16": "FP16",
        "FLOAT": "FP32",
        "FLOAT64": "FP64",
    }.items()
}


@dataclass(frozen=True)
class Port:
    """An input or output of a pipeline. None stands for a property that it does not declare."""

    name: str
    data_type: str | None
    rank: int | None


def check_model(config: dict[str, Any], serialized: bytes, device_id: int | None) -> None:
    """Raises `ValueError` with the first rule that the model breaks."""
    for tensor in (*config["input"], *config["output"]):
        if tensor.get("optional"):
            raise ValueError(f"{tensor['name']} is optional, which aborts the native DALI backend")
        if tensor["data_type"] == "TYPE_STRING":
            raise ValueError(f"{tensor['name']} is a string, which the native DALI backend garbles; use UINT8")
        if not tensor.get("reshape", {"shape": tensor["dims"]}).get("shape"):
            raise ValueError(f"{tensor['name']} is a scalar, which the native DALI backend refuses; use dims [1]")
    inputs, outputs = read_ports(serialized, device_id)
    declared = {tensor["name"]: tensor for tensor in config["input"]}
    if sorted(declared) != (used := sorted(port.name for port in inputs)):
        raise ValueError(f"the config has the inputs {sorted(declared)}, but the pipeline uses {used}")
    if len(config["output"]) != len(outputs):
        raise ValueError(f"the config has {len(config['output'])} outputs, but the pipeline has {len(outputs)}")
    for port in inputs:
        _check_port(declared[port.name], port)
    for tensor, port in zip(config["output"], outputs, strict=True):  # matched by position, not by name
        _check_port(tensor, port)


def _check_port(tensor: dict[str, Any], port: Port) -> None:
    if port.data_type not in (None, tensor["data_type"]):
        raise ValueError(f"{tensor['name']} is {tensor['data_type']} in the config, {port.data_type} in the pipeline")
    if port.rank not in (None, len(tensor["dims"])):
        raise ValueError(f"{tensor['name']} has rank {len(tensor['dims'])} in the config, {port.rank} in the pipeline")


class _Parameters(ctypes.Structure):
    """`daliPipelineParams_t` of dali.h. `present` has one bit for each field that is set."""

    _fields_ = (
        ("present", ctypes.c_uint64),
        ("max_batch_size", ctypes.c_int),
        ("num_threads", ctypes.c_int),
        ("device_id", ctypes.c_int),
        ("seed", ctypes.c_int64),
        ("exec_type", ctypes.c_int),
        ("unset", ctypes.c_byte * 64),
    )


class _Description(ctypes.Structure):
    """`daliPipelineIODesc_t` of dali.h."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("device", ctypes.c_int),
        ("present", ctypes.c_uint),
        ("dtype", ctypes.c_int),
        ("ndim", ctypes.c_int),
        ("layout", ctypes.c_char_p),
    )


def read_ports(serialized: bytes, device_id: int | None) -> tuple[list[Port], list[Port]]:
    """Builds the pipeline on the legacy executor, as the native backend does, and lists inputs and outputs.

    DALI's Python API cannot list a deserialized pipeline's inputs, so this uses its C API.
    """
    library = ctypes.CDLL(str(Path(nvidia.dali.__file__).with_name("libdali.so")))
    library.daliGetLastErrorMessage.restype = ctypes.c_char_p

    def call(function: str, *arguments: object) -> None:
        if getattr(library, function)(*arguments) < 0:
            cause = library.daliGetLastErrorMessage().decode(errors="replace").partition("Stacktrace")[0].strip()
            raise ValueError(f"the native DALI backend could not load this pipeline: {cause}")

    def ports(count_function: str, describe_function: str) -> list[Port]:
        count, found, result = ctypes.c_int(), _Description(), []
        call(count_function, handle, ctypes.byref(count))
        for index in range(count.value):
            call(describe_function, handle, ctypes.byref(found), index)
            data_type = _TRITON_TYPES.get(found.dtype) if found.present & 1 else None
            result.append(Port(found.name.decode(), data_type, found.ndim if found.present & 2 else None))
        return result

    present = 0b10011 if device_id is None else 0b10111
    parameters = _Parameters(present, max_batch_size=1, num_threads=1, device_id=device_id or 0, exec_type=0)
    handle = ctypes.c_void_p()
    length = ctypes.c_size_t(len(serialized))
    call("daliPipelineDeserialize", ctypes.byref(handle), serialized, length, ctypes.byref(parameters))
    try:
        call("daliPipelineBuild", handle)
        return (
            ports("daliPipelineGetInputCount", "daliPipelineGetInputDescByIdx"),
            ports("daliPipelineGetOutputCount", "daliPipelineGetOutputDesc"),
        )
    finally:
        library.daliPipelineDestroy(handle)
