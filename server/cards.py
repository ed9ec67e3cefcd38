"""Which of this machine's GPUs a server gets. Triton loads every model onto each."""

import logging
import os
from collections.abc import Sequence

from dalidet import machine
from dalidet.errors import InputError, ServerError
from dalidet.machine import Gpu

log = logging.getLogger(__name__)

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def choose_cards(wanted: Sequence[int] | None, *, native: bool) -> list[Gpu]:
    """Those `wanted`, counted as nvidia-smi does among the visible ones, or else all that will do.

    NVIDIA's image brings its own CUDA, and is the judge of the driver.
    """
    cards = machine.gpus()
    if not cards:
        raise ServerError(
            f"this repository was built for a GPU, and CUDA finds none here; check nvidia-smi and {_VISIBLE}, "
            "or build again with --device cpu"
        )
    if wanted is not None:
        if not wanted or len(set(wanted)) < len(wanted) or not set(wanted) <= set(range(len(cards))):
            listed = ", ".join(f"{number} ({gpu.name})" for number, gpu in enumerate(cards))
            raise InputError(f"--gpus names each card once, of {listed}; not {','.join(map(str, wanted))!r}")
        cards = [cards[number] for number in wanted]
    if not native and (cause := machine.too_old(cards)):
        if wanted is not None or not (cards := machine.usable_gpus()):
            raise ServerError(f"{cause}; build again with --device cpu to serve without it")
        log.warning("a GPU is left out: %s", cause)
    return cards


def showing_only(cards: Sequence[Gpu]) -> dict[str, str]:
    """The environment for a process that is to see just these."""
    if len(cards) in (0, machine.gpu_count()):
        return {}
    visible = os.environ[_VISIBLE].split(",") if _VISIBLE in os.environ else range(machine.gpu_count())
    return {_VISIBLE: ",".join(str(visible[gpu.ordinal]).strip() for gpu in cards)}
