"""Stops the Triton from pip from taking a paused worker for a dead one.

Its Python backend gives up on a worker that shows no sign of life for a second of the wall clock, and frees the batch.
A worker that was only paused goes on with that memory, which crashes the server. No flag sets this time, so our own
copy of the library gets another. The supervisor finds the workers that are really dead.
"""

import hashlib
import struct
from pathlib import Path

PATIENCE_S = 7 * 24 * 3600

_KNOWN_SHA256 = "08a47eb9cb120475442abebf283a910cf06053bc1322711aeb34f4d42f038cba"  # nvidia-pytriton 0.7.0, x86-64
# In StubLauncher::ReceiveMessageFromStub: what is added to the present time to make the deadline, in microseconds.
_PLACE, _NUMBER = 0x7E8FA, struct.Struct("<q")


def make_patient(library: Path) -> None:
    """Changes a copy of libtriton_python.so. Any but the known build is left as it is."""
    code = bytearray(library.read_bytes())
    if hashlib.sha256(code).hexdigest() == _KNOWN_SHA256:
        [for_one_second] = _NUMBER.unpack_from(code, _PLACE)
        _NUMBER.pack_into(code, _PLACE, for_one_second + (PATIENCE_S - 1) * 10**6)
        library.write_bytes(code)
