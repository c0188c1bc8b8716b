"""Setting a library up when the app imports it, so that an app without it pays nothing."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def when_imported(name: str, set_up: Callable[[], object]) -> None:
    """Call `set_up` now if the module has been imported, and otherwise as soon as it is."""
    if name in sys.modules:
        set_up()
    else:
        sys.meta_path.insert(0, _Hook(name, set_up))


class _Hook:
    """Stands in as the module's finder and loader."""

    def __init__(self, name: str, set_up: Callable[[], object]) -> None:
        self._name, self._set_up = name, set_up
        self._finding = False
        self._loader: Any = None

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._name or self._finding:
            return None
        self._finding = True
        try:
            spec = find_spec(name)
        finally:
            self._finding = False
        if spec is not None:
            self._loader, spec.loader = spec.loader, self  # type: ignore[assignment]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        sys.meta_path.remove(self)
        self._set_up()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
