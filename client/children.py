"""Further processes of this Python, which exchange pickles with their parent.

They are plain subprocesses, because `multiprocessing` would run the caller's script again in each.
"""

import contextlib
import itertools
import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

from dalidet.errors import DalidetError
from dalidet.interfaces import Returned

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


def map_in_children(function: Callable[[Any], Returned], items: Iterable[Any], processes: int) -> Iterator[Returned]:
    """As `map`, where `function` can be pickled. Each process holds one item at a time."""
    with contextlib.ExitStack() as stack:
        children = []
        for _ in range(processes):
            children.append(stack.enter_context(start_child(_apply_each)))
            stack.callback(kill_child, children[-1])
        busy: deque[Child] = deque()
        for child, item in zip(itertools.cycle(children), items):
            if len(busy) == processes:
                yield _result_from(busy.popleft())
            with contextlib.suppress(BrokenPipeError):  # its output ends too
                write_message(child.stdin, (function, item))
            busy.append(child)
        yield from map(_result_from, busy)


def _result_from(child: Child) -> Any:
    assert child.stdout
    for result in read_messages(child.stdout):
        return result
    raise DalidetError(
        f"a helper process ended with status {child.wait()}; if memory was short, free some and try again"
    )


def _apply_each() -> None:
    with contextlib.suppress(BrokenPipeError):  # the parent has gone
        for function, item in read_messages(sys.stdin.buffer):
            write_message(sys.stdout.buffer, function(item))
