"""What differs between S3 and Google Cloud Storage: connecting, reading one version of an object, and faults."""

import functools
import os
from abc import ABC, abstractmethod
from typing import Any

from dalidet.data.remote.retries import PASSING_STATUSES
from dalidet.errors import InputError

CONNECTIONS = 16

_SETTINGS = ("AWS_", "FSSPEC_", "GOOGLE_", "STORAGE_EMULATOR_")


class Replaced(Exception):
    """The object is no longer the version that was asked for."""


class ObjectStore(ABC):
    files: Any  # an fsspec file system
    extra: str
    version_field: str
    credentials_advice: str

    @abstractmethod
    def read(self, path: str, version: str, start: int, end: int) -> bytes: ...

    @abstractmethod
    def may_pass(self, error: Exception) -> bool: ...

    @abstractmethod
    def is_refusal(self, error: Exception) -> bool: ...


class _S3(ObjectStore):
    extra, version_field = "s3", "ETag"
    credentials_advice = (
        "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; for a public bucket set FSSPEC_S3_ANON=true"
    )

    def __init__(self) -> None:
        import fsspec.config
        import s3fs

        # Three layers of retries would multiply, so only ours is left.
        config = {"retries": {"total_max_attempts": 1}, "max_pool_connections": CONNECTIONS}
        config |= fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        self.files = s3fs.S3FileSystem(config_kwargs=config, use_listings_cache=False, skip_instance_cache=True)
        self.files.retries = 1

    def read(self, path: str, version: str, start: int, end: int) -> bytes:
        from fsspec.asyn import sync

        bucket, _, key = path.partition("/")
        try:
            answer = self.files.call_s3(
                "get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{end - 1}", IfMatch=version
            )
        except OSError as error:
            if _s3_status(error) in (412, 416):
                raise Replaced from None
            raise
        return bytes(sync(self.files.loop, _body_of, answer, version))

    def may_pass(self, error: Exception) -> bool:
        import aiohttp
        from botocore import exceptions

        lost = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
        is_lost = isinstance(error, (*lost, aiohttp.ClientError, ConnectionError, TimeoutError))
        return (is_lost and not isinstance(error, exceptions.SSLError)) or _s3_status(error) in PASSING_STATUSES

    def is_refusal(self, error: Exception) -> bool:
        from botocore import exceptions

        missing = (exceptions.NoCredentialsError, exceptions.PartialCredentialsError, exceptions.ProfileNotFound)
        return isinstance(error, (*missing, PermissionError))


async def _body_of(answer: Any, version: str) -> Any:
    try:
        if answer.get("ETag", version) != version:  # some servers ignore If-Match
            raise Replaced
        return await answer["Body"].read()
    finally:
        answer["Body"].close()


def _s3_status(error: BaseException) -> int | None:
    answer = getattr(error.__cause__ or error, "response", None)
    return answer.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(answer, dict) else None


class _Gcs(ObjectStore):
    extra, version_field = "gcs", "generation"
    credentials_advice = "check GOOGLE_APPLICATION_CREDENTIALS, or run gcloud auth application-default login"

    def __init__(self) -> None:
        # The package's default class also asks Google's control plane about each bucket, whatever the endpoint.
        from gcsfs.core import GCSFileSystem

        access = {"token": "anon"} if os.environ.get("STORAGE_EMULATOR_HOST") else {}
        self.files = GCSFileSystem(use_listings_cache=False, skip_instance_cache=True, **access)

    def read(self, path: str, version: str, start: int, end: int) -> bytes:
        return bytes(self.files.cat_file(path, start, end, generation=version))

    def may_pass(self, error: Exception) -> bool:
        return False  # gcsfs has already tried again

    def is_refusal(self, error: Exception) -> bool:
        return getattr(error, "code", None) == 401 or str(error).startswith("Forbidden")


_KINDS: dict[str, type[ObjectStore]] = {"s3": _S3, "gs": _Gcs}

SCHEMES = tuple(f"{scheme}://" for scheme in _KINDS)


def store_for(url: str) -> ObjectStore:
    settings = tuple((name, os.environ[name]) for name in os.environ if name.startswith(_SETTINGS))
    return _store(url.partition(":")[0], os.getpid(), settings)


@functools.cache
def _store(scheme: str, _process: int, _settings: object) -> ObjectStore:
    """A connection outlives neither a fork nor a change of credentials."""
    try:
        return _KINDS[scheme]()
    except ImportError:
        raise InputError(f"to read {scheme}:// URLs, install dalidet with its [{_KINDS[scheme].extra}] extra") from None
