"""How long a fault of the network is waited out."""

import logging
import time
from collections.abc import Callable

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
            log.warning("cannot read %s (%s); trying again in %g s", name, error, delay_s)
        time.sleep(delay_s)
    return attempt()
