"""`nexrun serve`."""

import os
from pathlib import Path

import click

from nexrun.cli.context import CliContext
from nexrun.cli.parameters import DURATION_OR_ZERO, Parsed, crontab_options
from nexrun.config import parse_size
from nexrun.daemon.options import Options
from nexrun.errors import NexrunError


@click.command()
@click.option(
    "--http", envvar="NEXRUN_HTTP", metavar="ADDR", help="Serve the dashboard on [HOST:]PORT."
)
@click.option(
    "--ledger", envvar="NEXRUN_LEDGER", default="", metavar="URL", help="Share a PostgreSQL ledger."
)
@click.option(
    "--stop-timeout",
    envvar="NEXRUN_STOP_TIMEOUT",
    type=DURATION_OR_ZERO,
    default="60s",
    show_default=True,
    help="How long a stop waits for runs.",
)
@click.option(
    "--max-memory",
    envvar="NEXRUN_MAX_MEMORY",
    type=Parsed("size", parse_size),
    help="Replace a worker that grows past this, as in 512M.",
)
@click.option(
    "--watch", envvar="NEXRUN_WATCH", is_flag=True, help="Reload when the code is edited."
)
@click.option(
    "--log-level", envvar="NEXRUN_LOG_LEVEL", default="info", metavar="LEVEL", show_default=True
)
@crontab_options
@click.pass_obj
def serve(
    context: CliContext,
    crontabs: list[tuple[str, bool]],
    http: str | None,
    ledger: str,
    stop_timeout: float,
    max_memory: int | None,
    watch: bool,
    log_level: str,
) -> None:
    """Run the schedule until stopped."""
    from nexrun.daemon.supervisor import Supervisor
    from nexrun.system.logs import log

    log.set_level(log_level)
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
    options = Options(
        app=target and str(target),
        state=str(context.state),
        ledger=ledger.strip(),
        crontabs=crontabs,
        http=http,
        stop_timeout=stop_timeout,
        max_memory=max_memory,
        watch=watch,
        log_level=log_level,
    )
    Supervisor(options, context.state).serve()
