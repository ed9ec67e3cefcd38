"""Printing that every command shares. Users' text is never read as markup."""

import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from dalidet.client.metrics.summary import Failure

_FAILURES_SHOWN = 5

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that a key or class name cannot steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found.group())[1:-1], text)


def print_lines(*lines: str) -> None:
    out.print(printable("\n".join(lines)))


def print_error(message: object) -> None:
    err.print(printable(f"error: {message}"))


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
    columns = TextColumn(label), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=err, transient=True, disable=not err.is_terminal) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total or None)  # 0 means unknown


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        err.print(printable(prefix + record.getMessage()))


def show_library_messages() -> None:
    logger = logging.getLogger("dalidet")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.INFO)
