"""The notebook in which a chain's words collect, until the task is built from them."""

from collections.abc import Callable
from typing import Any, Self


class BuilderBase:
    """Words only take notes. A mistake waits for the build, which knows the task's name."""

    __slots__ = ("_added", "_error", "_options")

    def __init__(self) -> None:
        self._options: dict[str, Any] = {}
        self._added: dict[str, tuple[Any, ...]] = {}
        self._error: str | None = None

    def _set(self, word: str, parse: Callable[..., object], *given: object) -> Self:
        """Note a setting. Two different values would make the order matter, so they are refused."""
        try:
            value = parse(*given)
        except ValueError as error:
            return self._refuse(error)
        if self._options.setdefault(word, value) != value:
            self._refuse(f"{word} is given twice, with different values; keep one")
        return self

    def _add(self, word: str, parse: Callable[..., object], *given: object) -> Self:
        """Note one more of something that may be given many times."""
        try:
            self._added[word] = (*self._added.get(word, ()), parse(*given))
        except ValueError as error:
            self._refuse(error)
        return self

    def _refuse(self, problem: object) -> Self:
        self._error = self._error or str(problem)
        return self
