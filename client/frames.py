"""Pictures held in memory, as the files that the server takes."""

import io
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dalidet.admit.images import ppm_header, upright_rgb
from dalidet.errors import InputError

ArrayOrImage = NDArray[np.uint8] | Image.Image


def as_file(frame: ArrayOrImage, *, max_bytes: float = math.inf) -> bytes:
    """A binary PPM, which loses nothing and which the server hands to DALI as it is; a PNG if that passes `max_bytes`.

    An array is `uint8` RGB of shape (height, width, 3), or gray of shape (height, width). A Pillow image is read as
    the server reads its file: turned upright by its EXIF tag, and without alpha. Anything else raises `InputError`.
    """
    rgb = np.ascontiguousarray(_as_rgb(frame))
    header = ppm_header(rgb.shape[0], rgb.shape[1])
    if len(header) + rgb.size <= max_bytes:
        return header + rgb.data
    Image.fromarray(rgb).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _as_rgb(frame: ArrayOrImage) -> NDArray[np.uint8]:
    if isinstance(frame, np.ndarray):
        _check(frame)
        return frame if frame.ndim == 3 else np.dstack([frame] * 3)
    if not isinstance(frame, Image.Image):
        raise InputError(
            f"an image is a file's bytes or path, an RGB NumPy array or a Pillow image, not {type(frame).__name__}"
        )
    if not frame.width or not frame.height:
        raise InputError(f"the Pillow image is empty: it has {frame.width} x {frame.height} pixels")
    try:
        return np.asarray(upright_rgb(frame))
    except MemoryError:
        raise
    except Exception as error:  # Pillow decodes only now, and its parsers raise many types on bad bytes
        raise InputError(f"cannot read the Pillow image: {str(error) or 'its file is closed'}") from None


def _check(array: NDArray[Any]) -> None:
    if array.dtype != np.uint8:
        raise InputError(
            f"the array has dtype {array.dtype}, whose range is unknown; scale it to 0-255 and pass it as uint8"
        )
    if problem := _shape_problem(array.shape):
        raise InputError(f"the array has shape {array.shape}, not (height, width, 3): {problem}")


def _shape_problem(shape: tuple[int, ...]) -> str | None:
    match shape:
        case _ if 0 in shape:
            return "it is empty"
        case (1 | 3 | 4, _, width) if width > 4:
            return "its channels seem to come first; pass array.transpose(1, 2, 0)"
        case (_, _) | (_, _, 3):
            return None
        case (_, _, 1):
            return "for a gray picture, pass array[..., 0]"
        case (_, _, 4):
            return "four channels may be RGBA, BGRA or CMYK; for RGBA, pass array[..., :3]"
        case (_, _, _, _):
            return "pass one picture, or a batch to detect_many"
        case (_,):
            return "if it holds an encoded file, pass array.tobytes()"
    return "pass an RGB picture"
