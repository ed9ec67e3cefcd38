"""What a caller may not do to a server."""

import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from dalidet.server.probe import probe
from tests.support.servers import started

CALLS = {
    "system memory": lambda client, **more: client.register_system_shared_memory("mine", "/dalidet_absent", 8, **more),
    "CUDA memory": lambda client, **more: client.unregister_cuda_shared_memory(**more),
    "logging": lambda client, **more: client.update_log_settings({"log_verbose_level": 0}, **more),
    "trace": lambda client, **more: client.update_trace_settings(settings={"trace_rate": "9"}, **more),
    "a model's trace": lambda client, **more: client.update_trace_settings("detect", {"trace_rate": "9"}, **more),
    "load": lambda client, **more: client.load_model("decode_npy", **more),
    "unload": lambda client, **more: client.unload_model("decode_npy", **more),
}


def client_of(server, protocol):
    return getattr(tritonclient, protocol).InferenceServerClient(getattr(server, f"{protocol}_url"))


def allowed(server, protocol, headers=None):
    """The calls that Triton does not turn away."""
    found = set(CALLS)
    with client_of(server, protocol) as client:
        for name, call in CALLS.items():
            try:
                call(client, headers=headers)
            except InferenceServerException as error:
                if "is restricted" in str(error) or "load / unload is not allowed" in str(error):
                    found.remove(name)
    return found


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_by_default_no_caller_can_change_the_server(server, protocol):
    assert allowed(server, protocol) == set()
    with client_of(server, protocol) as client:
        assert client.is_model_ready("decode_npy")
    assert probe(server.http_url) is None


def test_a_secret_opens_only_the_apis_that_it_is_for(repository):
    flags = ["--grpc-restricted-protocol", "logging,trace:admin=one", "--http-restricted-api=model-repository:key=two"]
    with started(repository, only=["decode_npy"], flags=flags) as server:
        assert allowed(server, "grpc") == allowed(server, "http") == set()
        assert allowed(server, "grpc", {"triton-grpc-protocol-admin": "one"}) == {"logging", "trace", "a model's trace"}
        assert allowed(server, "http", {"key": "two"}) == {"load", "unload"}
