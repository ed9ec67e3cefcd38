"""Real pictures for the build's checks, reduced from the copies in scikit-image.

`astronaut.jpg` is by NASA and in the public domain. `coffee.jpg` is by Rachel Michetti, under CC0.
"""

from importlib.resources import files

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from dalidet.builds.card import Preprocessing


def photo_pixels(settings: Preprocessing, shape_hw: tuple[int, int] | None = None) -> NDArray[np.float32]:
    """(2, 3, H, W): each photo stretched over the canvas or `shape_hw`, in the model's own colours and scale."""
    photos = []
    for name in ("astronaut.jpg", "coffee.jpg"):
        with files(__name__).joinpath(name).open("rb") as file:
            photos.append(Image.open(file).copy())
    return _pixels(photos, settings.model_copy(update={"canvas_hw": shape_hw or settings.canvas_hw}))


def drawing_pixels(settings: Preprocessing) -> NDArray[np.float32]:
    """(1, 3, H, W): plain shapes on grey, for a detector of marks or parts, which finds nothing in the photos."""
    drawing = Image.new("RGB", (400, 400), "grey")
    pen = ImageDraw.Draw(drawing)
    pen.rectangle((30, 40, 170, 130), "red")
    pen.ellipse((250, 90, 340, 250), "lime")
    pen.rectangle((70, 230, 150, 350), "blue")
    return _pixels([drawing], settings)


def _pixels(pictures: list[Image.Image], settings: Preprocessing) -> NDArray[np.float32]:
    assert settings.canvas_hw
    levels = np.stack([np.asarray(picture.resize(settings.canvas_hw[::-1])) for picture in pictures])
    values = levels[..., :: -1 if settings.channels == "bgr" else 1] / 255
    return np.ascontiguousarray(((values - settings.mean) / settings.std).transpose(0, 3, 1, 2), np.float32)
