"""Small interfaces and types that every package uses."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from types import TracebackType
from typing import Self, TypeVar

Returned = TypeVar("Returned")  # by a function that is passed in
Progress = Callable[[int, int], object]  # called with the work done and the total


class Resource(ABC):
    """Holds something open until `close`, which a `with` block calls."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()
