"""A note, in space set aside beforehand, of the slots that may have started unrecorded."""

import os
import struct

from nexrun.ledger.models import Span
from nexrun.system.state import StateFolder, boot_id

_LAYOUT = struct.Struct("<qqq40s")
# Each slot is noted exactly, which survives a crash. A power cut may lose that, so every so
# often a horizon beyond it is forced to the disk.
_HORIZON = 10_000


class Mark:
    def __init__(self, state: StateFolder) -> None:
        self._fd = state.open("unrecorded")
        self._boot = boot_id().encode()
        self._horizon = 0
        self.span: Span | None = None
        if os.fstat(self._fd).st_size < _LAYOUT.size:
            try:
                self.clear()
            except OSError as error:
                raise state.unusable(error) from None

    def read(self) -> Span | None:
        after, through, horizon, boot = _LAYOUT.unpack(os.pread(self._fd, _LAYOUT.size, 0))
        if through:
            self.span = (after, through if boot.rstrip(b"\0") == self._boot else horizon)
        return self.span

    def extend(self, slot: int) -> None:
        after, through = self.span or (slot - 1, slot)
        self.span = after, through = min(after, slot - 1), max(through, slot)
        beyond = through > self._horizon
        horizon = through + _HORIZON if beyond else self._horizon
        os.pwrite(self._fd, _LAYOUT.pack(after, through, horizon, self._boot), 0)
        if beyond:
            os.fsync(self._fd)
            self._horizon = horizon

    def clear(self) -> None:
        self.span, self._horizon = None, 0
        os.pwrite(self._fd, bytes(_LAYOUT.size), 0)

    def close(self) -> None:
        os.close(self._fd)
