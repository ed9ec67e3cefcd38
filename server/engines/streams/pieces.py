"""Pieces of video files, on the same decoders and in the same batches as the cameras' pictures."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch

from dalidet.data.video.streams import Format
from dalidet.errors import VIDEO_NOT_DECODED
from dalidet.server.cuda import end_if_cuda_is_broken
from dalidet.server.engines.streams.batches import Batcher, Waiting, Working
from dalidet.server.engines.streams.decoders import Decoder, open_decoder
from dalidet.server.engines.streams.placings import Placing, Placings
from dalidet.server.link import AdmittedPiece, Answers, NamedArrays, joined

_MOST_PIECES = 8  # at a time on a GPU, which has several video decoders
_GPU_BYTES_PER_PIECE = 4 << 30  # so that the pieces take a small share of the GPU, even in 4K
_MOST_WAITING = 16  # pictures of one piece, for the network


@dataclass
class _Opened:
    key: tuple[Format, bytes]
    decoder: Decoder
    placing: Placing


class Pieces:
    """Opening a decoder takes a good part of a piece's time, so each thread keeps its last for the next piece."""

    def __init__(self, device_id: int | None, placings: Placings, batcher: Batcher, working: Working) -> None:
        self._device_id, self._placings, self._batcher, self._working = device_id, placings, batcher, working
        memory = 0 if device_id is None else torch.cuda.get_device_properties(device_id).total_memory
        self._threads = ThreadPoolExecutor(min(max(1, memory // _GPU_BYTES_PER_PIECE), _MOST_PIECES))
        self._opened: dict[int, _Opened] = {}  # by thread

    def take(self, piece: AdmittedPiece, send: Callable[[Answers], object]) -> None:
        """Returns at once."""
        self._threads.submit(lambda: send(self._answers(piece)))

    def _answers(self, piece: AdmittedPiece) -> Answers:
        try:
            return Answers([piece.number], self._detect(piece))
        except Exception as error:
            end_if_cuda_is_broken(self._device_id, error)
            self._close()
            return Answers([piece.number], {}, str(error))

    def _detect(self, piece: AdmittedPiece) -> NamedArrays:
        rows: dict[int, Future[NamedArrays | Exception]] = {number: Future() for number in piece.wanted}
        waiting: deque[int] = deque()
        for number, picture, placing in self._pictures(piece):
            self._batcher.add([Waiting(picture, placing, rows[number].set_result)])
            waiting.append(number)
            if len(waiting) > _MOST_WAITING:
                rows[waiting.popleft()].result()
        found = []
        for row in rows.values():
            if isinstance(outcome := row.result(), Exception):
                raise outcome
            found.append(outcome)
        return joined(found)

    def _pictures(self, piece: AdmittedPiece) -> Iterator[tuple[int, torch.Tensor, Placing]]:
        """Each wanted one, with its packet's number."""
        due = set(piece.wanted)
        try:
            with self._working():
                opened = self._open(piece)
            decoder = opened.decoder
            for number, packet in enumerate([*piece.packets, None]):
                with self._working():
                    found = decoder.decode(number, packet, is_needed=number in due) if packet else decoder.rest()
                if decoder.failures:
                    raise ValueError("a packet is damaged")
                yield from [(own, picture, opened.placing) for own, picture in found.items() if own in due]
                due.difference_update(found)
            if due:
                raise ValueError("the decoder gave too few pictures")
        except Exception as error:
            raise RuntimeError(f"{VIDEO_NOT_DECODED}: {error}") from None

    def _open(self, piece: AdmittedPiece) -> _Opened:
        key, opened = (piece.format, piece.header), self._opened.get(threading.get_ident())
        if opened and opened.key == key:
            opened.decoder.restart()
            return opened
        self._close()
        placing = self._placings.of(piece.format)
        opened = _Opened(key, open_decoder(piece.format, self._device_id), placing)
        return self._opened.setdefault(threading.get_ident(), opened)

    def _close(self) -> None:
        if opened := self._opened.pop(threading.get_ident(), None):
            opened.decoder.close()
