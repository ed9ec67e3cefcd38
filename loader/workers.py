"""Runs admission ahead of the decoder. It is Python, so in a thread it shares the GIL with the training loop."""

import gc
import itertools
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

from dalidet.admit import memory_file
from dalidet.interfaces import Returned
from dalidet.loader.admission import Admission, Row
from dalidet.loader.order import Step

Pending = Callable[[], list[Row]]  # waits for a step's rows

_admission: Admission  # in a worker process


def ahead(values: Iterable[Returned], depth: int) -> Iterator[Returned]:
    """The same values, taken from their iterator `depth` early."""
    waiting: deque[Returned] = deque()
    for value in values:
        waiting.append(value)
        if len(waiting) > depth:
            yield waiting.popleft()
    while waiting:
        yield waiting.popleft()


def start_workers(stack: ExitStack, admission: Admission, count: int, in_flight: int) -> Callable[[Step], Pending]:
    """`count` processes, or for 0 a thread, until `stack` closes. At most `in_flight` steps may be pending."""
    if not count or multiprocessing.current_process().daemon:  # which may have no children
        thread = ThreadPoolExecutor(1, "dalidet-admit")
        stack.callback(thread.shutdown, cancel_futures=True)
        return lambda step: thread.submit(admission.rows, step).result

    # Files come back through memory files: a pipe would take the GIL for every 64 kB.
    slots = [memory_file() for _ in range(in_flight)]
    for slot in slots:
        stack.callback(os.close, slot)
    # Forked, as PyTorch's workers are, so that a source need not be picklable.
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _become_worker, (admission,))
    stack.callback(pool.shutdown, cancel_futures=True)
    turns = itertools.cycle(slots)

    def submit(step: Step) -> Pending:
        slot = next(turns)
        future = pool.submit(_admit_into, slot, step)
        return lambda: _collect(slot, *future.result())

    return submit


def _become_worker(admission: Admission) -> None:
    global _admission
    _admission = admission
    gc.freeze()  # collecting the parent's garbage here would call into its CUDA context
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's threads are gone after a fork, and waiting for them hangs
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)


def _admit_into(slot: int, step: Step) -> tuple[bytes, list[int]]:
    _reseed(step[0].seed if step[0] else 0)
    buffers: list[pickle.PickleBuffer] = []
    outline = pickle.dumps(_admission.rows(step), 5, buffer_callback=buffers.append)
    with open(slot, "wb", closefd=False) as file:
        file.seek(0)
        return outline, [file.write(buffer.raw()) for buffer in buffers]


def _reseed(seed: int) -> None:
    """Otherwise a source that draws random numbers would get the same ones in every worker and epoch."""
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def _collect(slot: int, outline: bytes, sizes: list[int]) -> list[Row]:
    with open(slot, "rb", closefd=False) as file:
        file.seek(0)
        content = memoryview(file.read(sum(sizes)))
    spans = itertools.pairwise([0, *itertools.accumulate(sizes)])
    rows: list[Row] = pickle.loads(outline, buffers=[content[start:end] for start, end in spans])
    return rows
