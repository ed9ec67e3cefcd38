"""LitServe with batching around the eager detector.

litserve_eager.py CHECKPOINT cpu|cuda PORT WORKERS BATCH_SIZE WAIT_MS
"""

import base64
import io
import sys

import litserve
import numpy as np
from fastapi import Response
from numpy.typing import NDArray


class Api(litserve.LitAPI):
    def setup(self, device: str) -> None:
        from eager import open_detector

        self._detect = open_detector(sys.argv[1], device)

    def decode_request(self, request):  # LitServe would read annotations here as a schema
        return base64.b64decode(request["image"])

    def batch(self, inputs: list[bytes]) -> list[bytes]:
        return inputs

    def predict(self, files: list[bytes]) -> list[NDArray[np.float32]]:
        return self._detect(files)

    def encode_response(self, rows):
        body = io.BytesIO()
        np.save(body, rows)
        return Response(body.getvalue(), media_type="application/octet-stream")


if __name__ == "__main__":
    port, workers, batch_size, wait_ms = map(int, sys.argv[3:])
    # The wait also bounds the time for taking requests off a full queue, so a short one starves the batches.
    api = Api(max_batch_size=batch_size, batch_timeout=wait_ms / 1000)
    # Left to choose, LitServe takes the CPU unless this process has imported torch.
    server = litserve.LitServer(api, accelerator=sys.argv[2], devices=1, workers_per_device=workers, timeout=30)
    server.run("127.0.0.1", port, log_level="warning", generate_client_file=False)
