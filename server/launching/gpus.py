"""Which of this machine's GPUs a server gets. Triton loads every model onto each."""

import logging
import os
from collections.abc import Sequence

from dalidet import machine
from dalidet.errors import InputError, ServerError
from dalidet.machine import Gpu

log = logging.getLogger(__name__)

_VISIBLE = "CUDA_VISIBLE_DEVICES"
NO_GPUS = {_VISIBLE: ""}  # Triton takes memory on every GPU that it sees, even if no model runs there


def choose_gpus(wanted: Sequence[int] | None, *, native: bool) -> list[Gpu]:
    """Those `wanted`, counted as nvidia-smi does among the visible ones, or else all that will do.

    NVIDIA's image brings its own CUDA, and is the judge of the driver.
    """
    gpus = machine.gpus()
    if not gpus:
        raise ServerError(
            f"this repository was built for a GPU, and CUDA finds none here; check nvidia-smi and {_VISIBLE}, "
            "or build again with --device cpu"
        )
    if wanted is not None:
        if not wanted or len(set(wanted)) < len(wanted) or not set(wanted) <= set(range(len(gpus))):
            listed = ", ".join(f"{number} ({gpu.name})" for number, gpu in enumerate(gpus))
            raise InputError(f"--gpus names each GPU once, of {listed}; not {','.join(map(str, wanted))!r}")
        gpus = [gpus[number] for number in wanted]
    if not native and (cause := machine.too_old(gpus)):
        gpus = machine.usable_gpus()
        if wanted is not None or not gpus:
            raise ServerError(f"{cause}; build again with --device cpu to serve without it")
        log.warning("a GPU is left out: %s", cause)
    return gpus


def showing_only(gpus: Sequence[Gpu]) -> dict[str, str]:
    """The environment for a process that is to see just these."""
    if len(gpus) in (0, machine.gpu_count()):
        return {}
    visible = os.environ[_VISIBLE].split(",") if _VISIBLE in os.environ else range(machine.gpu_count())
    return {_VISIBLE: ",".join(str(visible[gpu.ordinal]).strip() for gpu in gpus)}
