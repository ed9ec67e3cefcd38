"""The share of frames that the cameras send, against a made-up server with a fixed capacity."""

import logging
import statistics

from dalidet.client.cameras.account import Load
from dalidet.client.cameras.overload import Governor


def second(governor, capacity, cameras=10, rate=30):
    tried = round(rate * governor.share)
    sent = min(tried, capacity // cameras)
    governor.update(dict.fromkeys(range(cameras), Load(rate, sent, tried - sent)))
    return sent * cameras


def test_the_share_follows_the_capacity_and_both_changes_are_told(caplog):
    caplog.set_level(logging.INFO, "dalidet")
    governor, sent, shares = Governor(), [], []
    for _ in range(100):
        sent.append(second(governor, 100))
        shares.append(governor.share)
    assert max(shares[10:]) < 0.45 and statistics.mean(sent) > 85
    for _ in range(30):
        second(governor, 1000)
    assert governor.share == 1
    assert [message.partition(":")[0] for message in caplog.messages] == ["overloaded", "The overload is over"]


def test_neither_one_stall_nor_one_bad_camera_lowers_the_rate():
    governor = Governor()
    second(governor, 0)
    for turn in range(10):
        governor.update({"bad": Load(30, 1, 29), "seldom due": Load(30, turn % 5 == 0, 0)})
        assert governor.share == 1
