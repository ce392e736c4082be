"""The errors that Dawn raises on purpose. Anything else that escapes is a fault in Dawn."""

import difflib
from collections.abc import Iterable, Mapping, Sequence


class DawnError(Exception):
    """Says what failed, where in the user's terms, and what to do next."""


class UsageError(DawnError, ValueError):
    """Bad usage or input, found before any work is done. The command line exits with status 2."""


class StageError(DawnError):
    """A stage could not do its work.

    `op` is an op id of the model. In a kernel's stages it is a position in the kernel, which the plan's
    launches resolve to op ids.
    """

    def __init__(self, message: str, *, step: str | None = None, op: int | None = None) -> None:
        super().__init__(message)
        self.step = step
        self.op = op


class FaultError(StageError):
    """Dawn's own code raised what it did not mean to, in the midst of handling the user's."""


class UnsupportedError(StageError):
    """Names every op of a model that has no lowering, each with the id of its first use."""

    def __init__(self, missing: Mapping[str, int | None], advice: str = "") -> None:
        many = len(missing) > 1
        cause = f"unsupported op{'s' * many} {', '.join(missing)}: {'they have' if many else 'it has'} no lowering"
        super().__init__(f"{cause} to Linalg{advice and '; '}{advice}", op=next(iter(missing.values()), None))
        self.missing = tuple(missing)


class UnshippedError(DawnError):
    """An import on a worker needs these paths of the driver's machine. With none, it needs its source."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        super().__init__("the worker lacks some of the source's files")
        self.paths = tuple(paths)


class OutdatedError(DawnError):
    """A library has changed since this process loaded it, so a new process must do the work."""


class CompileError(DawnError):
    """`dawn_dist.compile` did not end with a program that matches its source."""

    def __init__(self, message: str, *, stage: str | None = None) -> None:
        super().__init__(message)
        self.stage = stage


def unknown(what: str, name: str, known: Iterable[str], *, list_all: bool = False) -> str:
    """A one-line message for a name that is not among `known`, with the nearest valid spelling.

    `list_all` is for a name that may be spelt right and still not be supported, such as a chip's.
    """
    choices = sorted(known)
    most = len(choices) if list_all else 12
    listed = ", ".join(choices[:most]) + (", ..." if len(choices) > most else "")
    if nearest := difflib.get_close_matches(name, choices, n=1, cutoff=0.5):
        return f"unknown {what} {name!r}; did you mean {nearest[0]!r}?" + (f" Choose from {listed}" if list_all else "")
    return f"unknown {what} {name!r}; " + (f"choose from {listed}" if choices else "there are none")


def first_few(names: Sequence[object], most: int) -> str:
    """As in `a, b and 3 more`."""
    return ", ".join(map(str, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")
