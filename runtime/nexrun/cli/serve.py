"""`nexrun serve`."""

import os
from pathlib import Path
from typing import Any

import click

from nexrun.cli.context import CliContext
from nexrun.cli.parameters import DURATION_OR_ZERO, Parsed, crontab_options
from nexrun.config import parse_size
from nexrun.daemon.options import Options
from nexrun.daemon.systemd import Systemd
from nexrun.errors import NexrunError
from nexrun.system.logs import log, parse_level
from nexrun.system.patching import patch
from nexrun.system.releases import outlive_this_release, through_link
from nexrun.system.requirements import check_event_loop, check_system
from nexrun.system.spawn import start_worker
from nexrun.system.state_location import folder_to_serve


@click.command()
@click.option("--http", metavar="ADDR", help="Serve the dashboard on [HOST:]PORT.")
@click.option("--ledger", metavar="URL", help="Share a PostgreSQL ledger.")
@click.option(
    "--stop-timeout", type=DURATION_OR_ZERO, help="How long a stop waits for runs.  [default: 60s]"
)
@click.option(
    "--max-memory",
    type=Parsed("size", parse_size),
    help="Replace a worker that grows past this, as in 512M.",
)
@click.option("--watch", is_flag=True, default=None, help="Reload when the code is edited.")
@click.option("--log-level", type=Parsed("level", parse_level), help="[default: info]")
@crontab_options
@click.pass_obj
def serve(context: CliContext, /, crontabs: list[tuple[str, bool]], **given: Any) -> None:
    """Run the schedule until stopped."""
    check_system()
    log.configure((options := Options.resolve(given, os.environ)).log)
    for path, _ in crontabs:
        if path.startswith(("/dev/fd/", "/dev/stdin", "/proc/self/")) or (
            os.path.exists(path) and Path(path).is_fifo()
        ):
            raise NexrunError(
                f"the worker needs a real file, which it reads again at each reload, and {path} "
                "is not one; save the crontab first, as in crontab -l > my.crontab"
            )
    target = context.target_beside(crontabs)
    if remark := context.left_out(crontabs):
        log.info(remark)
    state = folder_to_serve(file) if (file := context.file_with_default_state) else context.state
    outlive_this_release()
    systemd, folder = Systemd(), through_link(os.getcwd())
    app = target and str(target.through_link())
    first_worker = start_worker(folder, os.environ)  # it imports gevent while this process does
    patch()
    from nexrun.daemon.serve import Daemon
    from nexrun.protocol.messages import Load

    check_event_loop()
    load = Load(app, state.path, crontabs, context.chosen, options.log, options.watch)
    Daemon(load, folder, given, systemd).run(first_worker)
