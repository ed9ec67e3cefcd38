"""One gRPC channel to one server. It uses `tritonclient`'s messages directly, which saves two copies a request."""

import copy
import functools
import json
import math
import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import grpc
import numpy as np
from numpy.typing import NDArray
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import triton_to_np_dtype

from dalidet.admit import BUILD_PARAMETER
from dalidet.builds.bundles import LENGTHS_PARAMETER, bundled
from dalidet.builds.card import CARD_PARAMETER, TRIAL_NOTICE, Card, prefixed
from dalidet.client.rpc.failures import FailureKind, classify
from dalidet.data.addresses import shown
from dalidet.errors import DalidetError, InputError, ServerError

DEFAULT_URL = "127.0.0.1:8001"
Inputs = Mapping[str, bytes | NDArray[Any]]  # one sample, without the batch axis

ENSEMBLES = ("detect", "evaluate", "sample", "preprocess")
VIDEO_ENSEMBLE, STREAM_ENSEMBLE = "detect_video", "detect_stream"  # which only some builds have
VERSION_NAME = re.compile(r"(.+_)?v\d+")
_QUESTION_TIMEOUT_S = 10.0
_CLOSE_WAIT_S = 1.0
_CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),  # a new channel does not inherit an old one's backoff
]
# For a name with several addresses, as that of a headless Service.
_IN_TURNS = ("grpc.lb_policy_name", "round_robin")
_ONE_AT_RANDOM = ("grpc.service_config", '{"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": true}}]}')
_DATATYPES = {"uint8": "UINT8", "int32": "INT32", "int64": "INT64", "float16": "FP16", "float32": "FP32"}


@dataclass(frozen=True)
class Access:
    """How to get into a protected server. A certificate or key turns TLS on."""

    tls: bool = False
    ca_file: str | Path | None = None
    cert_file: str | Path | None = None
    key_file: str | Path | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if (self.cert_file is None) != (self.key_file is None):
            raise InputError("a client certificate and its key must be given together")
        for name, value in self.headers.items():
            # gRPC would quote a bad header, secret and all, in its own error.
            if not re.fullmatch(r"[A-Za-z0-9_.-]+", name) or not re.fullmatch(r"[ -~]*", value):
                raise InputError("a header needs a name of letters, digits and _ . - and a printable ASCII value")
            if not value or name.lower().endswith("-bin"):
                raise InputError("a header needs a text value; on a command line, put quotes around 'NAME: VALUE'")


class Connection:
    def __init__(self, url: str, name: str = "", access: Access | None = None, *, is_pinned: bool = False) -> None:
        if not re.fullmatch(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+):\d{1,5}", url):
            given = shown(url) if "://" in url else shown(f"grpc://{url}").removeprefix("grpc://")
            raise InputError(f"a server's address is HOST:PORT of its gRPC service, as in {DEFAULT_URL}, not {given}")
        self._access = access = access or Access()
        self.url = url
        self.name = name
        self.heard_at = -math.inf  # when the server last answered as the build that its caller expects
        self._metadata = tuple((key.lower(), value) for key, value in access.headers.items())
        self._channel = _open_channel(url, access, _ONE_AT_RANDOM if is_pinned else _IN_TURNS)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._infer_packed = self._channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")

    def close(self) -> None:
        """Cancels the calls in flight, and waits a moment at most.

        gRPC's `close` waits until its own thread has collected every call. It starts that thread just after a call,
        so a `KeyboardInterrupt` between the two leaves a call that nothing will ever collect.
        """
        closing = threading.Thread(target=self._channel.close, name="dalidet-close", daemon=True)
        with suppress(RuntimeError):  # no thread starts while Python exits, which closes the channel too
            closing.start()
            closing.join(_CLOSE_WAIT_S)

    def for_build(self, name: str) -> Self:
        """A connection to another build of the same server. It shares this one's channel, and is closed with it."""
        other = copy.copy(self)
        other.name, other.heard_at = name, -math.inf
        return other

    def pinned(self) -> Self:
        """A new connection, whose requests all reach the same one of the servers behind this address."""
        return type(self)(self.url, self.name, self._access, is_pinned=True)

    def call(self, role: str, inputs: Inputs, timeout_s: float, *, build: str) -> Any:
        """As `infer`, but waits for the response, which takes no further thread. Raises `grpc.RpcError`."""
        return self._stub.ModelInfer(
            self.request(role, inputs, build=build), timeout=timeout_s, metadata=self._metadata
        )

    def infer(
        self, role: str, inputs: Inputs, timeout_s: float, *, batched: bool = False, build: str = "", copies: int = 1
    ) -> grpc.Future:
        """If `batched`, the inputs are arrays that have their batch axis already. Only `build` may answer.

        Otherwise the request holds `copies` of the sample.
        """
        request = self.request(role, inputs, batched=batched, build=build, copies=copies)
        return self._stub.ModelInfer.future(request, timeout=timeout_s, metadata=self._metadata)

    def infer_bundle(self, role: str, samples: Sequence[Any], timeout_s: float, *, build: str) -> grpc.Future:
        """One request for samples whose inputs are files with the same names. See builds/bundles.py."""
        request, lengths = self.request(role, {}, build=build), []
        for name in sorted(samples[0]):
            files = [sample[name] for sample in samples]
            request.raw_input_contents.append(data := bundled(files))
            request.inputs.add(name=name, datatype="UINT8", shape=(len(files), len(data) // len(files)))
            lengths.append(list(map(len, files)))
        request.parameters[LENGTHS_PARAMETER].string_param = json.dumps(lengths)
        return self._stub.ModelInfer.future(request, timeout=timeout_s, metadata=self._metadata)

    def infer_packed(self, request: bytes, timeout_s: float) -> grpc.Future:
        """Sends a `request` that is serialized already, and leaves its answer unparsed: the least work for a client."""
        return self._infer_packed.future(request, timeout=timeout_s, metadata=self._metadata)

    def request(self, role: str, inputs: Inputs, *, batched: bool = False, build: str = "", copies: int = 1) -> Any:
        request = service_pb2.ModelInferRequest(model_name=prefixed(self.name, role))
        if build:
            request.parameters[BUILD_PARAMETER].string_param = build
        for name, value in inputs.items():
            if isinstance(value, bytes):
                request.inputs.add(name=name, datatype="UINT8", shape=(copies, len(value)))
                request.raw_input_contents.append(value * copies)
            else:
                shape = value.shape if batched else (copies, *value.shape)
                request.inputs.add(name=name, datatype=_DATATYPES[value.dtype.name], shape=shape)
                request.raw_input_contents.append(value.tobytes() * copies)
        return request

    def ask_config(self, role: str = "detect", timeout_s: float = _QUESTION_TIMEOUT_S) -> grpc.Future:
        request = service_pb2.ModelConfigRequest(name=prefixed(self.name, role))
        return self._stub.ModelConfig.future(
            request, timeout=min(timeout_s, _QUESTION_TIMEOUT_S), metadata=self._metadata
        )

    def config(self, role: str = "detect") -> Any:
        answer = self.ask_config(role)
        if error := answer.exception():
            raise ServerError(self.describe(error, role))
        return answer.result().config

    def card(self) -> Card:
        """The build's card, from whichever of its ensembles the server has loaded."""
        for role in ENSEMBLES:
            answer = self.ask_config(role)
            error = answer.exception()
            if error is None:
                return card_in(answer.result().config)
            if classify(error) is not FailureKind.UNKNOWN_MODEL:
                raise ServerError(self.describe(error))
        raise ServerError(self._describe_absence())

    def cards(self, timeout_s: float = _QUESTION_TIMEOUT_S) -> list[Card]:
        """The card of each build whose `detect` ensemble is loaded, in the order of their names.

        The statistics name the models, since Triton's own list is closed where it loads them on request.
        """
        models = {model.name for model in self.statistics(timeout_s)}
        names = sorted(match[1] or "" for model in models if (match := re.fullmatch(r"(?:(.+)_)?detect", model)))
        cards = []
        for answer in [self.for_build(name).ask_config("detect", timeout_s) for name in names]:
            if (error := answer.exception()) is None:
                with suppress(DalidetError):  # someone else's model
                    cards.append(card_in(answer.result().config))
            elif classify(error) is not FailureKind.UNKNOWN_MODEL:
                raise ServerError(self.describe(error))
        return cards

    def gpu_count(self, card: Card) -> int:
        """The GPUs that run the build's detector, and 1 where the server does not tell."""
        for role in ("detect", "evaluate") if card.device == "gpu" else ():
            with suppress(ServerError):
                detector = self.config(role).ensemble_scheduling.step[-1].model_name
                config = self._ask(self._stub.ModelConfig, service_pb2.ModelConfigRequest(name=detector)).config
                return len({gpu for group in config.instance_group for gpu in group.gpus}) or 1
        return 1

    def version(self) -> str:
        return str(self._ask(self._stub.ServerMetadata, service_pb2.ServerMetadataRequest()).version)

    def is_loading(self) -> bool:
        """Whether the server is loading any model, or trying out a version."""
        models = self._ask(self._stub.RepositoryIndex, service_pb2.RepositoryIndexRequest()).models
        return any(one.state == "LOADING" or (one.name, one.state) == (TRIAL_NOTICE, "READY") for one in models)

    def statistics(self, timeout_s: float = _QUESTION_TIMEOUT_S) -> list[Any]:
        return list(self._ask(self._stub.ModelStatistics, service_pb2.ModelStatisticsRequest(), timeout_s).model_stats)

    def describe(self, error: grpc.RpcError, role: str = "detect") -> str:
        kind, details = classify(error), self.details(error)
        if kind is FailureKind.CREDENTIALS:
            return f"{self.url} refused the credentials: {details}"
        if kind is FailureKind.UNKNOWN_MODEL:
            advice = "check --name or, if it is a new version, that the server watches its repository and has loaded it"
            return f"{self.url} serves no model called {prefixed(self.name, role)}; {advice}"
        if re.search("handshake|ssl|tls", details, re.IGNORECASE):
            return f"TLS with {self.url} failed ({details}); check --ca-file, the host's name and that it speaks TLS"
        if re.search("socket closed|reset by peer|broken pipe", details, re.IGNORECASE):
            advice = "it may need --tls or --cert-file, or be the HTTP port (the gRPC port is 8001, not 8000)"
            return f"{self.url} closed the connection ({details}); {advice}"
        return (
            f"no Triton gRPC service answers at {self.url} ({details}); start one with: dalidet serve "
            "(its gRPC port is 8001, not 8000)"
        )

    def details(self, error: grpc.RpcError) -> str:
        """The server's own words, without any header that it may have echoed."""
        details = re.sub(r"^in ensemble '[^']*', ", "", error.details() or error.code().name)
        for _, value in self._metadata:
            secret = value.rpartition(" ")[2]
            details = details.replace(secret, "***") if len(secret) > 3 else details
        return details

    def _describe_absence(self) -> str:
        """Says that the server lacks this build, and lists those that it has."""
        absent = f"{self.url} serves no model " + (
            f"called {self.name}" if self.name else "that was built without a name"
        )
        try:
            names = [card.name or "one without a name" for card in self.cards()]
        except ServerError:
            return f"{absent}, and does not list its models; check --name"
        if not names:
            return f"{absent}, nor any other that dalidet built; check its --model-repository"
        advice = "Choose one with --name, or with name= in Python"
        if VERSION_NAME.fullmatch(self.name):
            advice += ". A new version is loaded only by dalidet serve --watch"
        return f"{absent}; its models are: {', '.join(names)}. {advice}"

    def _ask(self, method: Any, request: Any, timeout_s: float = _QUESTION_TIMEOUT_S) -> Any:
        try:
            return method(request, timeout=min(timeout_s, _QUESTION_TIMEOUT_S), metadata=self._metadata)
        except grpc.RpcError as error:
            raise ServerError(self.describe(error)) from None


def build_of(card: Card) -> str:
    """How a request names the build that must answer it."""
    return f"{card.model_version}:{card.fingerprint()}"


def card_in(config: Any) -> Card:
    if CARD_PARAMETER not in config.parameters:
        raise ServerError(f"the server's model {config.name} was not built by dalidet")
    return Card.parse(config.parameters[CARD_PARAMETER].string_value)


def outputs_in(response: Any) -> dict[str, NDArray[Any]]:
    """The tensors of a response's first sample, without the batch axis."""
    return outputs_of_each(response, 1)[0]


def outputs_of_each(response: Any, count: int) -> list[dict[str, NDArray[Any]]]:
    """The tensors of a response's first `count` samples, without the batch axis."""
    tensors: list[tuple[str, NDArray[Any]]] = [
        (tensor.name, np.ndarray(tensor.shape, _dtype(tensor.datatype), raw))
        for tensor, raw in zip(response.outputs, response.raw_output_contents, strict=True)
    ]
    return [{name: rows[row] for name, rows in tensors} for row in range(count)]


@functools.cache
def _dtype(datatype: str) -> np.dtype[Any]:
    return np.dtype(triton_to_np_dtype(datatype))


def _open_channel(url: str, access: Access, balancing: tuple[str, str]) -> grpc.Channel:
    local = url.startswith(("127.", "localhost:", "[::1]"))
    options = [*_CHANNEL_OPTIONS, balancing, ("grpc.enable_http_proxy", int(not local))]
    files = (access.ca_file, access.key_file, access.cert_file)
    if not access.tls and not any(files):
        return grpc.insecure_channel(f"dns:///{url}", options)
    credentials = grpc.ssl_channel_credentials(*(Path(file).read_bytes() if file else None for file in files))
    return grpc.secure_channel(f"dns:///{url}", credentials, options)
