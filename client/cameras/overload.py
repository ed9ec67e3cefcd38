"""Finds the share of their frames that all cameras can send, and says when it is below 1."""

import logging
import math
import time
from collections.abc import Mapping

from dalidet.client.cameras.account import Load

log = logging.getLogger(__name__)

REPORT_INTERVAL_S = 1.0

_LEAST_SHARE = 0.005
_STEEPEST_CUT, _MARGIN = 0.4, 0.9
_GAIN, _MOST_GAIN = 0.03, 1.5  # each calm report raises the share by that much more than the one before
_STRAINED_REPORTS, _CALM_REPORTS = 3, 10  # in a row, before an overload is taken to begin and to be over
_TRIAL_REPORTS = 2  # calm ones, after which a new overload is put to the test
_REMINDER_S = 600.0


class Governor:
    """It follows the majority, so that one camera which cannot keep up lowers no other's rate.

    What seems an overload may have been a stall. So the full rate is tried once, before the share is raised by steps.
    """

    def __init__(self) -> None:
        self.share = 1.0
        self._tries: dict[str, Load] = {}  # each camera's last report with a frame to send, since the last cut
        self._strained = self._calm = 0  # reports in a row
        self._said_at_s = -math.inf
        self._has_tried_all = False  # in this overload

    def update(self, loads: Mapping[str, Load]) -> None:
        """Takes the latest report of each camera that is running."""
        receiving = {name: load for name, load in loads.items() if load.received or load.is_settling}
        if 2 * sum(load.is_settling for load in receiving.values()) >= len(receiving):  # too few can tell
            self._strained, self._tries = 0, {}
            return
        self._tries = {
            name: load if load.sent or load.late else self._tries.get(name, load) for name, load in receiving.items()
        }
        short = [load for load in self._tries.values() if load.late and not load.is_settling]
        if 2 * len(short) > len(receiving):
            self._strained, self._calm = self._strained + 1, 0
            if self._strained >= _STRAINED_REPORTS or self.share < 1:
                self._lower(sum(load.sent for load in short) / sum(load.sent + load.late for load in short))
        else:
            self._strained, self._calm = 0, self._calm + 1
            self._raise()

    def _lower(self, sent_share: float) -> None:
        if time.monotonic() > self._said_at_s + _REMINDER_S:
            self._said_at_s = time.monotonic()
            log.warning(
                "overloaded: only about %.0f%% of the frames can be answered, so every camera's rate is lowered "
                "evenly; use fewer frames, or add a server or cores",
                max(100 * self.share * sent_share, 1),
            )
        self.share = max(self.share * max(_MARGIN * sent_share, _STEEPEST_CUT), _LEAST_SHARE)
        self._tries = {}

    def _raise(self) -> None:
        if self.share < 1 and self._calm >= _TRIAL_REPORTS and not self._has_tried_all:
            self.share, self._has_tried_all = 1.0, True
        self.share = min(self.share * min(1 + _GAIN * self._calm, _MOST_GAIN), 1.0)
        if self.share == 1 and self._calm > _CALM_REPORTS and self._said_at_s > -math.inf:
            self._said_at_s, self._has_tried_all = -math.inf, False
            log.info("The overload is over: every camera has its full rate again")
