"""How long a fault of the network is waited out."""

import http.client
import logging
import time
import urllib.error
from collections.abc import Callable

from dalidet.data.addresses import without_secrets
from dalidet.interfaces import Returned

log = logging.getLogger(__name__)

PASSING_STATUSES = {408, 429, 500, 502, 503, 504}

_DELAYS_S = (0.25, 1, 2, 4, 8, 15, 30)


def with_retries(attempt: Callable[[], Returned], may_pass: Callable[[Exception], bool], name: str) -> Returned:
    for delay_s in _DELAYS_S:
        try:
            return attempt()
        except Exception as error:
            if not may_pass(error):
                raise
            log.warning("cannot read %s (%s); trying again in %g s", name, cause_of(error), delay_s)
        time.sleep(delay_s)
    return attempt()


def cause_of(error: Exception) -> str:
    """In one line, and without a web server's own words, which may repeat the request and its secrets."""
    if isinstance(error, urllib.error.HTTPError):
        return f"HTTP Error {error.code}: {http.client.responses.get(error.code, 'unknown status')}"
    if type(error) in (http.client.BadStatusLine, http.client.UnknownProtocol):
        return "the answer is not HTTP"
    return without_secrets(" ".join(str(getattr(error, "strerror", None) or error).split())) or type(error).__name__
