"""A worker's side of the cameras' streams: admission, the way to the engine that holds each, and the response."""

import dataclasses
import math
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from dalidet.admit import Overload, Refusal, check_length
from dalidet.admit.requests import check_build
from dalidet.data.video.streams import NO_PICTURE, Order
from dalidet.data.video.units import Irregular
from dalidet.errors import NOT_FINITE, STREAM_LOST, STREAM_REFUSED, ServerError
from dalidet.server.backends.batches import BatchedModel, response_of
from dalidet.server.backends.engine_client import EngineAnswer, EngineClient
from dalidet.server.link import HAS_ROW, EngineTask, NamedArrays, StreamOrder

_MOST_OPEN = 256  # requests that a worker holds. A camera has one at a time

_Sender = Any  # of a request's response


class StreamDesk:
    """Triton gives a request to any worker, so a stream's id chooses among all the model's engines, on every GPU."""

    def __init__(
        self,
        model: BatchedModel,
        rules: Mapping[str, Any],
        task: EngineTask,
        connect: Callable[[EngineTask, int, Callable[[list[_Sender], EngineAnswer], None]], EngineClient[_Sender]],
    ) -> None:
        """`connect` takes an engine's task, its number on its device, and what is to get its answers."""
        self._model, self._rules, self._connect = model, rules, connect
        workers = int(model.parameter("workers_per_engine", "1"))
        engines = {
            (device_id, number)
            for group in model.config["instance_group"]
            for device_id in (group["gpus"] if group["kind"] == "KIND_GPU" else [None])
            for number in range(math.ceil(group["count"] / workers))
        }
        self._engines = [(dataclasses.replace(task, device_id=one), number) for one, number in sorted(engines, key=str)]
        self._clients: dict[int, EngineClient[_Sender]] = {}
        self._room = threading.Semaphore(_MOST_OPEN)
        self._forms = {  # of a frame's row
            one["name"]: (one["dims"][1:], pb_utils.triton_string_to_numpy(one["data_type"]))
            for one in model.config["output"]
            if one["name"].startswith("FRAME_")
        }

    def take(self, request: Any, inputs: dict[str, Any]) -> None:
        sender, name = request.get_response_sender(), inputs["STREAM"][0].tobytes()
        try:
            check_build(request, self._rules)
            order = self._admitted(inputs["IMAGE_FILE"])
            client = self._client(int.from_bytes(name) % len(self._engines))
            if not self._room.acquire(blocking=False):
                raise Overload("Exceeds maximum queue size for streams; send it again later")
        except Exception as error:
            sender.send(self._model.failure(error), flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        else:
            client.submit_piece(sender, StreamOrder(0, name, order), b"")

    def close(self) -> None:
        for client in self._clients.values():
            client.close()

    def _admitted(self, rows: Any) -> Order:
        try:
            if len(rows) > 1:
                raise Irregular("a request holds one stream")
            check_length(rows[0].data, self._rules["max_file_bytes"])
            return Order.unpacked(rows[0].tobytes(), self._rules["max_pixels"])
        except (Irregular, Refusal) as cause:
            raise Refusal(f"PACKETS: {cause}") from None

    def _client(self, place: int) -> EngineClient[_Sender]:
        if place not in self._clients:
            self._clients[place] = self._connect(*self._engines[place], self._on_answers)
        return self._clients[place]

    def _on_answers(self, senders: list[_Sender], outcome: EngineAnswer) -> None:
        for sender in senders:
            self._room.release()
            sender.send(self._response(outcome), flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def _response(self, outcome: EngineAnswer) -> Any:
        if isinstance(outcome, Exception):
            is_the_streams = str(outcome).startswith((STREAM_LOST, STREAM_REFUSED))
            return self._model.failure(Refusal(str(outcome)) if is_the_streams else outcome)
        if not all(np.isfinite(rows).all() for rows in outcome.values() if rows.dtype.kind == "f"):
            return self._model.failure(ServerError(NOT_FINITE))
        return response_of({name: rows[None] for name, rows in self._rows(outcome).items()})

    def _rows(self, outputs: NamedArrays) -> NamedArrays:
        """One for each wanted frame and at least one, which to a question says whether a decoder is free."""
        has_row = outputs.pop(HAS_ROW)
        found = {f"FRAME_{name}": rows for name, rows in outputs.items()}
        if found and has_row.all():
            return found
        has_row = has_row if len(has_row) else np.zeros(1, bool)
        rows = {name: np.zeros((len(has_row), *dims), dtype) for name, (dims, dtype) in self._forms.items()}
        rows["FRAME_COUNT"][~has_row] = NO_PICTURE
        for name, own in found.items():
            rows[name][has_row] = own
        return rows
