"""Printing that every command shares. Users' text is never read as markup."""

import itertools
import logging
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from dalidet.client.metrics.summary import Failure
from dalidet.client.report.statement import Statement
from dalidet.data.addresses import without_secrets

_FAILURES_SHOWN = 5
_FIRST_LINE_S, _LONGEST_PAUSE_S = 10.0, 60.0  # of progress in a log

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that a key or class name cannot steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found.group())[1:-1], text)


def print_lines(*lines: str) -> None:
    out.print(printable("\n".join(lines)))


def print_statement(statement: Statement, *, first_line: str | None = None) -> None:
    """Prints all but its details, which belong after the command's tables."""
    recipe = [f"    {line}" for line in statement.recipe.splitlines()]
    print_lines(first_line or statement.headline, *statement.lead, *recipe, "")


def print_error(message: object) -> None:
    """An address that was given where a path belongs has lost a slash, and is shown without its secrets."""
    text = re.sub(r"\w+:/[^/\s]\S*", lambda found: without_secrets(found[0]), str(message))
    err.print(printable(f"error: {text}"))


def print_failures(failures: Iterable[Failure | str], count: int, listed_in: Path) -> None:
    for failure in itertools.islice(failures, _FAILURES_SHOWN):
        print_error(failure if isinstance(failure, str) else f"{failure.shard}: sample {failure.key}: {failure.error}")
    if count > _FAILURES_SHOWN:
        print_error(f"and {count - _FAILURES_SHOWN:,} more in {listed_in}")


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int = 1) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    out.print(table)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, and otherwise lines for a log."""
    if not err.is_terminal:
        with progress_log(label) as show:
            yield show
        return
    columns = TextColumn(label), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=err, transient=True) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total or None)  # 0 means unknown


@contextmanager
def progress_log(label: str) -> Iterator[Callable[[int, int], None]]:
    """Prints ever rarer lines for as long as the block runs, also while nothing is counted."""
    began, ended, count = time.monotonic(), threading.Event(), ""

    def show(done: int, total: int) -> None:
        nonlocal count
        count = f"{done:,} of {total:,}, " if total else f"{done:,} done, "

    def print_lines() -> None:
        pause_s = _FIRST_LINE_S
        while not ended.wait(pause_s):
            err.print(f"{label}: {count}{time.monotonic() - began:.0f} s so far")
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    printer = threading.Thread(target=print_lines, daemon=True)
    printer.start()
    try:
        yield show
    finally:
        ended.set()
        printer.join()


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):  # a log on a full disk must not end the work
            err.print(printable(prefix + record.getMessage()))


def show_library_messages() -> None:
    logger = logging.getLogger("dalidet")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.INFO)
