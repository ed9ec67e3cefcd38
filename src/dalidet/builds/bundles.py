"""Several files of unequal lengths in one request to the compiled engine, which spares each the cost of a request.

An input has a row for each file, as in any batch. But the files lie end to end across the rows, so that none is padded,
and a parameter of the request gives their lengths. A zero comes first, so that a step which does not know the parameter
refuses the request and cannot misread it.
"""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dalidet.admit import Refusal

LENGTHS_PARAMETER = "dalidet_lengths"  # JSON: a list for each input, in the order IMAGE, LABELS


def bundled(files: Sequence[bytes]) -> bytes:
    """Its length is a multiple of the number of files."""
    return b"".join([b"\0", *files, bytes(-(1 + sum(map(len, files))) % len(files))])


def files_in(tensors: Sequence[NDArray[np.uint8]], parameters: Mapping[str, Any]) -> list[list[NDArray[np.uint8]]]:
    """Each tensor's files, whether or not they are bundled."""
    if LENGTHS_PARAMETER not in parameters:
        return [list(rows) for rows in tensors]
    try:
        return [_cut(*pair) for pair in zip(tensors, json.loads(parameters[LENGTHS_PARAMETER]), strict=True)]
    except (ValueError, TypeError, RecursionError):
        raise Refusal(f"the parameter {LENGTHS_PARAMETER} does not fit the request's inputs") from None


def _cut(rows: NDArray[np.uint8], lengths: list[int]) -> list[NDArray[np.uint8]]:
    flat, ends = rows.reshape(-1), list(itertools.accumulate(lengths, initial=1))
    if len(lengths) != len(rows) or min(lengths) < 0 or ends[-1] > len(flat):
        raise ValueError
    return [flat[start:end] for start, end in itertools.pairwise(ends)]
