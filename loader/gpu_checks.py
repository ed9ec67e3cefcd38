"""Notices a GPU decoder that lacks memory, which DALI does not report.

nvImageCodec makes its decoders when a pipeline is opened. If one cannot be made, it only prints a line, and keeps
the decoder in use. A batch that is given to it counts as decoded, and holds whatever was in that memory before.
An allocation that fails later is printed too, and no batch is trusted during which that happened.
"""

import ctypes
import os
import random
import re
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from dalidet.builds.card import Card
from dalidet.errors import DalidetError
from dalidet.interfaces import Returned
from dalidet.loader.admission import Row
from dalidet.pipelines.ensembles.warmup import blank_sample

_DECODER_FAULT = re.compile(rb"\[nvjpeg\w*\] (Could not create nvjpeg decoder|.*(allocator fail\w+|CUDA error #2 ))")
_STDERR = 2
_WIDTH_OFFSET = 24  # in a std::ostream, as the 64-bit ABI of libstdc++ fixes it
_STEP = 31  # between the values that are compared

_listening = threading.Lock()
_colours = random.SystemRandom()  # which leaves the user's seeded generator alone


class DecoderFault(DalidetError):
    """Not an `InputError`, since no sample is at fault."""

    def __str__(self) -> str:
        advice = 'free some of its memory, lower batch_size, or pass device="cpu"'
        return f"the GPU's image decoder does not work, most likely for lack of memory ({self.args[0]}); {advice}"


@contextmanager
def hearing_decoder_faults() -> Iterator[None]:
    """Raises `DecoderFault` if nvImageCodec prints one in the block. Stderr is held back until its end."""
    with _listening, tempfile.TemporaryFile() as held, os.fdopen(os.dup(_STDERR), "wb") as stderr:
        try:
            os.dup2(held.fileno(), _STDERR)
            yield
        finally:
            os.dup2(stderr.fileno(), _STDERR)
            held.seek(0)
            stderr.write(printed := held.read())
    if found := _DECODER_FAULT.search(printed):
        raise DecoderFault(found[0].decode(errors="replace"))


class _Printing:
    """Tells whether C++ code has printed, which is how nvImageCodec does, without taking stderr from the program.

    Every write to `std::cerr` resets its field width to 0, and a width of 1 changes nothing that is written.
    """

    def __init__(self) -> None:
        cerr = ctypes.c_char.in_dll(ctypes.CDLL("libstdc++.so.6"), "_ZSt4cerr")
        self._width = ctypes.c_ssize_t.from_address(ctypes.addressof(cerr) + _WIDTH_OFFSET)
        self._count = 0
        self._lock = threading.Lock()

    def count(self) -> int:
        """It rises whenever something has been printed since the last call, by any thread."""
        with self._lock:
            if self._width.value == 0:
                self._count, self._width.value = self._count + 1, 1
            return self._count


_printing = _Printing()


def run_watched(run: Callable[[], Returned]) -> Returned:
    """If anything is printed meanwhile, it runs again, to hear whether that was a `DecoderFault`."""
    before = _printing.count()
    outputs = run()
    if _printing.count() == before:
        return outputs
    del outputs
    with hearing_decoder_faults():
        return run()


def check_full_batch(run: Callable[[list[Row]], Sequence[Any]], card: Card, batch_size: int) -> None:
    """Raises `DecoderFault` unless JPEGs come out as the same picture does from a PNG, which the CPU decodes.

    The colour is new each time, so that no picture that is left in memory can pass for it.
    """
    colour = (_colours.randrange(225, 256), _colours.randrange(40, 216), _colours.randrange(30))
    found, expected = (
        _some_pixels(run([Row(inputs=blank_sample(card, kind, colour))] * count))
        for kind, count in (("JPEG", batch_size), ("PNG", 1))
    )
    if not np.abs(found - expected).max() <= 0.05 * np.abs(expected).max():
        raise DecoderFault("a test picture came out wrong")


def _some_pixels(outputs: Sequence[Any]) -> Any:
    return np.array([np.asarray(one.as_cpu()).flat[::_STEP] for one in outputs[0]], np.float32)
