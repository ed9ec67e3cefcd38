"""Further processes of this Python, which exchange pickles with their parent.

They are plain subprocesses, because `multiprocessing` would run the caller's script again in each.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

Child = subprocess.Popen[bytes]


def start_child(
    main: Callable[[], None], *, environment: Mapping[str, str] = {}, descriptors: Sequence[int] = ()
) -> Child:
    """Runs `main`, a function of a module, in a session of its own, so that Ctrl-C reaches only the parent."""
    return subprocess.Popen(
        [sys.executable, "-c", f"from {main.__module__} import {main.__name__} as main; main()"],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1", **environment},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        pass_fds=descriptors,
        start_new_session=True,
    )


def kill_child(child: Child) -> None:
    """Leaves its output to whoever reads that."""
    child.kill()
    child.wait()
    with contextlib.suppress(OSError):
        assert child.stdin
        child.stdin.close()


def write_message(pipe: Any, message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def read_messages(pipe: IO[bytes]) -> Iterator[Any]:
    """Until the other process closes the pipe or dies."""
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(pipe)
