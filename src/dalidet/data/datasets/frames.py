"""Brings a picture's boxes from the frame of their annotations into pixels of the upright picture."""

import numpy as np
from numpy.typing import NDArray

from dalidet.data.datasets.dataset import Picture

_SLACK = 2  # pixels


def upright_boxes(picture: Picture, size_hw: tuple[int, int], orientation: int) -> NDArray[np.float64]:
    """`orientation` counts only for annotations that declare the sideways size that the file is stored at."""
    (height, width), declared = size_hw, picture.declared_hw or size_hw
    boxes = np.array([box.xyxy for box in picture.boxes], np.float64).reshape(-1, 4)
    is_as_stored = declared == (width, height) != size_hw and orientation >= 5
    if not (declared == size_hw or is_as_stored or picture.normalised):
        raise ValueError(f"it is {width} x {height} pixels, but its annotations are for {declared[1]} x {declared[0]}")
    if picture.normalised:
        boxes *= (height, width) * 2 if is_as_stored else (width, height) * 2
    if not is_as_stored:
        return boxes
    if (boxes[:, 2:] > (height + _SLACK, width + _SLACK)).any():
        raise ValueError("its annotations give the size before its EXIF turn, but boxes that do not fit that size")
    top, left, bottom, right = boxes.T  # orientation 5, of which the other three are mirror images
    if orientation in (6, 7):
        left, right = width - right, width - left
    if orientation in (7, 8):
        top, bottom = height - bottom, height - top
    return np.column_stack([left, top, right, bottom])
