"""The share of frames that the cameras send, against a made-up server with a fixed capacity."""

import logging
import statistics
import time
from contextlib import suppress
from unittest import mock

import pytest

from dalidet.client.cameras.account import Account, Dropped, Load
from dalidet.client.cameras.overload import Governor
from dalidet.client.cameras.pacing import Backlog, Pacer
from dalidet.data.video.live import Arrival, LivePacket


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


def test_the_full_rate_is_back_two_seconds_after_a_long_stall_each_time():
    governor = Governor()
    for _ in range(2):
        for _ in range(5):
            second(governor, 0)
        assert governor.share < 0.1
        for calm in range(1, 15):
            second(governor, 1000)
            assert (governor.share == 1) == (calm >= 2)


def test_cameras_that_wait_for_decoders_are_no_overload_and_a_few_of_them_hide_none(caplog):
    governor, stalled, waiting = Governor(), Load(30, 4, 26), Load(0, 0, 0, is_settling=True)
    for opened in range(1, 6):
        governor.update({number: stalled if number < opened else waiting for number in range(10)})
    assert (governor.share, caplog.messages) == (1, [])
    for _ in range(3):
        governor.update({number: stalled if number < 8 else waiting for number in range(10)})
    assert governor.share < 0.5 and caplog.messages[0].startswith("overloaded")


@pytest.mark.parametrize("opens", [True, False])
def test_frames_are_late_again_once_a_decoder_has_had_its_time_or_has_failed_to_open(monkeypatch, opens):
    monkeypatch.setattr("dalidet.client.cameras.pacing._SETTLING_S", 0.05 if opens else 600)
    account, backlog = Account("gate", None), Backlog()
    pacer = Pacer(mock.Mock(), account, first=0, every=1, rate=None, most_in_flight=4)
    with suppress(Dropped), pacer.opening():
        for age_s in range(6, 1, -1):
            packet = LivePacket(mock.Mock(size=1, is_keyframe=False), Arrival(None, 0, time.monotonic() - age_s))
            backlog.put(packet, is_settling=account.is_settling())
        assert account.report().load.is_settling
        if not opens:
            raise Dropped("server", "away")
    backlog.end()
    admitted = [bool(pacer.admit(one.arrival)) for one in pacer.packets(backlog)]  # and none is ever answered
    assert admitted == [True, False, False, False, False]
    assert account.report().load == Load(5, 1, 4, is_settling=False)
