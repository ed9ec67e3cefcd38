"""Closes those of Triton's APIs with which a caller could change the server."""

import argparse
import secrets
from collections.abc import Sequence

_FLAGS = {"grpc": "--grpc-restricted-protocol", "http": "--http-restricted-api"}
_CLOSED = {"shared-memory", "logging", "trace", "model-repository"}
# Triton's refusal quotes this. No header's name can hold a colon, so reading the process list opens nothing.
_HEADER = "none: dalidet has closed this API"


def restricted_by(flags: Sequence[str], protocol: str) -> set[str]:
    """The APIs of `protocol`, which is grpc or http, that these flags put behind a secret."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(_FLAGS[protocol], dest="groups", action="append", default=[])
    return {api for group in parser.parse_known_args(flags)[0].groups for api in group.partition(":")[0].split(",")}


def closing_flags(flags: Sequence[str], *, loads_on_request: bool) -> list[str]:
    """Triton's flags that close every such API for which `flags` give no secret of their own.

    Unless it `loads_on_request`, Triton refuses to load or unload a model anyway. gRPC then keeps the list of models,
    which belongs to the same API, and which clients watch while they wait for a version.
    """
    closed = {protocol: _CLOSED - restricted_by(flags, protocol) for protocol in _FLAGS}
    if not loads_on_request:
        closed["grpc"].discard("model-repository")
    return [
        f"{_FLAGS[protocol]}={','.join(sorted(apis))}:{_HEADER}={secrets.token_hex(16)}"
        for protocol, apis in closed.items()
        if apis
    ]
