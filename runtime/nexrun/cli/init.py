"""`nexrun init`."""

import os
from importlib.resources import files

import click

from nexrun.cli.display import say
from nexrun.daemon.target import DEFAULT
from nexrun.errors import NexrunError


@click.command()
@click.argument("file", default=DEFAULT)
def init(file: str) -> None:
    """Write a starter app."""
    starter = files("nexrun.cli").joinpath("app.py.template").read_bytes()
    try:
        with open(file, "xb") as written:
            written.write(starter)
    except FileExistsError:
        raise NexrunError(f"{file} exists, and was left as it is; name another file") from None
    except OSError as error:
        raise NexrunError(f"cannot write {file} ({error.strerror}); name another file") from None
    option = "" if file == DEFAULT else f" --app {file}"
    say(f"Wrote {os.path.abspath(file)}. Start it with: nexrun{option} serve")
