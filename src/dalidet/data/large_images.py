"""Reads images beyond Pillow's own size limit, where another limit has taken its place."""

import os
import threading
from collections.abc import Callable

from PIL import Image

from dalidet.interfaces import Returned

_lifting = threading.Lock()
if os.name == "posix":  # a child would otherwise keep the lock and the lifted limit for good
    os.register_at_fork(before=_lifting.acquire, after_in_parent=_lifting.release, after_in_child=_lifting.release)


def at_any_size(read: Callable[[], Returned]) -> Returned:
    """The limit belongs to the caller's whole process, so it is lifted only for an image that has met it."""
    try:
        return read()
    except Exception as error:
        if not _met_the_limit(error):
            raise
    with _lifting:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return read()
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _met_the_limit(error: BaseException | None) -> bool:
    too_large = isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning)
    return error is not None and (too_large or _met_the_limit(error.__context__))
