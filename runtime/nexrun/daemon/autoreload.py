"""`serve --watch`: noticing edits."""

import os
from collections.abc import Iterable


class FileWatcher:
    def __init__(self) -> None:
        self._seen: dict[str, object] = {}

    def add(self, files: Iterable[str]) -> None:
        for file in files:
            self._seen.setdefault(file, _stamp(file))

    def changed(self) -> bool:
        before, self._seen = self._seen, {file: _stamp(file) for file in self._seen}
        return before != self._seen


def _stamp(file: str) -> object:
    try:
        found = os.stat(file)
    except OSError:
        return None
    return found.st_mtime_ns, found.st_size
