"""Real pictures for the build's checks, reduced from the copies in scikit-image.

`astronaut.jpg` is by NASA and in the public domain. `coffee.jpg` is by Rachel Michetti, under CC0.
"""

from importlib.resources import files

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dalidet.builds.card import Preprocessing


def photo_pixels(settings: Preprocessing) -> NDArray[np.float32]:
    """(2, 3, H, W): each photo stretched over the canvas, in the model's own colours and scale."""
    assert settings.canvas_hw
    pictures = []
    for name in ("astronaut.jpg", "coffee.jpg"):
        with files(__name__).joinpath(name).open("rb") as file:
            pictures.append(np.asarray(Image.open(file).resize(settings.canvas_hw[::-1])))
    values = np.stack(pictures)[..., :: -1 if settings.channels == "bgr" else 1] / 255
    return np.ascontiguousarray(((values - settings.mean) / settings.std).transpose(0, 3, 1, 2), np.float32)
