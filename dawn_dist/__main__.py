"""Starts the `dawn` command, or says why an install of the runtime alone has none."""

import sys
from typing import NoReturn

from dawn_dist.errors import UsageError
from dawn_dist.extras import needing_compiler


def main() -> NoReturn:
    try:
        with needing_compiler():
            from dawn_dist import cli

            # Another package may have brought typer, and each command imports the rest only as it runs.
            cli.main()
    except UsageError as error:
        print(f"dawn: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
