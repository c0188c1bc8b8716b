"""`nexrun systemd:unit`."""

import os
import pwd
import sys

import click

from nexrun.cli.parameters import DURATION_OR_ZERO, crontab_options
from nexrun.cli.site import Site
from nexrun.daemon.unit import Unit
from nexrun.errors import NexrunError


@click.command("systemd:unit")
@click.option(
    "--user", metavar="NAME", help="Who runs it.  [default: the owner of the app's folder]"
)
@click.option(
    "--writable", multiple=True, type=click.Path(), help="Another place that jobs write to."
)
@click.option("--http", metavar="ADDR", help="As for serve.")
@click.option(
    "--stop-timeout",
    envvar="NEXRUN_STOP_TIMEOUT",
    type=DURATION_OR_ZERO,
    default="60s",
    help="As for serve.",
)
@crontab_options
@click.pass_obj
def systemd_unit(
    site: Site,
    user: str | None,
    writable: tuple[str, ...],
    http: str | None,
    stop_timeout: float,
    crontabs: list[tuple[str, bool]],
) -> None:
    """Print a systemd unit for this app and this Python."""
    target = site.target_beside(crontabs)
    tasks = site.app(crontabs).tasks.values()
    site.state.create()
    folder = target.folder if target else os.getcwd()
    as_root = any(getattr(task.work, "user", None) for task in tasks) or any(s for _, s in crontabs)
    unit = Unit(
        python=sys.executable,
        app=target and str(target),
        folder=folder,
        state=str(site.state),
        user=user or ("root" if as_root else _owner(folder if target else crontabs[0][0])),
        writable=[os.path.abspath(os.path.expanduser(path)) for path in writable],
        crontabs=crontabs,
        http=http,
        stop_timeout=stop_timeout,
        hardened=not crontabs and all(getattr(task.work, "inherit", True) for task in tasks),
    )
    click.echo(unit.text(), nl=False)


def _owner(path: str) -> str:
    try:
        return pwd.getpwuid(os.geteuid() or os.stat(path).st_uid).pw_name
    except KeyError:
        raise NexrunError(f"the owner of {path} has no name; choose a user with --user") from None
