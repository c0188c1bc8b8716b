"""The `nexrun` command."""

from nexrun.cli.root import nexrun


def main() -> None:
    nexrun(prog_name="nexrun")


if __name__ == "__main__":
    main()
