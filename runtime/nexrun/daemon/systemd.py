"""systemd's notification protocol, as in sd_notify(3)."""

import os
import socket
import time
from contextlib import suppress


class Systemd:
    def __init__(self) -> None:
        # Taken out of the environment, so that no job can speak for the service.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        usec, pid = os.environ.pop("WATCHDOG_USEC", ""), os.environ.pop("WATCHDOG_PID", "")
        watched = usec.isdigit() and pid in ("", str(os.getpid()))
        self.watchdog_seconds = int(usec) / 1e6 if watched else None
        """The time after which systemd takes silence for a hang."""

    def notify(self, **fields: object) -> None:
        if self._address:
            text = "\n".join(f"{k}={' '.join(str(v).split())}" for k, v in fields.items())
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.settimeout(1)
                sender.sendto(text.encode(errors="replace"), self._address)

    def reloading(self) -> None:
        self.notify(RELOADING=1, MONOTONIC_USEC=time.monotonic_ns() // 1000)
