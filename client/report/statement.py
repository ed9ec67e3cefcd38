"""What a command found, in the order in which it is read. The terminal, the page and `summary.md` all say the same."""

from collections.abc import Sequence
from dataclasses import dataclass

from dalidet.client.metrics.verdicts.judgement import Decision


@dataclass(frozen=True)
class Statement:
    outcome: Decision | None  # None where nothing was asked that could pass or fail
    finding: str  # one clause, without a capital or a full stop
    lead: Sequence[str] = ()  # the evidence, and what to do next
    details: Sequence[str] = ()  # what else was measured, and how
    recipe: str = ""  # lines of TOML that mend the fault; the last of `lead` introduces them
    stage: str | None = None  # at fault

    @property
    def label(self) -> str:
        """Such as "Passed" or "Failed at resize"; empty without an outcome."""
        return (self.outcome or "").capitalize() + (f" at {self.stage}" if self.stage else "")

    @property
    def headline(self) -> str:
        return f"{self.label}: {self.finding}" if self.outcome else self.finding
