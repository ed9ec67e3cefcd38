"""A Triton worker's end of the link to the compiled engine."""

import dataclasses
import errno
import json
import os
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from dalidet.admit.formats.jpeg import is_baseline_jpeg
from dalidet.errors import ENGINE_GONE
from dalidet.server.link import AdmittedPiece, EngineTask, Images, Link, NamedArrays, ProgressNote, StreamOrder

Tag = TypeVar("Tag")
EngineAnswer = NamedArrays | Exception  # the outputs for some tags, or what they all failed of


class EngineClient(Generic[Tag]):
    """Workers that give the same `name` share one engine, and the first of them starts it with `command`."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        task: EngineTask,
        tell: Callable[[str], object],
        on_answers: Callable[[list[Tag], EngineAnswer], object],
    ) -> None:
        self._on_answers = on_answers
        self._unanswered: dict[int, Tag] = {}
        self._next_number = 0
        self._answered = threading.Condition()
        self._process: subprocess.Popen[bytes] | None = None
        self._link = self._connect(f"\0dalidet-{name}", command, task)
        self._messages = iter(self._link)
        for message, _ in self._messages:
            if not isinstance(message, ProgressNote):
                break
            tell(message.text)
        else:
            raise RuntimeError(ENGINE_GONE)
        if message.error:
            self._link.close()
            raise RuntimeError(message.error)
        self._receiver = threading.Thread(target=self._receive, daemon=True)
        self._receiver.start()

    def __len__(self) -> int:
        """The images that have no answer yet."""
        return len(self._unanswered)

    def submit(self, tags: list[Tag], files: list[Any], sizes_hw: list[tuple[int, int]]) -> None:
        """Any thread may call this. `files` are as `Images` says. Every tag reaches `on_answers` once."""
        lengths, are_baseline = list(map(len, files)), list(map(is_baseline_jpeg, files[::2]))
        self._send(tags, files, lambda numbers: Images(numbers, lengths, sizes_hw, are_baseline))

    def submit_piece(self, tag: Tag, piece: AdmittedPiece | StreamOrder, file: bytes) -> None:
        self._send([tag], [file], lambda numbers: piece._replace(number=numbers[0]))

    def _send(self, tags: list[Tag], files: list[Any], message_of: Callable[[list[int]], object]) -> None:
        with self._answered:
            numbers = list(range(self._next_number, self._next_number + len(tags)))
            self._next_number += len(tags)
            self._unanswered.update(zip(numbers, tags, strict=True))
        try:
            self._link.send(message_of(numbers), files)
        except OSError:
            self._deliver(numbers, RuntimeError(ENGINE_GONE))

    def wait_for_fewer_than(self, count: int) -> None:
        with self._answered:
            self._answered.wait_for(lambda: len(self) < count)

    def close(self) -> None:
        """Waits for the answers that are due."""
        self.wait_for_fewer_than(1)
        self._link.close()
        self._receiver.join()

    def _connect(self, address: str, command: Sequence[str], task: EngineTask) -> Link:
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                listener.bind(address)
                listener.listen()
                is_first = True
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                is_first = False
            connection = socket.socket(socket.AF_UNIX)
            if connection.connect_ex(address):  # another worker has bound it, and does not listen yet
                connection.close()
                time.sleep(0.01)
                return self._connect(address, command, task)
            if is_first:
                # With CUDA's 8 queues, some of the decoder's streams share the engine's and wait for its whole batch.
                environment = {"CUDA_DEVICE_MAX_CONNECTIONS": "32"} | dict(os.environ)
                arguments = [*command, json.dumps(dataclasses.asdict(task)), str(listener.fileno())]
                self._process = subprocess.Popen(arguments, env=environment, pass_fds=[listener.fileno()])
        return Link(connection)

    def _receive(self) -> None:
        for (numbers, outputs, error), _ in self._messages:
            self._deliver(numbers, outputs if error is None else RuntimeError(error))
        self._deliver(list(self._unanswered), RuntimeError(ENGINE_GONE))

    def _deliver(self, numbers: list[int], outcome: EngineAnswer) -> None:
        with self._answered:
            tags = [self._unanswered.pop(number) for number in numbers if number in self._unanswered]
            self._answered.notify_all()
        self._on_answers(tags, outcome)
