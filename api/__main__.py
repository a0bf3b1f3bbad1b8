"""The entry point of the `ort-triton` command."""

import sys


def main() -> int:
    if sys.argv[1:2] == ["run"]:  # A program should not wait for what the other commands import.
        from .cli import run

        return run.main()
    from .cli import commands

    return commands.main()


if __name__ == "__main__":
    sys.exit(main())
