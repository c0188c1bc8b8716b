"""`app.start()`: the worker's job, inside a program of the user's own and with no supervisor."""

import atexit
import os

from gevent import monkey

from nexrun.daemon.options import LEDGER_URL, claim_folder
from nexrun.daemon.service import Service
from nexrun.errors import NexrunError
from nexrun.registry import Registry
from nexrun.system import ipc
from nexrun.system.logs import log
from nexrun.system.state import StateFolder, ambient_folder


class Embedded(Service):
    def serve(self, ledger: str) -> None:
        self.prepare(self.app.tasks.values())
        atexit.register(self.watchdog.stop)  # its signal would kill a Python that is exiting
        self.start_app()
        self.start_schedule()
        self.state.write(LEDGER_URL, ledger)
        self.listen(ipc.listen(self.state, ipc.CONTROL), _no_link)

    def finish(self) -> None:
        super().finish()
        atexit.unregister(self.watchdog.stop)
        ipc.unlisten(self.state, ipc.CONTROL)
        self.state.locks.release("serve")
        log.writer.flush(1)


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
    claim_folder(state)
    log.writer.start()
    service = Embedded(app, state, url, None)
    try:
        service.serve(url)
    except BaseException:
        service.stop(0)
        raise
    return service


def _no_link() -> str:
    raise NexrunError("an embedded app has no dashboard; use `nexrun serve --http 8080`")
