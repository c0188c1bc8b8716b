"""Adding, listing and cancelling entries. None of it needs the daemon."""

import json
import sys
from itertools import islice
from typing import Any

import click

from nexrun.cli.context import CliContext
from nexrun.cli.display import echo, echo_err, json_option, plain_time, show_json, table
from nexrun.client.client import Client, entry_as_json
from nexrun.errors import NotFound
from nexrun.ledger.database import is_postgres
from nexrun.ledger.entries import exist_for
from nexrun.text import quoted, redact, shorten


@click.command("entry:add")
@click.argument("task")
@click.argument("words", nargs=-1, metavar="[ARG]...")
@click.option("--key", help="It replaces the entry with this key.  [default: a new one]")
@click.option("--args", metavar="JSON", help="A list, in the place of ARGs, which are text.")
@click.option("--kwargs", metavar="JSON", help="An object.")
@click.option("--at", metavar="TIME", help="Run once, then.")
@click.option("--delay", metavar="DURATION", help="Run once, after this long.")
@click.option("--cron", metavar="EXPRESSION", help="Repeat. It needs --timezone.")
@click.option("--every", metavar="DURATION", help="Repeat, counting from now.")
@click.option("--timezone", metavar="ZONE", help="For --cron, and for an --at that has no offset.")
@click.option("--expires", metavar="DURATION", help="Do not start later than this after it is due.")
@json_option
@click.pass_obj
def add(
    context: CliContext,
    /,
    task: str,
    words: tuple[str, ...],
    args: str | None,
    kwargs: str | None,
    as_json: bool,
    **keywords: Any,
) -> None:
    """Store an entry: a run of a task with arguments, now, later or repeatedly."""
    if words and args is not None:
        raise click.UsageError("give the arguments as words or with --args, not both")
    keywords["args"] = words if args is None else _json("--args", args)
    keywords["kwargs"] = _json("--kwargs", kwargs)
    client, (name, warning) = _client(context), _name(context, task)
    entry = client.get(name, key := client.schedule(name, **keywords))
    if warning:
        echo_err(f"Warning: {warning} The entry waits until a daemon has that task.")
    if as_json:
        show_json(entry_as_json(entry) if entry else {"task": name, "key": key})
    else:
        echo(f"Stored the entry {quoted(key)} of {name}" + (f": {entry.schedule}" if entry else ""))


@click.command("entry:list")
@click.argument("task", required=False)
@click.option("--prefix", default="", help="Only keys that begin with this.")
@click.option("--limit", type=click.IntRange(1, 10**9), default=100, show_default=True)
@json_option
@click.pass_obj
def entry_list(
    context: CliContext, task: str | None, prefix: str, limit: int, as_json: bool
) -> None:
    """List the entries with a run to come, soonest first."""
    entries = _client(context).list(task and _name(context, task)[0], prefix=prefix)
    rows = list(map(entry_as_json, islice(entries, limit)))
    if as_json:
        show_json(rows)
    elif rows:
        table(("Task", "Key", "Next", "Schedule", "Last", "Arguments"), map(_cells, rows))
    else:
        echo("There are no such entries.")
    if next(entries, None) is not None:
        echo_err(f"Note: there are more than these {limit:,}; raise --limit.")


@click.command("entry:cancel")
@click.argument("task")
@click.argument("key")
@json_option
@click.pass_obj
def cancel(context: CliContext, task: str, key: str, as_json: bool) -> None:
    """Remove an entry's future slots and any waiting retry. Exits 1 if there were none."""
    cancelled = _client(context).cancel(name := _name(context, task)[0], key)
    if as_json:
        show_json({"cancelled": cancelled})
    elif cancelled:
        echo(f"Cancelled the entry {quoted(key)} of {name}")
    else:
        echo_err(f"{name} has no entry {quoted(key)} with a run to come.")
    sys.exit(not cancelled)


def _client(context: CliContext) -> Client:
    url = context.ledger_url
    name = context.app_name() if is_postgres(url) else None
    return Client(state_dir=str(context.state), ledger=url, name=name)


def _name(context: CliContext, given: str) -> tuple[str, str | None]:
    """The task that is meant; or the name as it is, with why it is not known."""
    try:
        with context.ledger() as ledger:
            return (
                given if given.isprintable() and exist_for(ledger.db, given) else ledger.task(given)
            ), None
    except NotFound as error:
        return given, str(error)


def _json(option: str, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"it is not JSON ({error})", param_hint=option) from None


def _cells(entry: dict[str, Any]) -> tuple[object, ...]:
    words = [json.dumps(arg, ensure_ascii=False) for arg in entry["args"]]
    words += [f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in entry["kwargs"].items()]
    last, arguments = entry["last"] and entry["last"]["outcome"], redact(", ".join(words))
    when = plain_time(entry["next"]), entry["schedule"]
    return entry["task"], entry["key"], *when, last, shorten(arguments, 200)
