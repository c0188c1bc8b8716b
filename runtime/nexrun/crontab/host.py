"""What depends on the machine: which files of a folder its cron runs, and what a boot is."""

import os
import re
from contextlib import suppress
from pathlib import Path

from nexrun.errors import ScheduleError
from nexrun.system.logs import log
from nexrun.system.state import boot_id
from nexrun.text import printable

_NEVER_RUN = re.compile(r"[.#].*|.*(~|\.rpm(save|orig|new)|\.(dpkg|ucf)-\w+)", re.S)
_DEBIAN_NAME = re.compile(r"[A-Za-z0-9_-]+")
_HOSTS_PID_NAMESPACE = "pid:[4026531836]"  # a constant of the kernel's


def crontab_files(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    try:
        names = sorted(name for name in os.listdir(path) if not _NEVER_RUN.fullmatch(name))
    except OSError as error:
        raise ScheduleError(f"{path}: the folder cannot be read: {error.strerror}") from None
    files = []
    for name in names:
        if not os.path.isfile(file := os.path.join(path, name)):
            continue
        if _DEBIAN_NAME.fullmatch(name) or not has_debians_cron():
            files.append(file)
        else:
            log.warning(
                f"{printable(file)} is left out, as by this machine's cron; to run it, "
                "give it a name of only letters, digits, _ and -"
            )
    return files


def has_debians_cron() -> bool:
    """cronie and the others install `crond`, and run files with any name."""
    return os.path.exists("/etc/debian_version") and not os.path.exists("/usr/sbin/crond")


def boot() -> str | None:
    """It differs after each boot of the machine, and after each start of a container."""
    container = ""
    with suppress(OSError):
        if (namespace := os.readlink("/proc/self/ns/pid")) != _HOSTS_PID_NAMESPACE:
            container = f" {namespace}"  # a number that is used again, unlike its start time
            container += " " + Path("/proc/1/stat").read_text().rpartition(")")[2].split()[19]
    return boot_id() + container or None
