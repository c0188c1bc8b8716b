"""Commands about the running daemon itself."""

import sys

import click

from nexrun.cli.context import CliContext
from nexrun.cli.display import coloured, echo, echo_err, json_option, plain_time, show_json, table
from nexrun.errors import NotRunning, Unavailable
from nexrun.system.ipc import ask
from nexrun.text import plural, shorten
from nexrun.triggers.durations import format_duration
from nexrun.version import __version__

_EXIT_CODES = {"healthy": 0, "unhealthy": 1, "not running": 3}


@click.command()
@json_option
@click.pass_obj
def status(context: CliContext, as_json: bool) -> None:
    """Say how the daemon is. Exits 0 if healthy, 1 if unhealthy, 3 if not running."""
    try:
        found = ask(context.state, "status", timeout=4)
    except (NotRunning, Unavailable) as error:
        state = "not running" if isinstance(error, NotRunning) else "unhealthy"
        found = {"state": state, "problems": [str(error)], "state_dir": str(context.state)}
    if as_json:
        show_json(found)
    else:
        click.echo(coloured(found["state"]))
        for problem in found["problems"]:
            echo(f"  {problem}")
        if found.get("version", __version__) != __version__:
            echo(f"The daemon is nexrun {found['version']}, not {__version__}; restart it.")
        for label, text in _facts(found) if found.get("version") == __version__ else ():
            echo(f"{label:<8} {text}")
    sys.exit(_EXIT_CODES[found["state"]])


def _facts(found: dict) -> list[tuple[str, str]]:  # type: ignore[type-arg]
    work = f"{plural(found['tasks'], 'task')}, {found['running']:,} running"
    if waiting := found["waiting"]:
        work += f" ({waiting:,} of them waiting)"
    facts = [
        ("Up", f"{format_duration(found['uptime'])} on {found['host']}, nexrun {found['version']}"),
        ("Work", f"{work}, {plural(found['timers'], 'timer')}, loop lag {found['loop_lag_ms']} ms"),
        ("Ledger", found["ledger"]),
    ]
    missed = [name for name, kind in found["troubles"].items() if kind == "missed"]
    paused = ["every task" if name == "*" else name for name in found["paused"]]
    for label, names in (("Missed", missed), ("Paused", paused)):
        if names:
            facts.append((label, shorten(", ".join(names), 300)))
    for label, key, words in (
        ("Differs", "disagreeing", "has a schedule that is not in force on"),
        ("Partial", "lacking", "is not on"),
    ):
        if tasks := found[key]:
            each = (f"{name} {words} {', '.join(hosts)}" for name, hosts in tasks.items())
            facts.append((label, shorten("; ".join(each), 300)))
    for name, trouble in list(found["causes"].items())[:5]:
        since, success = (plain_time(trouble[key])[:19] for key in ("since", "last_success"))
        facts.append((trouble["kind"].title(), f"{name}{since and f' since {since}'}"))
        facts.append(("", shorten(trouble["cause"].partition("\n")[0], 300)))
        facts.append(("", f"last success: {success or 'none'}"))
    for one in found["backfills"]:
        done = f"{one['done']:,} of {plural(one['slots'], 'slot')} done"
        facts.append(("Backfill", f"{one['id']}, of {one['task']}: {done}"))
    for hold in found["held"]:
        if hold["worker_pid"] != found["worker_pid"]:
            by = f"run {hold['run']} of {hold['task']!r}" if hold["run"] else "other code"
            facts.append(
                ("Held", f"an earlier worker, for {format_duration(hold['seconds'])} by {by}")
            )
    if found["set_aside"]:
        facts.append(("Stuck", f"{plural(found['set_aside'], 'run')} abandoned in this worker"))
    if len(found["daemons"]) > 1:
        facts += [
            ("Daemon", "{host}, PID {pid}, {role}".format(**node)) for node in found["daemons"]
        ]
    return facts


@click.command()
@json_option
@click.pass_obj
def reload(context: CliContext, as_json: bool) -> None:
    """Switch to the code on disk, without a gap or a cut run."""
    done = ask(context.state, "reload", timeout=None)
    if as_json:
        show_json(done)
        return
    echo(f"Reloaded {plural(done['tasks'], 'task')} in {context.state}")
    for warning in done["warnings"]:
        echo_err(f"Warning: {warning}.")


@click.command()
@json_option
@click.pass_obj
def dashboard(context: CliContext, as_json: bool) -> None:
    """Print the dashboard's sign-in link."""
    link = ask(context.state, "dashboard")
    if as_json:
        show_json({"url": link})
    else:
        echo(link)


@click.command("timer:list")
@json_option
@click.pass_obj
def timer_list(context: CliContext, as_json: bool) -> None:
    """List the app's live timers."""
    found = ask(context.state, "timers")
    timers = found["timers"]
    if as_json:
        show_json(timers)
    elif not timers:
        echo("No timers are set.")
    else:
        table(
            ("ID", "Kind", "Due in", "Every", "Calls", "Callback"),
            (
                (
                    *(timer["id"], timer["kind"], format_duration(timer["due_in_ms"] / 1000)),
                    timer["interval_ms"] and format_duration(timer["interval_ms"] / 1000),
                    *(timer["rounds"], timer["callback"]),
                )
                for timer in timers
            ),
        )
    if found["pending"] > len(timers):
        echo_err(f"... and {found['pending'] - len(timers):,} more")
