"""The systemd unit."""

import math
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from nexrun.daemon.supervisor import STOP_MARGIN
from nexrun.errors import NexrunError
from nexrun.text import quoted

_HOMES = ("/home", "/root", "/run/user")
_TEMPORARY = ("/tmp", "/var/tmp")
_OPEN = "# No sandbox: a crontab's lines expect the whole machine, as under cron."
# Left out: MemoryDenyWriteExecute, which breaks cffi and JITs; ProcSubset, which hides the boot id.
_HARDENING = """\
UMask=0027
NoNewPrivileges=yes
CapabilityBoundingSet=
PrivateDevices=yes
ProtectClock=yes
ProtectControlGroups=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
ProtectProc=invisible
LockPersonality=yes
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
SystemCallArchitectures=native
SystemCallFilter=@system-service
SystemCallErrorNumber=EPERM"""


class Unit(NamedTuple):
    python: str
    app: str | None
    folder: str
    state: str
    user: str
    writable: Sequence[str] = ()
    crontabs: Sequence[tuple[str, bool]] = ()
    http: str | None = None
    stop_timeout: float = 60
    hardened: bool = True

    def text(self) -> str:
        if not re.fullmatch(r"\w[\w.@-]*", self.user):
            raise NexrunError(f"{quoted(self.user)} is not a user's name")
        # Flags pin the app and its state, so that no variable can part the service from the shell.
        nexrun = [
            "-P",
            "-m",
            "nexrun",
            *(["--app", self.app] if self.app else []),
            "--state-dir",
            self.state,
        ]
        serve = ["serve", "--stop-timeout", f"{self.stop_timeout:g}"]
        serve += ["--http", self.http] if self.http else []
        for path, system in self.crontabs:
            serve += ["--system-crontab" if system else "--crontab", path]
        return f"""\
[Unit]
Description=nexrun scheduler
Wants=network-online.target
After=network-online.target time-sync.target

[Service]
Type=notify
User={self.user}
WorkingDirectory={_text(self.folder)}/
EnvironmentFile=-/etc/nexrun.env
ExecStart={self._command(*nexrun, *serve)}
ExecReload={self._command(*nexrun, "reload")}
Restart=on-failure
RestartSec=2
WatchdogSec=30
TimeoutStartSec=330
# Only the supervisor is told to stop, so that child jobs can finish.
KillMode=mixed
TimeoutStopSec={math.ceil(self.stop_timeout + STOP_MARGIN + 5)}
# A job that is killed for lack of memory is a failed run, and no reason to stop the rest.
OOMPolicy=continue

{self._sandbox() if self.hardened else _OPEN}

[Install]
WantedBy=multi-user.target
"""

    def _command(self, *arguments: str) -> str:
        return " ".join(
            [_word(self.python), *(_word(word).replace("$", "$$") for word in arguments)]
        )

    def _sandbox(self) -> str:
        inside = self.state.startswith(self.folder + os.sep)
        writable = [self.folder, *[self.state] * (not inside), *self.writable]
        needed = [*writable, self.python, os.path.realpath(self.python)]
        return f"""\
ProtectSystem=strict
ReadWritePaths={" ".join(map(_word, writable))}
ProtectHome={"read-only" if _any_under(needed, _HOMES) else "yes"}
PrivateTmp={"no" if _any_under(needed, _TEMPORARY) else "yes"}
{_HARDENING}"""


def _any_under(paths: Sequence[str], folders: Sequence[str]) -> bool:
    return any(f"{path}/".startswith(f"{folder}/") for path in paths for folder in folders)


def _text(value: str) -> str:
    if not value.isprintable():
        raise NexrunError(
            f"a unit file cannot hold {quoted(value)}; use a path without control characters"
        )
    return value.replace("%", "%%")


def _word(value: str) -> str:
    if re.fullmatch(r"[\w/.:@=-]+", value):
        return value
    return '"{}"'.format(_text(value).replace("\\", "\\\\").replace('"', '\\"'))
