"""Running one of the app's click commands inside this process."""

from collections.abc import Mapping, Sequence
from inspect import isawaitable

import click

from nexrun import aio


def invoke(commands: Mapping[str, click.Command], argv: Sequence[str]) -> None:
    """Raises SystemExit where the command on its own would exit with a code."""
    command = commands[argv[0]]
    try:
        with command.make_context(f"nexrun {argv[0]}", list(argv[1:])) as context:
            if isawaitable(result := command.invoke(context)):
                aio.wait(result)
    except click.exceptions.Exit as done:
        raise SystemExit(done.exit_code) from None


def usage_error(command: click.Command, argv: Sequence[str]) -> str | None:
    """What is wrong with these arguments. No callback runs, and no file is looked for."""
    context = click.Context(command, info_name=argv[0], **command.context_settings)
    try:
        given, extra, _ = command.make_parser(context).parse_args(list(argv[1:]))
        for parameter in command.get_params(context):
            value = given.get(parameter.name or "")
            if not isinstance(value, str | list | tuple | bool | int):
                value = parameter.value_from_envvar(context)
            if value is not None and isinstance(parameter.type, _PURE):
                parameter.type_cast_value(context, value)
            elif value in (None, ()) and parameter.required and not _has_default(parameter):
                raise click.MissingParameter(ctx=context, param=parameter)
    except click.UsageError as error:
        return error.format_message()
    takes_more = context.allow_extra_args or isinstance(command, click.Group)
    return f"Got unexpected arguments: {' '.join(extra)}" if extra and not takes_more else None


_PURE = (click.Choice, click.DateTime, click.types.IntParamType, click.types.FloatParamType)


def _has_default(parameter: click.Parameter) -> bool:
    return parameter.to_info_dict().get("default") is not None
