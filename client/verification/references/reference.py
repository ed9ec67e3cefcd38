"""What verification needs of the original model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dalidet.admit.images import read_rgb
from dalidet.builds.card import TaskName
from dalidet.client.metrics.verdicts.verdict import Origin
from dalidet.data.classes import Names
from dalidet.data.large_images import at_any_size
from dalidet.detections import Detections
from dalidet.tasks.keypoints import Keypoints

Pixels = NDArray[np.float32]  # CHW
InputShapes = Sequence[tuple[int, int]]  # the sizes of input that a build runs on, if it has several


@dataclass(frozen=True)
class Framed:
    """A detector's input, and where in it the image lies."""

    pixels: Pixels
    original_hw: tuple[int, int]
    content_hw: tuple[int, int]
    offset_xy: tuple[int, int] = (0, 0)

    @property
    def region(self) -> tuple[slice, slice]:
        (height, width), (left, top) = self.content_hw, self.offset_xy
        return slice(top, top + height), slice(left, left + width)

    def to_original(self, canvas_boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        scale_xy = np.divide(self.content_hw, self.original_hw)[::-1]
        return np.asarray((canvas_boxes - np.tile(self.offset_xy, 2)) / np.tile(scale_xy, 2), np.float32)

    @property
    def way_back(self) -> tuple[tuple[float, float], tuple[float, float]]:
        """The scale and then the shift, each as x and y, that take a point from the canvas to the original."""
        (height, width), (left, top) = np.divide(self.original_hw, self.content_hw), self.offset_xy
        return (width, height), (-left * width, -top * height)


class Reference(ABC):
    task: TaskName = "boxes"
    class_names: Names
    origin: Origin
    padding: Pixels  # (3,): the value outside the image
    misreading: str | None = None  # why its own boxes make no sense, where it reads a file as the build does

    def takes(self, framed: Framed) -> bool:
        """Whether `detect` can run on these pixels as they are, which a file of another fixed size cannot."""
        return True

    @abstractmethod
    def prepare(self, image: Image.Image) -> Framed:
        """The input that the model's own preprocessing makes."""

    @abstractmethod
    def pixels_at(self, image: Image.Image, size_hw: tuple[int, int]) -> Pixels:
        """Its own filter and normalisation, at another size and without padding."""

    @abstractmethod
    def detect(self, framed: Framed) -> Detections:
        """The network and its own post-processing. Best first, in the original image."""


def smallest_holding(size_hw: Sequence[int], shapes_hw: InputShapes) -> tuple[int, int]:
    return min((shape for shape in shapes_hw if np.less_equal(size_hw, shape).all()), key=math.prod)


def keypoints_of(values: NDArray[np.float32]) -> Keypoints:
    """From (n, points, 2 or 3). Where a model gives no scores, each is 1."""
    points = np.ones((*values.shape[:2], 3), np.float32)
    points[..., : values.shape[2]] = values
    return Keypoints(points)


def decode(file: bytes) -> Image.Image:
    """The upright RGB picture, as Pillow decodes it, but put right where Pillow would clip or garble it."""
    return at_any_size(lambda: read_rgb(file))
