"""Answers reach a sink in order."""

import itertools
import random
from types import SimpleNamespace

import pytest

from dalidet.client.runs import send


def answers(lengths):
    tickets = (
        SimpleNamespace(place=(file, position)) for file, length in enumerate(lengths) for position in range(length)
    )
    return [SimpleNamespace(turn=turn, place=ticket.place) for turn, ticket in send.numbered(tickets)]


@pytest.mark.parametrize("most_held", [0, 5, 5000])
def test_each_file_keeps_its_order_however_late_an_answer_is(monkeypatch, most_held):
    monkeypatch.setattr(send, "_MAX_HELD", most_held)
    for draw in map(random.Random, range(200)):
        sent = answers(draw.choices([1, 1, 2, 20], k=12))
        arrived = sorted(sent, key=lambda one: one.turn.number + draw.choice([0, 1, 3, 60]) * draw.random())
        places = [one.place for one in send.in_order(arrived)]
        assert sorted(places, key=lambda place: place[0]) == [one.place for one in sent]
        assert most_held < 5000 or places == sorted(places)


def test_later_files_do_not_pile_up_behind_a_late_answer(monkeypatch):
    monkeypatch.setattr(send, "_MAX_HELD", 10)
    late, *others = answers([1] * 100)
    assert len(list(itertools.islice(send.in_order(others), 100))) == 89
    assert len(list(send.in_order([*others, late]))) == 100
