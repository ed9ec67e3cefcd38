"""The gateway's routes."""

import asyncio
import functools
import hmac
import time
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from fastapi import FastAPI, HTTPException, Request, Response, Security
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field, ValidationError
from starlette.datastructures import QueryParams

from dalidet import __version__
from dalidet.admit import Refusal
from dalidet.builds.card import Card, Limits
from dalidet.client.gateway.ledger import Ledger
from dalidet.client.gateway.meters import Meters
from dalidet.client.gateway.uploads import Uploads
from dalidet.client.gateway.upstream import Unavailable, Upstream
from dalidet.data.documents.single import only_picture, several_in
from dalidet.data.picture_size import plain_jpeg_size, upright_size
from dalidet.detections import Detections
from dalidet.errors import DalidetError, InputError
from dalidet.thresholds import CONFIDENT, Thresholds, ThresholdsFile, classes_called, thresholds_for

_BEARER = HTTPBearer(auto_error=False)
_MAX_FAX_PIXELS = 2**25  # a fax is decoded here, to give it square pixels; A3 at 400 dpi fits
_BINARY = {"type": "string", "format": "binary"}
_BODY = {
    "application/octet-stream": {"schema": _BINARY},
    "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _BINARY}, "required": ["file"]}},
}


class Filter(BaseModel, extra="forbid"):
    min_score: float | None = Field(
        None,
        ge=0,
        le=1,
        description=f"Leave out lower scores. Default: the gateway's or the model's thresholds, or {CONFIDENT}.",
    )
    classes: list[str] = Field([], alias="class", description="Keep only these, by name or id. It may be repeated.")


class Detection(BaseModel, extra="allow"):
    """Whatever else the model gives for an object follows under its own name."""

    class_id: int
    class_name: str
    score: float
    box_xyxy: tuple[float, float, float, float] = Field(description="In pixels of the upright picture.")


class Answer(BaseModel):
    width: int
    height: int
    detections: list[Detection]


class Problem(BaseModel):
    error: str


def make_app(
    upstream: Upstream, ledger: Ledger, token: str | None, max_bytes: int | None, chosen: ThresholdsFile | None
) -> FastAPI:
    meters, uploads = Meters(ledger), Uploads(ledger)
    by_model: dict[tuple[str, int], Thresholds] = {}
    app = FastAPI(title="dalidet", version=__version__, redoc_url=None)

    def thresholds_of(card: Card) -> Thresholds:
        """The server's model may change, and thresholds that do not fit it are no fault of the caller."""
        if chosen is None:
            return thresholds_for(card)
        if (model := (card.weights_sha256, hash(tuple(card.class_names.items())))) not in by_model:
            try:
                by_model[model] = chosen.for_model(card)
            except InputError as error:
                raise Unavailable(str(error)) from None
        return by_model[model]

    async def check_token(given: Annotated[HTTPAuthorizationCredentials | None, Security(_BEARER)]) -> None:
        if not (given and token and hmac.compare_digest(given.credentials.encode(), token.encode())):
            raise HTTPException(401, "send the header Authorization: Bearer TOKEN", {"WWW-Authenticate": "Bearer"})

    guarded = [Security(check_token)] if token else []
    problems: dict[int | str, dict[str, Any]] = {"4XX": {"model": Problem}, "5XX": {"model": Problem}}
    options = Filter.model_json_schema()["properties"]
    parameters = [
        {"name": name, "in": "query", "description": schema["description"], "schema": schema}
        for name, schema in options.items()
    ]
    taken = {"parameters": parameters, "requestBody": {"required": True, "content": _BODY}}

    @app.post("/detect", dependencies=guarded, response_model=Answer, responses=problems, openapi_extra=taken)
    async def detect(request: Request) -> Response:
        """Detects objects in one image file, which is the body or a multipart upload."""
        wanted = _filter_in(request.scope["query_string"])
        began, limits = time.monotonic(), (await upstream.card()).limits
        limit = limits.max_file_bytes
        async with uploads.file_of(request, min(limit, max_bytes or limit)) as file:
            if not file:
                raise InputError("the body is empty; post an image file")
            size_hw = plain_jpeg_size(file)
            is_usual = size_hw and not several_in(file)  # which is spared the wait for a thread
            picture = file if is_usual else await asyncio.to_thread(_only_picture, file, limits)
            found, card = await upstream.detect(picture)
            height, width = size_hw or await asyncio.to_thread(upright_size, picture)
        usual = found.above(thresholds_of(card))
        kept = usual if wanted.min_score is None else found.above(wanted.min_score)
        shown = _of_classes(kept, wanted.classes).to_dicts()
        meters.answered(found, usual, time.monotonic() - began)
        return JSONResponse({"width": width, "height": height, "detections": shown})

    @app.head("/health", include_in_schema=False)
    @app.get("/health", responses=problems)
    async def health() -> dict[str, str]:
        """200 only if the server answers a real picture."""
        try:
            await upstream.check()
            thresholds_of(await upstream.card())
        except DalidetError as error:
            raise Unavailable(str(error)) from None
        return {"status": "ready"}

    @app.get("/metrics", dependencies=guarded, response_class=Response)
    async def metrics() -> Response:
        """For Prometheus."""
        return Response(meters.text(), media_type=CONTENT_TYPE_LATEST)

    async def refuse(request: Request, error: Exception) -> Response:
        status, cause, headers = _explained(error)
        if request.url.path == "/detect":
            meters.refused(status)
        return JSONResponse({"error": cause}, status, headers)

    for kind in (DalidetError, Refusal, HTTPException, 404, 405):
        app.add_exception_handler(kind, refuse)
    return app


@functools.lru_cache(maxsize=64)
def _filter_in(query: bytes) -> Filter:
    """Callers repeat a few queries. FastAPI would parse each again, in a sixth of the time of a whole request."""
    given = QueryParams(query)
    try:
        return Filter.model_validate({**given, "class": given.getlist("class")})
    except ValidationError as error:
        raise HTTPException(400, "; ".join(f"{one['loc'][-1]}: {one['msg']}" for one in error.errors())) from None


def _only_picture(file: bytes, limits: Limits) -> bytes:
    own = limits.model_copy(update={"max_pixels": min(limits.max_pixels, _MAX_FAX_PIXELS)})
    return only_picture(file, own, "post each page or frame as an image, or use dalidet predict")


def _explained(error: Any) -> tuple[int, str, Mapping[str, str] | None]:
    if isinstance(error, Unavailable):
        return 503, str(error), {"Retry-After": "1"}
    if isinstance(error, DalidetError | Refusal):
        return 422 if isinstance(error, InputError | Refusal) else 502, str(error), None
    return error.status_code, error.detail, error.headers


def _of_classes(found: Detections, wanted: list[str]) -> Detections:
    if not wanted:
        return found
    numbers = []
    for text in wanted:
        own = classes_called(text, found.class_names)
        if not own:
            raise HTTPException(400, f"the model has no class {text}")
        numbers += own
    return found[np.isin(found.class_ids, numbers)]
