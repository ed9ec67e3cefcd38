"""Runs one batch while Triton hands over the next and takes the last one's responses.

The Python backend needs about a third of a millisecond for each request, during which a GPU would be idle.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import triton_python_backend_utils as pb_utils

_SENDERS = 2  # each response is a round trip to Triton's process


class Overlap:
    """Batches run one at a time, in the order in which they are given."""

    def __init__(self, failure: Callable[[Exception], Any]) -> None:
        """`failure` gives the response to a request whose own could not be made or sent."""
        self._failure = failure
        self._runner, self._senders = ThreadPoolExecutor(1), ThreadPoolExecutor(_SENDERS)
        self._running: list[Future[None]] = []
        self._sending: list[Future[None]] = []

    def start(self, respond: Callable[[], list[Any]], requests: list[Any]) -> None:
        """Returns when the batch before has ended, so that an overload waits in Triton's queue, which has a limit.

        `respond` gives a response for each request. By then, Triton has taken back the memory of their inputs.
        """
        running = self._runner.submit(self._run, respond, [request.get_response_sender() for request in requests])
        self.wait_until_idle()
        self._running = [running]

    def wait_until_idle(self) -> None:
        wait(self._running)

    def close(self) -> None:
        """Waits for the responses that are due."""
        self._runner.shutdown()
        self._senders.shutdown()

    def _run(self, respond: Callable[[], list[Any]], senders: list[Any]) -> None:
        try:
            responses = respond()
        except Exception as error:
            responses = [self._failure(error) for _ in senders]
        wait(self._sending)
        self._sending = [self._senders.submit(self._send, *pair) for pair in zip(senders, responses, strict=True)]

    def _send(self, sender: Any, response: Any) -> None:
        try:
            sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        except Exception as error:  # as when the shared memory is full
            sender.send(self._failure(error), flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
