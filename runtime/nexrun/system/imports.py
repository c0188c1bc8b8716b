"""Setting a library up when the app imports it, so that an app without it pays nothing."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[], object]]] = {}


def when_imported(name: str, set_up: Callable[[], object]) -> None:
    """Call `set_up` now if the module has been imported, and otherwise as soon as it is."""
    if name in sys.modules:
        set_up()
        return
    _waiting.setdefault(name, []).append(set_up)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Finder:
    _finding = ""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in _waiting or name == self._finding:
            return None
        self._finding = name
        try:
            spec = find_spec(name)
        finally:
            self._finding = ""
        if spec is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, real: Any) -> None:
        self._real = real

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._real
        self._real.exec_module(module)
        for set_up in _waiting.pop(module.__name__, ()):
            set_up()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


_finder = _Finder()
