"""Admits a `.npy` file of boxes. DALI takes only one form of the many that NumPy writes."""

import functools
import io
import math
import warnings

import numpy as np
from numpy.typing import NDArray

from . import Refusal, check_length

LabelRows = NDArray[np.float32]

FORMAT_ADVICE = "; build with the label_format that they have"  # clients drop it for packed shards

_MAX_CLASS = 2**24  # float32 holds whole numbers exactly up to here
_MAX_HEADER_BYTES = 10_000


def admit_labels(
    data: bytes, size_hw: tuple[int, int], *, label_format: str, max_boxes: int, max_file_bytes: int
) -> LabelRows:
    """The (n, 5) rows of a label file for an image of `size_hw`."""
    check_length(data, max_file_bytes)
    rows = as_rows(read_npy(data))
    if len(rows) > max_boxes:
        raise Refusal(f"there are {len(rows):,} boxes and the limit (max_boxes) is {max_boxes:,}")
    if len(rows):
        _check_values(rows, size_hw, label_format)
    return rows.astype(np.float32)


def read_npy(data: bytes) -> NDArray[np.generic]:
    """A view of the numbers in a `.npy` file. Bytes after them are ignored, and nothing is ever unpickled."""
    if data.startswith(b"PK\x03\x04"):
        raise Refusal("the file is a .npz archive; save the one array with np.save")
    if not data.startswith(b"\x93NUMPY"):
        raise Refusal(f"the file is not a .npy file: it starts with {data[:12]!r}")
    start = 10 if data[6:7] == b"\x01" else 12
    offset = start + int.from_bytes(data[8:start], "little")
    if len(data) < offset:
        raise Refusal("the .npy file is cut short or its header is damaged")
    if offset > _MAX_HEADER_BYTES:
        raise Refusal(
            f"the .npy header has {offset:,} bytes and the limit is {_MAX_HEADER_BYTES:,}; save a plain array"
        )
    shape, fortran_order, dtype = _parse_header(data[:offset])
    if dtype.hasobject:
        raise Refusal("the .npy file holds pickled objects, which are never loaded; save a numeric array")
    if dtype.kind not in "iuf":
        raise Refusal(f"the .npy file holds {dtype}; save an integer or float array")
    count = math.prod(shape)
    if min(shape, default=0) < 0 or len(data) < offset + count * dtype.itemsize:
        raise Refusal(f"the .npy file is cut short: {len(data) - offset} bytes cannot hold shape {shape}")
    return np.frombuffer(data, dtype, count, offset).reshape(shape, order="F" if fortran_order else "C")


def as_rows(array: NDArray[np.generic]) -> NDArray[np.float64]:
    """(n, 5), without the rows of -1 that pad the end."""
    if array.shape in ((0,), (5,), (0, 0), (1, 0), (0, 4)):
        array = array.reshape(-1, 5)
    if array.ndim != 2 or array.shape[1] != 5:
        raise Refusal(f"the labels have shape {array.shape}; expected (n, 5): four box values and a class")
    real = np.flatnonzero((array != -1).any(axis=1))
    return array[: real[-1] + 1 if len(real) else 0].astype(np.float64)


def encode_npy(array: NDArray[np.generic]) -> bytes:
    """The form that DALI takes: format 1, C order, nothing after the numbers."""
    return _header(array.shape, array.dtype.str) + array.tobytes()


@functools.lru_cache(maxsize=1024)
def _header(shape: tuple[int, ...], descr: str) -> bytes:
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})  # type: ignore[no-untyped-call]
    return file.getvalue()


@functools.lru_cache(maxsize=1024)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[np.generic]]:
    major = header[6]
    if major not in (1, 2, 3):
        raise Refusal(f"the .npy file has the unknown format {major}")
    # Format 3 differs from 2 only in how field names are encoded, and a numeric array has none.
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # advice to save a Python 2 file again
            return read(io.BytesIO(header[8:]))  # type: ignore[no-untyped-call,no-any-return]
    except Exception as error:  # a header is a Python literal, and its parser raises many types
        raise Refusal(f"the .npy header is damaged: {str(error)[:200]}") from None


def _check_values(rows: NDArray[np.float64], size_hw: tuple[int, int], label_format: str) -> None:
    boxes, classes = rows[:, :4], rows[:, 4]
    _refuse_rows(rows, ~(np.abs(rows) < 1e30).all(axis=1), "holds NaN or infinity")
    _refuse_rows(rows, classes != np.floor(classes), "has a fractional class; the class comes last")
    _refuse_rows(rows, (classes < 0) | (classes > _MAX_CLASS), f"has a class outside 0 to {_MAX_CLASS}")
    layout, _, normalised = label_format.partition("_")
    largest = boxes.max()
    if normalised:
        _refuse_rows(rows, boxes.max(axis=1) > 2, f"looks like pixels, but the server expects {label_format}")
    elif 0 < largest < 1.5 and max(size_hw) > 8:
        raise Refusal(
            f"the labels look normalised (no value is over {largest:.3g}, on a {size_hw[1]} x {size_hw[0]} "
            f"image), but the server expects {label_format} in pixels{FORMAT_ADVICE}"
        )
    if layout == "xyxy":
        _refuse_rows(rows, (boxes[:, 2:] < boxes[:, :2]).any(axis=1), "has swapped corners; expected x1, y1, x2, y2")
    else:
        _refuse_rows(rows, (boxes[:, 2:] < 0).any(axis=1), "has a negative width or height")


def _refuse_rows(rows: NDArray[np.float64], wrong: NDArray[np.bool_], problem: str) -> None:
    if wrong.any():
        index = int(wrong.argmax())
        raise Refusal(f"row {index} ({', '.join(f'{value:g}' for value in rows[index])}) {problem}")
