"""Notices a GPU decoder that lacks memory, which DALI does not report.

nvImageCodec makes its decoders when a pipeline is opened. If one cannot be made, it only prints a line, and keeps
the decoder in use. A batch that is given to it counts as decoded, and holds whatever was in that memory before.
An allocation that fails later is printed too, and no batch is trusted during which that happened.
"""

import ctypes
import functools
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dalidet.errors import DalidetError
from dalidet.interfaces import Returned

DECODER_FAULT = re.compile(rb"\[nvjpeg\w*\] (Could not create nvjpeg decoder|.*(allocator fail\w+|CUDA error #2 ))")
_STDERR, _CERR = 2, "_ZSt4cerr"
_WIDTH_OFFSET = 24  # in a std::ostream, as the 64-bit ABI of libstdc++ fixes it

_listening = threading.Lock()


class DecoderFault(DalidetError):
    """Not an `InputError`, since no sample is at fault."""

    def __str__(self) -> str:
        advice = "free some of its memory, lower the batch size, or use the CPU"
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
    if found := DECODER_FAULT.search(printed):
        raise DecoderFault(found[0].decode(errors="replace"))


class _Printing:
    """Tells whether C++ code has printed, which is how nvImageCodec does, without taking stderr from the program.

    Every write to `std::cerr` resets its field width to 0, and a width of 1 changes nothing that is written.
    """

    def __init__(self) -> None:
        # A program in C++, such as a worker of Triton's, holds the object itself in place of the library.
        program = ctypes.CDLL(None)
        cerr = ctypes.c_char.in_dll(program if hasattr(program, _CERR) else ctypes.CDLL("libstdc++.so.6"), _CERR)
        self._width = ctypes.c_ssize_t.from_address(ctypes.addressof(cerr) + _WIDTH_OFFSET)
        self._count = 0
        self._lock = threading.Lock()

    def count(self) -> int:
        """It rises whenever something has been printed since the last call, by any thread."""
        with self._lock:
            if self._width.value == 0:
                self._count, self._width.value = self._count + 1, 1
            return self._count


_printing = functools.cache(_Printing)


def run_watched(run: Callable[[], Returned]) -> Returned:
    """If anything is printed meanwhile, it runs again, to hear whether that was a `DecoderFault`."""
    before = _printing().count()
    outputs = run()
    if _printing().count() == before:
        return outputs
    del outputs
    with hearing_decoder_faults():
        return run()
