"""`app.start()`: the worker's job, inside a program of the user's own and with no supervisor."""

import os

from gevent import monkey

from nexrun.daemon.control import ControlServer
from nexrun.daemon.options import claim_folder
from nexrun.daemon.service import Service
from nexrun.errors import NexrunError
from nexrun.registry import Registry
from nexrun.system import wire
from nexrun.system.logs import log
from nexrun.system.state import StateFolder, ambient_folder


class Embedded(Service):
    _control: ControlServer | None = None

    def serve(self) -> None:
        self.prepare(self.app.tasks.values())
        self.start_app()
        self.start_schedule()
        self._control = ControlServer(
            wire.listen(self.state, wire.CONTROL), self.operations, _no_link
        )

    def finish(self) -> None:
        super().finish()
        if self._control is not None:
            self._control.finish(1)
            wire.unlisten(self.state, wire.CONTROL)
        self.state.locks.release("serve")
        log.outlet.flush(1)


def embed(app: Registry, state_dir: str | None, ledger: str | None) -> Service:
    if not monkey.is_module_patched("socket"):
        raise NexrunError(
            "app.start() needs a program that gevent has patched; make "
            "`from gevent import monkey; monkey.patch_all()` its first line, or use `nexrun serve`"
        )
    state = StateFolder(state_dir) if state_dir else app.state or ambient_folder()
    url = ledger or os.environ.get("NEXRUN_LEDGER", "")
    log.set_level(os.environ.get("NEXRUN_LOG_LEVEL") or "info")
    app.check_commands(app.tasks.values())
    claim_folder(state, url)
    log.outlet.start()
    service = Embedded(app, state, url, None)
    try:
        service.serve()
    except BaseException:
        service.stop(0)
        raise
    return service


def _no_link() -> str:
    raise NexrunError("an embedded app has no dashboard; use `nexrun serve --http 8080`")
