"""The numbers and times of a stream's frames, and the account of those that damage has cost."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

_LEAST_STEP_S = Fraction(1, 1000)
_JITTER_S = Fraction(3, 2000)  # a steady rate's steps differ by a tick, which is often a millisecond
_MAX_COUNTED_GAP_S = 600
_NAMED_GAPS = 5


class Stamps(NamedTuple):
    """Either may be missing or wrong, as in AVI and MPEG-PS."""

    shown_s: Fraction | None  # of the picture's own packet
    decoded_s: Fraction | None  # of the packet at which it left the decoder


@dataclass
class Timeline:
    """A shallow copy is a whole one."""

    usual_step_s: Fraction
    number: int = 0  # of the next frame
    gaps: tuple[range, ...] = ()  # the numbers that are left out
    ending: str = ""  # what is wrong with the stream's end
    _first: tuple[int, Fraction] | None = None  # a frame's number and time
    _last: tuple[int, Fraction] | None = None
    _steps_s: tuple[Fraction, ...] = ()  # the least and the greatest
    _last_stamps: Stamps = Stamps(None, None)  # noqa: RUF009
    _steps_back: tuple[int, int] = (0, 0)  # of each kind of stamp

    def add(self, stamps: Stamps) -> tuple[int, float]:
        """The next frame's number and time. The time is FFmpeg's best guess, except that it always rises."""
        number, time_s = self.number, self._trusted(stamps)
        if self._last:
            last_number, last_s = self._last
            if time_s is None:
                time_s = last_s + (number - last_number) * (self._steady_step_s() or self.usual_step_s)
            elif time_s <= last_s:
                time_s = last_s + _LEAST_STEP_S
            if number == last_number + 1:
                steps_s = (*self._steps_s, time_s - last_s)
                self._steps_s = min(steps_s), max(steps_s)
        elif time_s is None:
            time_s = number * self.usual_step_s
        self._last, self.number = (number, time_s), number + 1
        self._first = self._first or self._last
        return number, float(time_s)

    def leave_out(self, count: int, following: Stamps) -> None:
        """Passes `count` frames or, at a steady rate, as many as fit before the next: some may have left no trace."""
        step_s, time_s = self._steady_step_s(), following.decoded_s if self._trusts_decoding() else following.shown_s
        if step_s and self._last and time_s is not None and 0 < time_s - self._last[1] < _MAX_COUNTED_GAP_S:
            count = max(0, round((time_s - self._last[1]) / step_s) - 1)
        self.gaps += (range(self.number, self.number + count),)
        self.number += count

    def problem(self) -> str | None:
        """It follows the stream's name in a message."""
        faults = []
        if self.gaps:
            places = f" in {len(self.gaps):,} places, first" if len(self.gaps) > 1 else ""
            faults.append(f"is damaged{places} {_after(self.gaps[0].start)}{_left_out(self.gaps)}")
        if self.ending:
            faults.append(f"is {self.ending} {_after(self.number)}")
        return ", and it ".join(faults) or (None if self.number else "holds no frames")

    def _trusted(self, stamps: Stamps) -> Fraction | None:
        """The kind of stamp that has gone back less often, as FFmpeg chooses."""
        last = self._last_stamps
        shown, decoded = (
            count + (now is not None and then is not None and now <= then)
            for count, now, then in zip(self._steps_back, stamps, last, strict=True)
        )
        self._steps_back = shown, decoded
        self._last_stamps = Stamps(*(then if now is None else now for now, then in zip(stamps, last, strict=True)))
        return stamps.decoded_s if stamps.shown_s is None or self._trusts_decoding() else stamps.shown_s

    def _trusts_decoding(self) -> bool:
        return self._steps_back[0] > self._steps_back[1]

    def _steady_step_s(self) -> Fraction | None:
        if not (self._first and self._last and self._steps_s) or self._steps_s[1] - self._steps_s[0] > _JITTER_S:
            return None
        mean_s = (self._last[1] - self._first[1]) / (self._last[0] - self._first[0])
        return self.usual_step_s if math.isclose(mean_s, self.usual_step_s, abs_tol=_JITTER_S / 3) else mean_s


def _after(next_number: int) -> str:
    return f"after frame {next_number - 1}" if next_number else "before its first frame"


def _left_out(gaps: tuple[range, ...]) -> str:
    spans = [f"{gap.start} to {gap[-1]}" if len(gap) > 1 else str(gap.start) for gap in gaps if gap]
    total = sum(map(len, gaps))
    if total < 2:
        return f"; frame {spans[0]} is left out" if total else ""
    more = f" and others, {total:,} in all," if len(spans) > _NAMED_GAPS else ""
    return f"; frames {', '.join(spans[:_NAMED_GAPS])}{more} are left out"
