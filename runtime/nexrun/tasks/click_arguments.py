"""Checking a scheduled command's arguments when the app loads."""

from collections.abc import Sequence

import click


def usage_error(command: click.Command, argv: Sequence[str], complete: bool = True) -> str | None:
    """Find what is wrong with these arguments. No callback runs, and no file is looked for."""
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
    except (click.MissingParameter, click.BadOptionUsage, click.BadArgumentUsage) as error:
        return error.format_message() if complete else None  # an entry may bring the rest
    except click.UsageError as error:
        return error.format_message()
    takes_more = context.allow_extra_args or isinstance(command, click.Group)
    return f"Got unexpected arguments: {' '.join(extra)}" if extra and not takes_more else None


_PURE = (click.Choice, click.DateTime, click.types.IntParamType, click.types.FloatParamType)


def _has_default(parameter: click.Parameter) -> bool:
    return parameter.to_info_dict().get("default") is not None
