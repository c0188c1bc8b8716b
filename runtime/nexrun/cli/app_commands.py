"""The app's own commands: each runs in this process, or in the daemon if it says so."""

import sys
from functools import partial

import click

from nexrun.cli.context import CliContext
from nexrun.cli.display import echo_err
from nexrun.cli.live_output import relay
from nexrun.system.ipc import ask


def app_command(context: CliContext, name: str) -> click.Command | None:
    app = context.app(optional=name != "cache:clear" or context.state.has(""))
    if (command := app.commands.get(name)) is None:
        return None
    if name in app.in_daemon:
        return _InDaemon(context, name, command)
    _await_callbacks(command)
    return command


def _await_callbacks(command: click.Command) -> None:
    from nexrun import aio

    if command.callback is not None:
        command.callback = partial(aio.call, command.callback)
    for subcommand in command.commands.values() if isinstance(command, click.Group) else ():
        _await_callbacks(subcommand)


class _InDaemon(click.Command):
    """Hands its arguments on untouched: the daemon parses them."""

    def __init__(self, context: CliContext, name: str, real: click.Command) -> None:
        super().__init__(name, help=real.help, short_help=real.short_help, hidden=real.hidden)
        self._context, self._real = context, real

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--help" in args:
            self._real.make_context(ctx.info_name, list(args), ctx.parent)
        ctx.meta["nexrun.argv"] = [str(self.name), *args]
        return []

    def invoke(self, ctx: click.Context) -> None:
        try:
            sys.exit(
                ask(
                    self._context.state,
                    "command",
                    timeout=None,
                    take=relay,
                    argv=ctx.meta["nexrun.argv"],
                )
            )
        except KeyboardInterrupt:
            echo_err("\nThe command goes on in the daemon until it ends.")
            sys.exit(130)
