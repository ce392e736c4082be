"""The `dawn` command: arguments in, tables out."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import typer

from dawn_dist.cli.commands import app
from dawn_dist.errors import DawnError, unknown
from dawn_dist.scheduler import exits
from dawn_dist.scheduler.process import prewarm

_YOUNG_OBJECTS = 50_000


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    if arguments is None:
        # The process is ours. Most of its objects are modules, and walking them again and again finds no garbage.
        gc.set_threshold(_YOUNG_OBJECTS)
        atexit.register(gc.freeze)
        prewarm.start(sys.argv[1:] or ["--help"])
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        status = app(arguments, prog_name="dawn", standalone_mode=False)
        sys.stdout.flush()
    except typer.TyperException as error:
        status = _refuse(_usage_message(error))
    except DawnError as error:
        status = _refuse(str(error), _status(error))
    # typer and rich each turn a broken pipe into an exit with status 1, which here would mean that a job failed.
    except (BrokenPipeError, SystemExit) as error:
        if isinstance(error, SystemExit) and not error.code:  # This is how shell completion ends.
            raise
        # Python flushes standard output once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    exits.leave(status or 0)


def _usage_message(error: typer.TyperException) -> str:
    context, option = getattr(error, "ctx", None), getattr(error, "option_name", None)
    known = [name for p in context.command.get_params(context) for name in p.opts if name[0] == "-"] if context else []
    return unknown("option", option, known) if option and known and option not in known else error.format_message()


def _status(error: DawnError) -> int:
    """Damage, a lapsed lease and a program that fails are findings. All else is bad usage or input."""
    from dawn_dist.artifacts.blobs import LostBlobError
    from dawn_dist.artifacts.leases import LapsedError
    from dawn_dist.runtime.errors import ProgramError

    return 1 if isinstance(error, LostBlobError | LapsedError | ProgramError) else 2


def _refuse(message: str, status: int = 2) -> int:
    line = "".join(character if character.isprintable() else " " for character in message)
    print(f"dawn: {line}", file=sys.stderr)
    return status
