"""Notices when a plugin reads a file or a variable in a stage that is not traced. No key covers what it finds there."""

import os
import sys
from functools import cache
from types import FrameType
from typing import Any

from dawn_dist.frontends.deps.installed import Owner, owner


@cache
def watch(plugins: frozenset[str]) -> set[str]:
    """The paths and the variables that the plugins of these file names read from now on."""
    found: set[str] = set()

    def note(subject: str, helpers: tuple[Owner, ...]) -> None:
        frame: FrameType | None = sys._getframe(2)
        while frame and (file := frame.f_code.co_filename) not in plugins:
            # What a library reads as it loads is its own affair.
            if owner(file) not in helpers or file.startswith("<frozen importlib"):
                return
            frame = frame.f_back
        if frame:
            found.add(subject)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("subprocess.Popen", "os.system", "socket.connect"):
            note(event, (Owner.PYTHON, Owner.LIBRARY))
        elif event in ("open", "os.listdir", "os.scandir", "sqlite3.connect") and not isinstance(arguments[0], int):
            path = os.path.abspath(os.fsdecode(arguments[0] or os.curdir))  # noqa: PTH100
            if owner(path) is Owner.USER and not (event == "open" and arguments[2] & os.O_WRONLY):
                note(path, (Owner.PYTHON, Owner.LIBRARY))

    def get_variable(self: object, name: str) -> object:
        note(name, (Owner.PYTHON,))
        return get(self, name)

    environ: Any = type(os.environ)
    get, environ.__getitem__ = environ.__getitem__, get_variable
    sys.addaudithook(audit)
    return found
