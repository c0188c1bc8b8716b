"""Running one of the app's click commands inside this process."""

from collections.abc import Mapping, Sequence

import click

from nexrun import aio


def invoke(commands: Mapping[str, click.Command], argv: Sequence[str]) -> None:
    """Raises SystemExit where the command on its own would exit with a code."""
    command = commands[argv[0]]
    try:
        with command.make_context(f"nexrun {argv[0]}", list(argv[1:])) as context:
            aio.call(command.invoke, context)
    except click.exceptions.Exit as done:
        raise SystemExit(done.exit_code) from None
