"""Errors that a user can act on. Anything else is a bug and keeps its traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # each of Triton's workers imports this module, and few of them need pydantic
    from pydantic import ValidationError

# In a server's message, by which the client knows the fault.
NOT_FINITE = "the detector returned NaN or infinity"
ENGINE_GONE = "the engine's process has ended"
VIDEO_NOT_DECODED = "DALI could not decode the video"
STREAM_LOST = "the server has no decoder at this point of the stream"
STREAM_REFUSED = "the server cannot decode the stream"

NO_JPEG_DECODER = (
    "the GPU has no room for its JPEG decoder, which would give wrong pixels. It has too little free memory, or too "
    "many processes use it; serve fewer models on this GPU, or stop other programs that use it"
)


class DalidetError(Exception):
    """Base class: the message says where, what was found and what to do."""


class InputError(DalidetError):
    """An argument, file or sample cannot be used."""


class ServerError(DalidetError):
    """The server cannot be started or reached, or it failed a request."""


def check_version(what: object, version: object, newest: int) -> None:
    """Raises `InputError` if `what` is stored in a format that a later dalidet wrote."""
    if isinstance(version, int) and version > newest:
        raise InputError(f"{what} has the newer format {version}; upgrade dalidet")


@contextmanager
def validating(fault: str) -> Iterator[None]:
    """Turns what pydantic finds in the block into an `InputError` that begins with `fault`."""
    from pydantic import ValidationError

    try:
        yield
    except ValidationError as error:
        raise InputError(f"{fault}: {explain(error)}") from None


def explain(error: "ValidationError") -> str:
    """One line for the first few problems that pydantic found."""
    problems = []
    for problem in error.errors()[:5]:
        message = problem["msg"].removeprefix("Value error, ")
        where = ".".join(str(step) for step in problem["loc"])
        found = f" (found {problem['input']!r})" if isinstance(problem["input"], str | int | float) else ""
        problems.append(f"{where}: {message}{found[:80]}" if where else message)
    return "; ".join(problems)
