"""Stores a builder's options until the task is built."""

from collections.abc import Callable
from typing import Any, Self


class BuilderBase:
    """An error waits for the build too, which knows the task's name."""

    __slots__ = ("_error", "_options")

    def __init__(self) -> None:
        self._options: dict[str, Any] = {}
        self._error: str | None = None

    def _set(self, option: str, parse: Callable[..., object], *given: object) -> Self:
        """Two different values would make the order matter, so they are refused."""
        try:
            value = parse(*given)
        except ValueError as error:
            return self._refuse(error)
        if self._options.setdefault(option, value) != value:
            self._refuse(f"{option} is given twice, with different values; keep one")
        return self

    def _add(self, option: str, parse: Callable[..., object], *given: object) -> Self:
        """For an option that may be given many times. Its value is a tuple."""
        try:
            self._options[option] = (*self._options.get(option, ()), parse(*given))
        except ValueError as error:
            self._refuse(error)
        return self

    def _refuse(self, problem: object) -> Self:
        self._error = self._error or str(problem)
        return self
