"""The socket between the compiled engine's process and the Triton workers that feed it."""

import os
import pickle
import socket
import struct
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from dalidet.data.video.streams import Order

NamedArrays = dict[str, NDArray[Any]]  # outputs by name, each with a row for each image

HAS_ROW = "has_row"  # in the answer to a `StreamOrder`: which of its wanted frames could be decoded

_LENGTHS = struct.Struct("QQ")  # of the pickled message, and of the files after it
_MOST_PARTS = os.sysconf("SC_IOV_MAX")


@dataclass(frozen=True)
class EngineTask:
    """What the engine's process is started with."""

    folder: str
    device_id: int | None
    max_batch_size: int
    threads: int
    shapes_hw: list[list[int]]
    preprocessing: dict[str, Any]


class ProgressNote(NamedTuple):
    text: str


class Started(NamedTuple):
    error: str | None


class Images(NamedTuple):
    """Their files follow, end to end: each image and then its labels, which may be empty."""

    numbers: list[int]
    lengths: list[int]
    sizes_hw: list[tuple[int, int]]
    are_baseline: list[bool]  # JPEGs that a GPU decodes with no help from the CPU


class AdmittedPiece(NamedTuple):
    """An admitted piece of video, whose file follows. Its answer has a row for each wanted frame."""

    number: int
    codec: str  # FFmpeg's name
    length: int  # in frames
    places: list[int]  # of those that are wanted, rising
    size_hw: tuple[int, int]  # upright
    warp: NDArray[np.float32]  # (2, 3), from an upright point to the stored one
    colours: NDArray[np.float32]  # (3, 4), from DALI's (R, G, B, 1) to the true colour


class StreamOrder(NamedTuple):
    """An admitted request to a camera's decoder. No file follows."""

    number: int
    stream: bytes  # its id
    order: "Order"


class Answers(NamedTuple):
    numbers: list[int]
    outputs: NamedArrays  # empty if they failed
    error: str | None = None


def joined(batches: Sequence[NamedArrays]) -> NamedArrays:
    if len(batches) == 1:
        return batches[0]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


class Link:
    """Any thread may send; one receives."""

    def __init__(self, connection: socket.socket) -> None:
        """Messages are pickled, so the other end must be the same user's."""
        _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if user != os.getuid():
            connection.close()
            raise PermissionError("the engine's socket is held by another user")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 22)
        self._connection, self._turn = connection, threading.Lock()

    def send(self, message: object, files: Sequence[Any] = ()) -> None:
        pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        parts = [_LENGTHS.pack(len(pickled), sum(map(len, files))), pickled, *files]
        with self._turn:
            sent = self._connection.sendmsg(parts[:_MOST_PARTS])  # which spares a copy of every file
            if sent < sum(map(len, parts)):
                self._connection.sendall(b"".join(parts)[sent:])

    def __iter__(self) -> Iterator[tuple[Any, NDArray[np.uint8]]]:
        """Each message and its files, until the other end has gone."""
        while (header := self._read(_LENGTHS.size)) is not None:
            pickled, files = _LENGTHS.unpack(header.data)
            if (body := self._read(pickled + files)) is None:
                return
            yield pickle.loads(body[:pickled].data), body[pickled:]

    def close(self) -> None:
        self._connection.shutdown(socket.SHUT_RDWR)

    def _read(self, length: int) -> NDArray[np.uint8] | None:
        data, filled = np.empty(length, np.uint8), 0
        while filled < length:
            try:
                count = self._connection.recv_into(data[filled:].data, 0, socket.MSG_WAITALL)
            except ConnectionError:
                return None
            if not count:
                return None
            filled += count
        return data
