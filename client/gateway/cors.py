"""Lets web pages of named origins call the gateway."""

import re

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware

from dalidet.errors import InputError

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(?::(\d{1,5}))?/?")
_USUAL_PORTS = {"http": "80", "https": "443"}


def origin_in(text: str) -> str:
    """The origin as a browser sends it: in lower case, with no slash at its end and no usual port."""
    if text == "*":
        return text
    if not (match := _ORIGIN.fullmatch(text.strip().lower())):
        raise InputError(
            "--cors takes the scheme, host and port of a page in ASCII, with no path, "
            "such as https://app.example.com or http://localhost:3000; repeat it for several"
        )
    scheme, host, port = match.groups()
    return f"{scheme}://{host}" + ("" if port in (None, _USUAL_PORTS.get(scheme)) else f":{port}")


def allow_origins(app: FastAPI, origins: list[str]) -> None:
    """A browser's preflight is answered without the token, which it cannot send. The request itself needs it."""
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "HEAD", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
