"""The objects that the lines of events leave in a zone, and the exits that a kill has kept from being written."""

from collections.abc import Iterable

from dalidet.client.cameras.account import Fields, iso, seconds_of


def open_visits(events: Iterable[Fields]) -> list[Fields]:
    """The entries of one camera that have no exit after them."""
    entries = {}
    for event in events:
        visit = event.get("zone"), event.get("track_id")
        if event.get("direction") == "enter":
            entries[visit] = event
        elif event.get("direction") == "exit":
            entries.pop(visit, None)
    return list(entries.values())


def exit_after(entry: Fields, duration_s: float) -> Fields:
    duration_s = max(duration_s, 0.0)
    time = iso(seconds_of(entry["time"]) + duration_s)
    return {**entry, "time": time, "direction": "exit", "duration_s": round(duration_s, 3)}
