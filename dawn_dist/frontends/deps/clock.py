"""Notices when the user's code asks for the date or the time of day, which takes no system call."""

import ctypes
import datetime
import gc
import sys
import time
from collections.abc import Callable
from typing import Any

from dawn_dist.frontends.deps.installed import Owner, owner

_FUNCTIONS = {"time": 0, "time_ns": 0, "localtime": 0, "gmtime": 0, "ctime": 0, "asctime": 0, "strftime": 1}
"""Each with how many arguments it has when it reads the clock. `date.today` calls the first."""


class _Watched:
    """It is no function, since a class may hold it as an attribute, as `logging.Formatter` does."""

    def __init__(self, function: Callable[..., Any], most_arguments: int, tell: Callable[[str], None]) -> None:
        self._function, self._most_arguments, self._tell = function, most_arguments, tell
        self.__name__ = function.__name__

    def __call__(self, *arguments: object, **keywords: object) -> object:
        caller = sys._getframe(1)
        # Libraries ask all the time, for their logs and their timeouts.
        if len(arguments) <= self._most_arguments and owner(caller.f_code.co_filename) is Owner.USER:
            self._tell(f"{caller.f_code.co_filename}:{caller.f_lineno}")
        return self._function(*arguments, **keywords)


def watch(tell: Callable[[str], None]) -> None:
    """For the rest of the process's life, `tell` is given the line that asks."""
    for name, most_arguments in _FUNCTIONS.items():
        setattr(time, name, _Watched(getattr(time, name), most_arguments, tell))
    # A built-in class refuses new attributes, and a subclass in its place would fail `isinstance` for its instances.
    (members,) = gc.get_referents(vars(datetime.datetime))
    for name in ("now", "utcnow"):
        members[name] = classmethod(_Watched(members[name], 2, tell))
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(datetime.datetime))
