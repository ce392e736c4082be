"""An exception in a model's code becomes an error that names the user's line, and one in Dawn's own a fault."""

import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from dawn_dist import activity
from dawn_dist.errors import FaultError, StageError
from dawn_dist.frontends.deps.installed import Owner, owner

_PACKAGE = Path(__file__).parents[1]
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_LONGEST_MESSAGE = 600
_SLIPS = frozenset({
    AssertionError, AttributeError, IndexError, KeyError, NameError, NotImplementedError, OverflowError, RecursionError,
    StopIteration, TypeError, UnboundLocalError, ValueError, ZeroDivisionError,
})  # fmt: skip
"""What Python raises for a mistake in code. Native code has no frames, so what it finds wrong with a model or a file
also seems to come from the line that called it, but as a `RuntimeError`, an `OSError` or a class of its own."""


@contextmanager
def blamed(doing: str, step: str, *, given: bool = False) -> Iterator[None]:
    """`doing` is the subject of "... failed".

    With `given`, the block calls a function or converts a value just as the user gave it. That fails on a line of
    Dawn's, as for a missing parameter, and is no fault.
    """
    activity.begin(step)
    try:
        yield
    except StageError:
        raise
    except (Exception, SystemExit) as error:
        if not given and (line := _own_line(error)):
            raise FaultError(f"{doing} met a fault in Dawn at {line}: {_summary(error)}", step=step) from error
        where = _user_line(error)
        raise StageError(f"{doing} failed{f' at {where}' if where else ''}: {_summary(error)}", step=step) from error


def source_line(trace: str, is_pytorchs: Callable[[str], bool]) -> str:
    """An op's `file:line`, from the stack trace that PyTorch's exporters note for it. Empty if that has no frames."""
    frames = [frame for frame in _FRAME.findall(trace) if "<eval_with_key>" not in frame[0]]
    # The line that calls `nn.Linear` tells more than the line inside it, which every model shares.
    own = [frame for frame in frames if not is_pytorchs(frame[0])] or frames
    return f"{own[-1][0].rpartition('site-packages/')[2]}:{own[-1][1]}" if own else ""


def _own_line(error: BaseException) -> str | None:
    """Where Dawn's code raised it, unless the user's called that code, perhaps wrongly."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    owners = [owner(file) for file, _ in reversed(frames)]
    caller = next((each for each in owners if each not in (Owner.DAWN, Owner.PYTHON)), None)
    if owners[0] is not Owner.DAWN or caller is Owner.USER or type(error) not in _SLIPS:
        return None
    file, line = frames[-1]
    return f"{Path(file).relative_to(_PACKAGE.parent)}:{line}"


def _user_line(error: BaseException) -> str | None:
    if isinstance(error, SyntaxError) and error.filename and owner(error.filename) is Owner.USER:
        return f"{error.filename}:{error.lineno}"
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if owner(frame.f_code.co_filename) is Owner.USER:
            return f"{frame.f_code.co_filename}:{line}"
    return None


def _summary(error: BaseException) -> str:
    # PyTorch follows the cause with pages of advice on debugging PyTorch.
    text = " ".join(str(error).strip().partition("\n\n")[0].split())
    if len(text) > _LONGEST_MESSAGE:
        text = text[:_LONGEST_MESSAGE] + "..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
