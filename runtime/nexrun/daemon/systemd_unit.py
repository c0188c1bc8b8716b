"""The systemd unit."""

import math
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from nexrun.daemon.options import STOP_MARGIN_SECONDS
from nexrun.errors import NexrunError
from nexrun.text import quoted

_HOMES = ("/home", "/root", "/run/user")
_TEMPORARY = ("/tmp", "/var/tmp")
_OPEN = "# No sandbox: a crontab's lines expect the whole machine, as under cron."
# Left out: MemoryDenyWriteExecute, which breaks cffi and JITs; ProcSubset, which hides the boot id.
_HARDENING = """\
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
    readable: Sequence[str] = ()
    """What the sandbox must not hide, besides the above."""
    crontabs: Sequence[tuple[str, bool]] = ()
    http: str | None = None
    stop_timeout: float = 60
    hardened: bool = True
    deploy_folder: str | None = None
    """It holds the releases. Given the link, systemd would open only the first to writing."""

    def text(self) -> str:
        if not re.fullmatch(r"\w[\w.@-]*", self.user):
            raise NexrunError(f"{quoted(self.user)} is not a user's name")
        # Flags pin the app and its state, so that no variable can part the service from the shell.
        nexrun = ["-P", "-m", "nexrun"]
        nexrun += ["--app", self.app] if self.app else []
        nexrun += ["--state-dir", self.state]
        serve = ["serve", "--stop-timeout", f"{self.stop_timeout:.12g}"]
        serve += ["--http", self.http] if self.http else []
        for path, system in self.crontabs:
            serve += ["--system-crontab" if system else "--crontab", path]
        return f"""\
[Unit]
Description=nexrun scheduler
Wants=network-online.target
After=network-online.target remote-fs.target nss-user-lookup.target time-sync.target

[Service]
Type=notify
User={self.user}
WorkingDirectory={_text(self.folder.rstrip("/"))}/
EnvironmentFile=-/etc/nexrun.env
ExecStart={self._command(*nexrun, *serve)}
ExecReload={self._command(*nexrun, "reload")}
SyslogIdentifier=nexrun
Restart=on-failure
RestartSec=2
WatchdogSec=30
TimeoutStartSec=330
# Only the scheduler is told to stop, so that child jobs can finish.
KillMode=mixed
TimeoutStopSec={math.ceil(self.stop_timeout + STOP_MARGIN_SECONDS + 5)}
# A job that is killed for lack of memory is a failed run, and no reason to stop the rest.
OOMPolicy=continue

{self._sandbox() if self.hardened else _OPEN}

[Install]
WantedBy=multi-user.target
"""

    def _command(self, *arguments: str) -> str:
        # In a program's own path, systemd refuses quotes and has no way to escape "$".
        program = ["/usr/bin/env"] * any(mark in self.python for mark in "$'\"\\")
        words = (*program, self.python, *arguments)
        return " ".join(_word(word).replace("$", "$$") for word in words)

    def _sandbox(self) -> str:
        writable = [self.deploy_folder or self.folder, *self.writable]
        writable += [] if _any_under([self.state], writable) else [self.state]
        needed = [*writable, self.python, *self.readable]
        needed += [os.path.realpath(path) for path in needed]
        if shared_tmp := _any_under(needed, _TEMPORARY):
            writable += _TEMPORARY  # only a private one is writable by itself
        return f"""\
ProtectSystem=strict
ReadWritePaths={" ".join(map(_word, writable))}
ProtectHome={"read-only" if _any_under(needed, _HOMES) else "yes"}
PrivateTmp={"no" if shared_tmp else "yes"}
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
