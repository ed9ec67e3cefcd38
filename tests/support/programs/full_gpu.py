"""Runs a loader on a GPU that another process fills before or after it is made. Prints right, wrong or error."""

import subprocess
import sys
from contextlib import ExitStack, contextmanager

import numpy as np

from dalidet import DalidetError
from dalidet.loader import Loader
from tests.support.samples import boxes, encode, picture

FILL = """
import sys, torch
held = []  # in halves, since the driver's own tables take some of the memory
while (rest := torch.cuda.mem_get_info()[0] - (int(sys.argv[1]) << 20)) >= 2 << 20:
    try:
        held.append(torch.empty(rest // 2 if rest > 64 << 20 else 1 << 20, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError:
        break
print("full", flush=True)
sys.stdin.read()
"""


@contextmanager
def filled(free_mib):
    command, pipe = [sys.executable, "-c", FILL, str(free_mib)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as filler:
        assert filler.stdout.readline() == b"full\n"
        yield


def jpegs():
    """Small to large, for the hardware decoder and for CUDA's."""
    sizes = [(90, 120), (1080, 1920), (3000, 4000)]
    return [encode(picture(*size), "JPEG", progressive=steps) for size in sizes for steps in (False, True)]


def main(repository, when, free_mib):
    pairs = [(file, boxes(0)) for file in jpegs()] * 8
    expected = [batch.images.numpy() for batch in Loader(pairs, repository, batch_size=8, device="cpu")]
    with ExitStack() as stack:

        def fill(now):
            if now == when:
                stack.enter_context(filled(free_mib))

        try:
            fill("before")
            loader = Loader(pairs, repository, batch_size=8, device="cuda:0", on_error="skip")
            fill("after")
            for batch, right in zip(loader, expected, strict=True):
                found = batch.images.cpu().numpy().astype(np.float32)
                apart = np.abs(found - right).reshape(8, -1).mean(axis=1) if len(found) == 8 else np.array([np.inf])
                if not apart.max() < 0.02 * np.abs(right).max():
                    return "wrong"
        except (DalidetError, RuntimeError, MemoryError):
            return "error"
    return "right"


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
