"""The one table that says what kind of failure a server's error is."""

import math
from enum import Enum, auto

from grpc import RpcError, StatusCode

from dalidet.admit import DECODE_ERRORS, OTHER_BUILD
from dalidet.detections import Arrays
from dalidet.errors import ENGINE_GONE, NOT_FINITE


class FailureKind(Enum):
    BAD_INPUT = auto()
    CREDENTIALS = auto()
    OVERLOAD = auto()
    OTHER_BUILD = auto()
    UNKNOWN_MODEL = auto()
    GONE = auto()  # the server, or one of its workers
    TIMEOUT = auto()
    UNDECODABLE = auto()  # some file of the batch, perhaps another caller's
    NOT_FINITE = auto()
    OTHER = auto()


# The first row holds that has the error's status, or a phrase of its message. Triton gives UNAVAILABLE for many kinds.
_TABLE: list[tuple[FailureKind, list[StatusCode], list[str]]] = [
    (FailureKind.BAD_INPUT, [StatusCode.INVALID_ARGUMENT], []),
    (FailureKind.CREDENTIALS, [StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED], ["protocol is restricted"]),
    (FailureKind.OVERLOAD, [StatusCode.RESOURCE_EXHAUSTED], ["Exceeds maximum queue size"]),
    (FailureKind.OTHER_BUILD, [], [OTHER_BUILD]),
    (FailureKind.UNKNOWN_MODEL, [StatusCode.NOT_FOUND], ["unknown model"]),
    (FailureKind.GONE, [StatusCode.UNAVAILABLE, StatusCode.CANCELLED], ["Stub process", ENGINE_GONE]),
    (FailureKind.TIMEOUT, [StatusCode.DEADLINE_EXCEEDED], []),
    (FailureKind.UNDECODABLE, [], DECODE_ERRORS),
    (FailureKind.NOT_FINITE, [], [NOT_FINITE]),
]
OUTAGES = {FailureKind.OTHER_BUILD, FailureKind.UNKNOWN_MODEL, FailureKind.GONE}  # the build is not being served


def classify(error: RpcError) -> FailureKind:
    message = error.details() or ""
    for kind, codes, phrases in _TABLE:
        if error.code() in codes or any(phrase in message for phrase in phrases):
            return kind
    return FailureKind.OTHER


def is_finite(outputs: Arrays) -> bool:
    """Whether the boxes and scores of an answer, if it has any, are free of NaN and infinity."""
    return "SCORES" not in outputs or math.isfinite(outputs["SCORES"].sum() + outputs["BOXES"].sum())
