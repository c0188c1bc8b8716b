"""Commands about the running daemon itself."""

import sys

import click

from nexrun.cli.client import NoAnswer, NotRunning, ask, ask_supervisor
from nexrun.cli.display import coloured, json_option, note, say, show_json, table
from nexrun.cli.site import Site
from nexrun.errors import NexrunError
from nexrun.schedule.durations import brief
from nexrun.text import plural, shorten

_EXIT_CODES = {"healthy": 0, "unhealthy": 1, "not running": 3}


@click.command()
@json_option
@click.pass_obj
def status(site: Site, as_json: bool) -> None:
    """Say how the daemon is. Exits 0 if healthy, 1 if unhealthy, 3 if not running."""
    try:
        found = ask(site.state, "status", patience=2.5)
    except (NotRunning, NoAnswer) as error:
        state = "not running" if isinstance(error, NotRunning) else "unhealthy"
        found = {"state": state, "problems": [str(error)], "state_dir": str(site.state)}
    if as_json:
        show_json(found)
    else:
        click.echo(coloured(found["state"]))
        for problem in found["problems"]:
            say(f"  {problem}")
        for label, text in _facts(found) if "tasks" in found else ():
            say(f"{label:<8} {text}")
    sys.exit(_EXIT_CODES[found["state"]])


def _facts(found: dict) -> list[tuple[str, str]]:  # type: ignore[type-arg]
    work = f"{plural(found['tasks'], 'task')}, {found['running']:,} running"
    facts = [
        ("Up", f"{brief(found['uptime'])} on {found['host']}, nexrun {found['version']}"),
        ("Work", f"{work}, {plural(found['timers'], 'timer')}, loop lag {found['loop_lag_ms']} ms"),
        ("Ledger", found["ledger"]),
    ]
    missed = [name for name, kind in found["troubles"].items() if kind == "missed"]
    paused = ["every task" if name == "*" else name for name in found["paused"]]
    for label, names in (("Missed", missed), ("Paused", paused)):
        if names:
            facts.append((label, shorten(", ".join(names), 300)))
    if found["set_aside"]:
        facts.append(
            ("Stuck", f"{plural(found['set_aside'], 'run')} set aside; a reload frees them")
        )
    if len(found["daemons"]) > 1:
        facts += [
            ("Daemon", "{host}, PID {pid}, {role}".format(**peer)) for peer in found["daemons"]
        ]
    return facts


@click.command()
@json_option
@click.pass_obj
def reload(site: Site, as_json: bool) -> None:
    """Switch to the code on disk, without a gap or a cut run."""
    try:
        done = ask_supervisor(site.state, "reload", None)
    except NotRunning:
        ask(site.state, "status")
        raise NexrunError("an embedded app cannot reload; restart its program") from None
    if as_json:
        show_json(done)
        return
    say(f"Reloaded {plural(done['tasks'], 'task')} in {site.state}")
    for warning in done["warnings"]:
        note(f"Warning: {warning}.")


@click.command()
@json_option
@click.pass_obj
def dashboard(site: Site, as_json: bool) -> None:
    """Print the dashboard's sign-in link."""
    link = ask(site.state, "dashboard")
    if as_json:
        show_json({"url": link})
    else:
        say(link)


@click.command("timer:list")
@json_option
@click.pass_obj
def timer_list(site: Site, as_json: bool) -> None:
    """List the app's live timers."""
    found = ask(site.state, "timers")
    timers = found["timers"]
    if as_json:
        show_json(timers)
    elif not timers:
        say("No timers are set.")
    else:
        table(
            ("ID", "Kind", "Due in", "Every", "Calls", "Callback"),
            (
                (
                    *(timer["id"], timer["kind"], brief(timer["due_in_ms"] / 1000)),
                    timer["interval_ms"] and brief(timer["interval_ms"] / 1000),
                    *(timer["rounds"], timer["callback"]),
                )
                for timer in timers
            ),
        )
    if found["pending"] > len(timers):
        note(f"... and {found['pending'] - len(timers):,} more")
