"""The `dalidet_compiled` backend: the serialized DALI pipeline and the compiled engine in one process.

As two steps they would be two processes, which take the GPU in turns and lose a fifth of it in the changes. Here
one batch is decoded while the batch before it runs and the batch before that is answered.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import triton_python_backend_utils as pb_utils

from dalidet.server.backends.batching import BatchedModel, Tensors, isolating, response_of, row_counts_of, samples
from dalidet.server.backends.dali_adapter import pipeline_of
from dalidet.server.backends.engine import Engine, Launch

_SENDERS = 4  # each response is a round trip to Triton's process


class TritonPythonModel(BatchedModel):
    def load(self) -> None:
        device = torch.device("cpu") if self.device_id is None else torch.device("cuda", self.device_id)
        self.engine = Engine(self.folder / "model.pt2", self.config["max_batch_size"], device)
        self._pipeline = pipeline_of(self, (self.folder / "model.dali").read_bytes())
        self._senders = ThreadPoolExecutor(_SENDERS)
        self._latest: Launch | None = None

    def execute(self, requests: list[Any]) -> None:
        """Returns when the GPU starts on this batch, so that Triton collects the next one as late as it can."""
        earlier = self._latest
        for group, outcome in isolating(self._start, requests):
            senders = [request.get_response_sender() for request in group]
            if isinstance(outcome, Exception):
                _send(senders[0], self.failure(outcome))
                continue
            self._latest, row_counts = outcome
            for first in range(min(_SENDERS, len(senders))):
                self._senders.submit(self._respond, senders, self._latest, row_counts, first)
        if earlier:
            earlier.result()

    def finalize(self) -> None:
        self._senders.shutdown()

    def launch(self, files: dict[str, list[Any]]) -> Launch:
        pixels, geometry = self._pipeline.run(**files)
        images = [torch.from_dlpack(image) for image in pixels]
        return self.engine.launch(np.stack([np.asarray(row) for row in geometry]), images)

    def _start(self, batch: list[Tensors]) -> tuple[Launch, list[int]]:
        return self.launch(samples(batch)), row_counts_of(batch)

    def _respond(self, senders: list[Any], launch: Launch, row_counts: list[int], first: int) -> None:
        share = slice(first, None, _SENDERS)
        try:
            responses = [response_of(tensors) for tensors in self.split(launch.result(), row_counts)[share]]
        except Exception as error:
            responses = [self.failure(error) for _ in senders[share]]
        for sender, response in zip(senders[share], responses, strict=True):
            _send(sender, response)


def _send(sender: Any, response: Any) -> None:
    sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
