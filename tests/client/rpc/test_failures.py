"""The kinds of a server's errors, and that the Python client and the gateway treat each alike."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from grpc import StatusCode
from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc

from dalidet import ServerError
from dalidet.admit import OTHER_BUILD
from dalidet.client import Detector
from dalidet.client.rpc.failures import FailureKind, classify
from dalidet.errors import ENGINE_GONE, NOT_FINITE
from tests.support.gateways import call, gateway_for
from tests.support.samples import jpeg
from tests.support.servers import started

# What the server says, its kind, and the gateway's status and words.
ERRORS = [
    (StatusCode.INVALID_ARGUMENT, "IMAGE: Failed to parse it", FailureKind.BAD_INPUT, 422, "Failed to parse"),
    (StatusCode.UNAUTHENTICATED, "", FailureKind.CREDENTIALS, 502, "refused the credentials"),
    (StatusCode.PERMISSION_DENIED, "no", FailureKind.CREDENTIALS, 502, "refused the credentials"),
    (StatusCode.UNAVAILABLE, "This protocol is restricted", FailureKind.CREDENTIALS, 502, "refused the credentials"),
    (StatusCode.UNAVAILABLE, "Exceeds maximum queue size", FailureKind.OVERLOAD, 503, "overloaded"),
    (StatusCode.RESOURCE_EXHAUSTED, "slow down", FailureKind.OVERLOAD, 503, "overloaded"),
    (StatusCode.UNAVAILABLE, OTHER_BUILD, FailureKind.OTHER_BUILD, 503, "changing its model"),
    (StatusCode.UNAVAILABLE, "Request for unknown model: 'detect'", FailureKind.UNKNOWN_MODEL, 503, "not available"),
    (StatusCode.NOT_FOUND, "", FailureKind.UNKNOWN_MODEL, 503, "not available"),
    (StatusCode.UNAVAILABLE, "Socket closed", FailureKind.GONE, 503, "not available"),
    (StatusCode.CANCELLED, "", FailureKind.GONE, 503, "not available"),
    (StatusCode.INTERNAL, "Stub process 'admit_0' is not healthy.", FailureKind.GONE, 503, "not available"),
    (StatusCode.INTERNAL, f"in ensemble 'detect', {ENGINE_GONE}", FailureKind.GONE, 503, ENGINE_GONE),
    (StatusCode.DEADLINE_EXCEEDED, "", FailureKind.TIMEOUT, 503, "no answer within"),
    (StatusCode.INTERNAL, "Failed to decode sample #3", FailureKind.UNDECODABLE, 422, "damaged"),
    (StatusCode.INTERNAL, f"node '{NOT_FINITE}' failed", FailureKind.NOT_FINITE, 502, NOT_FINITE),
    (StatusCode.INTERNAL, "out of memory", FailureKind.OTHER, 502, "out of memory (tried 4 times)"),
]


class Failing(service_pb2_grpc.GRPCInferenceServiceServicer):
    """Has a real build's configuration. It fails each request with `error`, or without one answers NaN."""

    def __init__(self, config: model_config_pb2.ModelConfig):
        self.config, self.error = config, None

    def ModelConfig(self, request, context):
        return service_pb2.ModelConfigResponse(config=self.config)

    def ModelInfer(self, request, context):
        if self.error:
            context.abort(*self.error)
        response = service_pb2.ModelInferResponse(model_version="1")
        for name, values in {"BOXES": [[[0, 0, 1, np.nan]]], "SCORES": [[0.9]]}.items():
            response.outputs.add(name=name, datatype="FP32", shape=np.shape(values))
            response.raw_output_contents.append(np.float32(values).tobytes())
        return response


@pytest.fixture(scope="module")
def failing(detector):
    service, server = Failing(detector._connection.config()), grpc.server(ThreadPoolExecutor(2))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(service, server)
    service.url = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    with gateway_for(service.url) as service.gateway:
        yield service
    server.stop(0)


@pytest.mark.parametrize(("code", "message", "kind", "status", "words"), ERRORS)
def test_each_error_has_its_kind_and_its_status_at_the_gateway(failing, code, message, kind, status, words):
    assert classify(SimpleNamespace(code=lambda: code, details=lambda: message or None)) is kind
    failing.error = code, message
    found, answer = call(failing.gateway, "/detect", jpeg())
    assert (found, words in answer["error"]) == (status, True), answer


def test_an_answer_that_holds_nan_is_an_error(failing):
    failing.error = None
    assert call(failing.gateway, "/detect", jpeg()) == (502, {"error": NOT_FINITE})
    with Detector(failing.url) as detector, pytest.raises(ServerError, match=NOT_FINITE):
        detector.detect(jpeg())


def test_the_gateway_does_not_ask_to_try_again_when_triton_refuses_its_credentials(repository):
    restricted = ["--grpc-restricted-protocol=inference:key=secret"]
    with started(repository, only=["detect"], flags=restricted) as server, gateway_for(server.grpc_url) as address:
        status, answer = call(address, "/detect", jpeg())
    assert (status, "refused the credentials" in answer["error"]) == (502, True), answer
