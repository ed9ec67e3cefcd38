"""What the steps that take a caller's request have in common."""

import ctypes
import json
import mmap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from . import BUILD_PARAMETER, OTHER_BUILD, Overload, Refusal

_KEPT_BYTES = 2**25


def check_build(request: Any, rules: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the request's parameters, among which a client may name the build that it expects.

    Another version of that build may answer, since that shows in the answer.
    """
    parameters: dict[str, Any] = json.loads(request.parameters() or "{}")
    version, _, fingerprint = str(parameters.get(BUILD_PARAMETER, "")).partition(":")
    if version == str(rules["version"]) and fingerprint != rules["build"]:
        raise Overload(OTHER_BUILD)
    return parameters


def refusal_of(error: Refusal | Overload) -> Any:
    code = pb_utils.TritonError.INVALID_ARG if isinstance(error, Refusal) else pb_utils.TritonError.UNAVAILABLE
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error), code))


def take_inputs(requests: Sequence[Any]) -> list[dict[str, Any]]:
    """A copy of each request's inputs. Those of a large batch cannot be read again, since their pages are freed.

    Triton copies them into /dev/shm before we can refuse them, and itself never gives that memory back. Freeing it
    before any answer lets a refused caller who sends again find the room.
    """
    copies = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
    if sum(array.nbytes for inputs in copies for array in inputs.values()) > _KEPT_BYTES:
        for request in requests:
            for tensor in request.inputs():
                if all(tensor.shape()):
                    _free_pages(np.from_dlpack(tensor))
    return copies


def _free_pages(array: Any) -> None:
    start = -(-array.ctypes.data // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (array.ctypes.data + array.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < end:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_REMOVE)
