"""`nexrun systemd:unit`."""

import os
import pwd
import shlex
import sys
from pathlib import Path

import click

import nexrun
from nexrun.cli.context import CliContext
from nexrun.cli.display import echo_err
from nexrun.cli.parameters import DURATION_OR_ZERO, crontab_options
from nexrun.crontab.users import find_user
from nexrun.daemon.systemd_unit import Unit
from nexrun.errors import NexrunError
from nexrun.system.releases import release_of, through_link
from nexrun.system.state_location import default_folder, lasting_folder


@click.command("systemd:unit")
@click.option(
    "--user", metavar="NAME", help="Who runs it.  [default: you; for root, the app's owner]"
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
    context: CliContext,
    user: str | None,
    writable: tuple[str, ...],
    http: str | None,
    stop_timeout: float,
    crontabs: list[tuple[str, bool]],
) -> None:
    """Print a systemd unit for this app and this Python."""
    target = context.target_beside(crontabs)
    target = target and target.through_link()
    works = [task.work for task in context.app(crontabs).tasks.values()]
    if user is None:
        switches = any(system for _, system in crontabs)
        switches |= any(getattr(work, "user", None) for work in works)
        user = "root" if switches else _owner(target.folder if target else crontabs[0][0])
    account = find_user(user)
    file = context.file_with_default_state
    state = (lasting_folder(file) if file else context.state).path
    release = release_of(target.folder) if target else None
    if (
        account
        and account.pw_uid != os.geteuid()
        and state == os.path.realpath(default_folder(None))
    ):
        state = os.path.join(account.pw_dir, ".local/state/nexrun")  # where their shell looks
    unit = Unit(
        python=through_link(sys.executable),
        app=target and str(target),
        folder=target.folder if target else "/",
        state=state,
        user=user,
        writable=[os.path.abspath(os.path.expanduser(path)) for path in writable],
        deploy_folder=str(release.link.parent) if release else None,
        readable=[sys.base_prefix, *nexrun.__path__, account.pw_dir if account else "/"],
        crontabs=crontabs,
        http=http,
        stop_timeout=stop_timeout,
        hardened=not crontabs and all(getattr(work, "inherit", True) for work in works),
    )
    click.echo(unit.text(), nl=False)
    if unit.hardened and not Path(state).is_relative_to(unit.deploy_folder or unit.folder):
        context.state.create()  # inside the sandbox it is too late
    for problem in _problems(unit, account):
        echo_err(f"Warning: {problem}.")


def _owner(path: str) -> str:
    try:
        return pwd.getpwuid(os.geteuid() or os.stat(path).st_uid).pw_name
    except KeyError:
        raise NexrunError(f"the owner of {path} has no name; choose a user with --user") from None


def _problems(unit: Unit, account: pwd.struct_passwd | None) -> list[str]:
    """What would keep the unit from starting on this machine."""
    found = [
        f"{path} does not exist; make it" for path in unit.writable if not os.path.exists(path)
    ]
    if account is None:
        return [*found, f"there is no user {unit.user}; make it with useradd --system {unit.user}"]
    state = Path(unit.state)
    nearest = next(path for path in (state, *state.parents) if os.path.exists(path))
    # The sandbox takes from root its right to other people's files.
    if nearest.stat().st_uid != account.pw_uid and (account.pw_uid or unit.hardened):
        hint = "chown -R" if nearest == state else "install -d -m 700 -o"
        found.append(
            f"{unit.user} must own the state folder: {hint} {unit.user} {shlex.quote(unit.state)}"
        )
    return found
