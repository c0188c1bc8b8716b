import click

from nexrun import Cache


def report(cache: Cache) -> click.Command:
    @click.command()
    def command() -> None:
        """Print what the daemon last measured."""
        for key in ("disk used", "peak load"):
            click.echo(f"{key}: {cache.get(key, 'not measured yet')}")

    return command
