"""The root command, which finds the others by name."""

import errno
import os
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

import click

from nexrun.cli.context import CliContext
from nexrun.command_names import COMMANDS
from nexrun.errors import NexrunError
from nexrun.text import did_you_mean, printable, quoted, redact
from nexrun.version import __version__


class Root(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().main(*args, **kwargs)
        except OSError as error:
            if not _is_from_printing(error):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python tries again as it exits
            sys.exit(f"Error: the output cannot be written: {error.strerror}")

    def list_commands(self, ctx: click.Context) -> list[str]:
        with suppress(NexrunError):
            return [*COMMANDS, *_site(ctx).app(optional=True).commands]
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            from nexrun.cli.app_commands import app_command

            return app_command(_site(ctx), cmd_name)
        module, name = COMMANDS[cmd_name].split(".")
        command: click.Command = getattr(import_module(f"nexrun.cli.{module}"), name)
        return command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if not ctx.resilient_parsing and self.get_command(ctx, args[0]) is None:
            hint = did_you_mean(args[0], self.list_commands(ctx))
            ctx.fail(f"No such command {quoted(args[0])}.{hint}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.NoSuchOption as error:
            if (option := error.option_name) not in ("--app", "--state-dir"):
                raise
            example = f"nexrun {option} ... {ctx.invoked_subcommand}"
            ctx.fail(f"{option} goes before the command, as in: {example}")
        except NexrunError as error:
            raise click.ClickException(printable(redact(str(error)), "\n\t")) from None


def _is_from_printing(error: OSError) -> bool:
    """A full disk in the app's own code keeps its traceback."""
    from traceback import walk_tb

    *_, (frame, _) = walk_tb(error.__traceback__)
    ours = frame.f_globals.get("__name__", "").startswith(("click.", "rich.", "nexrun.cli."))
    codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF)
    return ours and error.errno in codes and error.filename is None


def _site(ctx: click.Context) -> CliContext:
    if ctx.obj is None:
        ctx.obj = CliContext(ctx.params.get("app"), ctx.params.get("state_dir"))
    context: CliContext = ctx.obj
    return context


@click.group(cls=Root, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--app",
    envvar="NEXRUN_APP",
    metavar="MODULE[:NAME] | FILE",
    is_eager=True,
    help="The app.  [default: app.py]",
)
@click.option(
    "--state-dir",
    envvar="NEXRUN_STATE_DIR",
    metavar="DIR",
    is_eager=True,
    help="The state folder.  [default: .nexrun beside the app]",
)
@click.version_option(__version__, message="%(prog)s %(version)s")
@click.pass_context
def nexrun(ctx: click.Context, app: str | None, state_dir: str | None) -> None:
    """A persistent Python runtime that replaces cron."""
    _site(ctx)
