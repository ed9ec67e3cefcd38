"""How the pictures of each format of video enter the network."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from dalidet.builds.card import shape_for
from dalidet.data.video.streams import Format
from dalidet.programs.network import ShapeHw
from dalidet.server.engines.streams.canvas import Painter
from dalidet.server.link import EngineTask

Place = Callable[[list[ShapeHw]], tuple[NDArray[np.float32], NDArray[np.int32]]]  # as `Placer.place`


@dataclass(frozen=True, eq=False)
class Placing:
    painter: Painter
    geometry: NDArray[np.float32]  # (6,)
    shape_hw: ShapeHw


class Placings:
    """For several threads. A format's placing is kept for as long as anything uses it."""

    def __init__(self, task: EngineTask, shapes_hw: tuple[ShapeHw, ...], place: Place) -> None:
        self._settings, self._shapes_hw, self._place = task.preprocessing, shapes_hw, place
        self._device = torch.device("cpu" if task.device_id is None else f"cuda:{task.device_id}")
        self._known: weakref.WeakValueDictionary[Format, Placing] = weakref.WeakValueDictionary()
        self._turn = threading.Lock()

    def of(self, stored: Format) -> Placing:
        with self._turn:
            if not (placing := self._known.get(stored)):
                placing = self._known[stored] = self._made_for(stored)
            return placing

    def _made_for(self, stored: Format) -> Placing:
        [geometry], [(height, width)] = self._place([stored.upright_hw])
        shape_hw = shape_for(stored.upright_hw, self._shapes_hw, self._settings)
        if self._settings["centred"]:  # the shape is the middle of the canvas
            geometry[4:] -= np.subtract(self._settings["canvas_hw"], shape_hw)[::-1] // 2
        offset_xy = round(float(geometry[4])), round(float(geometry[5]))
        painter = Painter(stored, (int(height), int(width)), offset_xy, self._settings, self._device)
        return Placing(painter, geometry, shape_hw)
