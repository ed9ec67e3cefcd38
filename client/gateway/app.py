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
from pydantic import ValidationError
from starlette.datastructures import QueryParams

from dalidet import __version__
from dalidet.admit import Refusal
from dalidet.builds.card import Card, Limits
from dalidet.client.gateway.ledger import Ledger
from dalidet.client.gateway.meters import Meters
from dalidet.client.gateway.models import Models, public_name
from dalidet.client.gateway.schema import Answer, Model, ModelList, Options, Problem
from dalidet.client.gateway.tiling import Tiling
from dalidet.client.gateway.uploads import Uploads
from dalidet.client.gateway.upstream import Unavailable
from dalidet.data.documents.single import only_picture, several_in
from dalidet.data.picture_size import plain_jpeg_size, upright_size
from dalidet.detections import Detections
from dalidet.errors import DalidetError, InputError
from dalidet.thresholds import classes_called

_BEARER = HTTPBearer(auto_error=False)
_MAX_FAX_PIXELS = 2**25  # a fax is decoded here, to give it square pixels; A3 at 400 dpi fits
_BINARY = {"type": "string", "format": "binary"}
_BODY = {
    "application/octet-stream": {"schema": _BINARY},
    "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _BINARY}, "required": ["file"]}},
}


def make_app(models: Models, ledger: Ledger, *, token: str | None, max_bytes: int | None, timeout_s: float) -> FastAPI:
    meters, uploads = Meters(ledger, public_name(models.usual_name)), Uploads(ledger)
    tiling = Tiling(ledger, timeout_s)
    app = FastAPI(title="dalidet", version=__version__, redoc_url=None)

    def file_limit(card: Card) -> int:
        return min(card.limits.max_file_bytes, max_bytes or card.limits.max_file_bytes)

    async def check_token(given: Annotated[HTTPAuthorizationCredentials | None, Security(_BEARER)]) -> None:
        if not (given and token and hmac.compare_digest(given.credentials.encode(), token.encode())):
            raise HTTPException(401, "send the header Authorization: Bearer TOKEN", {"WWW-Authenticate": "Bearer"})

    guarded = [Security(check_token)] if token else []
    problems: dict[int | str, dict[str, Any]] = {"4XX": {"model": Problem}, "5XX": {"model": Problem}}
    options = Options.model_json_schema()["properties"]
    parameters = [
        {"name": name, "in": "query", "description": schema["description"], "schema": schema}
        for name, schema in options.items()
    ]
    taken = {"parameters": parameters, "requestBody": {"required": True, "content": _BODY}}

    @app.post("/detect", dependencies=guarded, response_model=Answer, responses=problems, openapi_extra=taken)
    async def detect(request: Request) -> Response:
        """Detects objects in one image file, which is the body or a multipart upload."""
        wanted, began = _options_in(request.scope["query_string"]), time.monotonic()
        upstream, card = await models.find(wanted.model)
        async with uploads.file_of(request, file_limit(card)) as file:
            if not file:
                raise InputError("the body is empty; post an image file")
            size_hw = plain_jpeg_size(file)
            is_usual = size_hw and not several_in(file)  # which is spared the wait for a thread
            picture = file if is_usual else await asyncio.to_thread(_only_picture, file, card.limits)
            found, card = await (tiling.detect(upstream, picture) if wanted.tile else upstream.detect(picture))
            height, width = size_hw or await asyncio.to_thread(upright_size, picture)
        usual = found.above(models.thresholds_of(card))
        kept = _of_classes(usual if wanted.min_score is None else found.above(wanted.min_score), wanted.classes)
        shown = await asyncio.to_thread(kept.to_dicts) if wanted.tile else kept.to_dicts()  # tiles find thousands
        name = public_name(card.name)
        meters.answered(name, found, usual, time.monotonic() - began)
        return JSONResponse(
            {"model": name, "version": card.model_version, "width": width, "height": height, "detections": shown}
        )

    @app.get("/models", dependencies=guarded, responses=problems)
    async def list_models() -> ModelList:
        """The models that the server has loaded."""
        return ModelList(models=[Model.of(card, models.usual_name, file_limit(card)) for card in await models.cards()])

    @app.head("/health", include_in_schema=False)
    @app.get("/health", responses=problems)
    async def health() -> dict[str, str]:
        """200 only if the server answers a real picture."""
        try:
            await models.check()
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
def _options_in(query: bytes) -> Options:
    """Callers repeat a few queries. FastAPI would parse each again, in a sixth of the time of a whole request."""
    given = QueryParams(query)
    try:
        return Options.model_validate({**given, "class": given.getlist("class")})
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
            raise HTTPException(400, f"the model has no class {text}; GET /models lists its classes")
        numbers += own
    return found[np.isin(found.class_ids, numbers)]
