"""What a command works on: an app, its state folder and its ledger, each found when needed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING

from nexrun.app_location import DEFAULT, AppLocation, locate, require, state_of
from nexrun.cli.display import echo_err, stdout_to_stderr
from nexrun.config import parse_app_name, setting
from nexrun.errors import NexrunError
from nexrun.system.state import APP_NAME, LEDGER_URL, StateFolder
from nexrun.system.state_location import lasting_folder

if TYPE_CHECKING:
    from nexrun.ledger.database import Database
    from nexrun.operations.ledger_api import LedgerAPI
    from nexrun.registry import Registry
    from nexrun.worker.loader import Crontabs


class NoLedger(NexrunError):
    pass


class CliContext:
    def __init__(self, app: str | None, state_dir: str | None) -> None:
        self._app, self._state_dir = app, state_dir
        self._loaded: Registry | None = None
        given = {"NEXRUN_APP": app, "NEXRUN_STATE_DIR": state_dir}
        self.chosen = [name for name, value in given.items() if value]
        """The variables that the app cannot change, since an option has settled them."""

    @cached_property
    def target(self) -> AppLocation | None:
        return locate(self._app)

    @cached_property
    def state(self) -> StateFolder:
        return state_of(None if self._state_dir else self.target, self._state_dir)

    @property
    def file_with_default_state(self) -> str | None:
        """The app's file, unless another state folder is named than the one that belongs to it."""
        file = self.target.file if self.target else None
        is_default = file and (not self._state_dir or self.state.path == lasting_folder(file).path)
        return file if is_default else None

    @property
    def ledger_url(self) -> str:
        """Loading the app may set the variable."""
        return os.environ.get("NEXRUN_LEDGER", "").strip() or self.state.read(LEDGER_URL)

    def app_name(self) -> str:
        """As for the URL. On a host that has never served, only the app may know it."""
        known = self.state.has(LEDGER_URL) or self.state.has(APP_NAME)
        if self._loaded is None and not (known or os.environ.get("NEXRUN_NAME")) and self.target:
            with suppress(NexrunError):
                self.app()
        if self._loaded is not None and not (known and not self._loaded.name):
            return self._loaded.name
        return setting("name", None, parse_app_name, "") or self.state.read(APP_NAME)

    def target_beside(self, crontabs: Crontabs) -> AppLocation | None:
        """Crontabs run by themselves, unless an app is named too."""
        return None if crontabs and self._app is None else require(self.target)

    def left_out(self, crontabs: Crontabs) -> str | None:
        """A remark, if the working folder's app gives way to crontabs."""
        if crontabs and self._app is None and self.target is not None:
            return f"{DEFAULT} is left out; to have it too, put --app {DEFAULT} before the command"
        return None

    def app(self, crontabs: Crontabs = (), optional: bool = False) -> Registry:
        from nexrun.worker.loader import load

        if self._loaded is None:
            target = self.target if optional and not crontabs else self.target_beside(crontabs)
            if remark := self.left_out(crontabs):
                echo_err(f"Note: {remark}.")
            _hush_ctrl_c()
            with stdout_to_stderr():
                self._loaded = load(target, self.state, crontabs, self.chosen)
            vars(self).pop("_db", None)
        return self._loaded

    @cached_property
    def _db(self) -> Database:
        from nexrun.ledger.database import connect, is_postgres

        name = self.app_name() if is_postgres(self.ledger_url) else ""
        return connect(self.ledger_url, self.state, timeout=3, app_name=name)

    @contextmanager
    def ledger(self, writing: bool = False) -> Iterator[LedgerAPI]:
        """Reading leaves no ledger behind where there was none, and nothing here migrates one."""
        from nexrun.ledger import nodes, schema
        from nexrun.operations.ledger_api import LedgerAPI

        db = self._db
        empty = NoLedger(
            f"nothing is recorded in {db.name} yet: no daemon has run there; run `nexrun serve`"
        )
        if not (writing or db.shared or self.state.has(db.name)):
            raise empty
        with db.transaction(writing=False):
            found = schema.format_of(db)
        if not found and not writing:
            raise empty
        with db.transaction(writing):
            if not found and not schema.format_of(db):
                schema.migrate(db)
            if writing:
                nodes.check_environment(db)
            yield LedgerAPI(db, self.state)


def _hush_ctrl_c() -> None:
    """gevent would report it as a crash, before handing it on to the command."""
    from nexrun.system.patching import patch

    patch()
    from gevent.hub import Hub

    Hub.NOT_ERROR = (*Hub.NOT_ERROR, KeyboardInterrupt)
