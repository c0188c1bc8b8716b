"""The state folder: files in it that only its owner can open."""

import os
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from nexrun.errors import NexrunError

if TYPE_CHECKING:
    from nexrun.system.hostlocks import HostLocks


def boot_id() -> str:
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return ""


LEDGER_URL, APP_NAME = "ledger-url", "app-name"
"""The files from which one-off commands learn which ledger the daemon uses."""


class StateFolder:
    chosen: StateFolder | None = None
    """That of the app which nexrun has loaded or started in this process."""

    def __init__(self, path: str) -> None:
        self.path = os.path.realpath(os.path.expanduser(path))  # a link may move

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> str:
        return os.path.join(self.path, name)

    def create(self) -> None:
        try:
            if not os.path.isdir(self.path):
                os.makedirs(self.path, 0o700, exist_ok=True)
                _chown_like(self.path, os.path.dirname(self.path))
            elif os.stat(self.path).st_mode & 0o077 == 0 or os.listdir(self.path):
                return
        except OSError as error:
            raise self.unusable(error) from None
        with suppress(OSError):  # an empty folder that someone else made for it may not be ours
            os.chmod(self.path, 0o700)
            with open(
                os.open(self / ".gitignore", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w"
            ) as file:
                file.write("*\n")
            self.chown_to_owner(".gitignore")

    def unusable(self, error: OSError) -> NexrunError:
        return NexrunError(
            f"cannot use the state folder {self} ({error.strerror}); run as the user who owns it, "
            "make it writable, or choose another with --state-dir"
        )

    def open(self, name: str) -> int:
        """A file for reading and writing, made if need be."""
        self.create()
        try:
            fd = os.open(self / name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except OSError as error:
            raise self.unusable(error) from None
        if os.fstat(fd).st_nlink == 1:
            self.chown_to_owner(name)
        return fd

    def touch(self, name: str) -> str:
        """The path of a file for SQLite. Closing one that exists would free SQLite's locks."""
        if not os.path.exists(self / name):
            os.close(self.open(name))
        return self / name

    def has(self, name: str) -> bool:
        try:
            os.stat(self / name)
        except FileNotFoundError, NotADirectoryError:
            return False
        except OSError as error:
            raise self.unusable(error) from None
        return True

    def chown_to_owner(self, name: str) -> None:
        _chown_like(self / name, self.path)

    def read(self, name: str) -> str:
        try:
            with open(self / name, encoding="utf-8") as file:
                return file.read().strip()
        except FileNotFoundError, NotADirectoryError:
            return ""
        except OSError as error:
            raise self.unusable(error) from None

    def write(self, name: str, text: str) -> None:
        if self.read(name) != text:
            draft = f"{name}.{os.getpid()}"
            try:
                with open(self.open(draft), "w", encoding="utf-8") as file:
                    file.write(text)
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(self / draft, self / name)
            except OSError as error:
                raise self.unusable(error) from None

    def secret(self, name: str) -> str:
        """A random token, which stays the same once it is made."""
        if not self.read(name):
            self.write(name, os.urandom(24).hex())
        return self.read(name)

    def host(self) -> str:
        """This host's name in the ledger."""
        if named := os.environ.get("NEXRUN_HOST", "").strip():
            return named
        if not self.read("host"):
            self.write("host", f"{os.uname().nodename.partition('.')[0]}-{os.urandom(3).hex()}")
        return self.read("host")

    @cached_property
    def locks(self) -> HostLocks:
        from nexrun.system.hostlocks import FILES, HostLocks

        self.create()
        folder = StateFolder(self / "locks")
        return HostLocks([folder.open(str(number)) for number in range(FILES)])

    def claim(self) -> None:
        """For this process's daemon."""
        if not self.locks.take("serve", os.getpid()):
            raise NexrunError(
                f"another daemon (PID {self.locks.holder('serve')}) uses the state folder {self}; "
                "stop it, use `nexrun reload`, or choose another folder with --state-dir"
            )

    def is_intact(self) -> bool:
        """Whether the folder whose locks this process holds is still the one at its path."""
        from nexrun.system.hostlocks import identity_of

        try:
            return identity_of(os.stat(self / "locks/0")) == self.locks.identity()
        except FileNotFoundError, NotADirectoryError:
            return False


def _chown_like(path: str, like: str) -> None:
    """What root makes belongs to the owner of the folder around it, who may be the service."""
    if os.geteuid() == 0:
        owner = os.stat(like)
        with suppress(OSError):
            os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)
