"""`nexrun init`."""

import os
import shlex
import sys
from importlib.resources import files

import click

from nexrun.app_location import DEFAULT
from nexrun.cli.display import echo
from nexrun.errors import NexrunError


@click.command()
@click.argument("file", default=DEFAULT)
def init(file: str) -> None:
    """Write a starter app."""
    file = os.path.join(file, DEFAULT) if os.path.isdir(file) else file
    module, suffix = os.path.splitext(os.path.basename(file))
    if suffix != ".py":
        raise NexrunError(f"{file} is no folder, and does not end in .py; name a Python file")
    if module in sys.stdlib_module_names or module in sys.modules:
        raise NexrunError(f"{file} would hide the module {module!r}; name another file")
    starter = files("nexrun.cli").joinpath("app.py.template").read_bytes()
    try:
        with open(file, "xb") as written:
            written.write(starter)
    except FileExistsError:
        raise NexrunError(f"{file} exists, and was left as it is; name another file") from None
    except OSError as error:
        raise NexrunError(f"cannot write {file} ({error.strerror}); name another file") from None
    option = "" if os.path.normpath(file) == DEFAULT else f" --app {shlex.quote(file)}"
    echo(f"Wrote {os.path.abspath(file)}. Start it with: nexrun{option} serve")
