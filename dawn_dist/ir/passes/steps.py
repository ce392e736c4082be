"""A stage is a list of named steps, so that an error, or a reader, can point at one."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from dawn_dist import activity
from dawn_dist.errors import StageError
from dawn_dist.ir.mlir import modules


@dataclass(frozen=True)
class Step:
    name: str
    apply: Callable[[ir.Module], None]
    """Changes the module in place."""
    pipeline: str | None = None
    """If it is one of MLIR's passes."""


Watcher = Callable[[str, str | None, float | None, str | None], None]
"""Is given a step's name, its pipeline, its seconds if they are known, and the IR that it left or None for the same."""
_watchers: list[Watcher] = []


def module_passes(*passes: str) -> tuple[Step, ...]:
    return tuple(_pass(name, f"builtin.module({name})") for name in passes)


def function_passes(*passes: str) -> tuple[Step, ...]:
    return tuple(_pass(name, f"builtin.module(func.func({name}))") for name in passes)


def any_pass(text: str) -> Step | None:
    """An upstream pass with its options, on the module or else on each function. None if MLIR has no such pass."""
    for (step,) in (module_passes(text), function_passes(text)):
        with suppress(ValueError):
            PassManager.parse(str(step.pipeline))
            return step
    return None


def _pass(name: str, pipeline: str) -> Step:
    def apply(module: ir.Module) -> None:
        PassManager.parse(pipeline).run(module.operation)

    return Step(name.partition("{")[0], apply, pipeline)


def run(steps: Iterable[Step], module: ir.Module) -> None:
    for step in steps:
        try:
            with taken(step.name, lambda: modules.text(module), step.pipeline):
                step.apply(module)
        except ir.MLIRError as error:
            raise modules.failure(error, step.name) from None
        except StageError as error:
            error.step = error.step or step.name
            raise


@contextmanager
def taken(name: str, text: Callable[[], str], pipeline: str | None = None) -> Iterator[None]:
    """Makes a step of what is done inside. `text` gives the IR afterwards, and is called only for a watcher."""
    activity.begin(name)
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    for watcher in _watchers:
        watcher(name, pipeline, seconds, text())


def report(name: str, text: str | None) -> None:
    """Of a step that was taken elsewhere."""
    for watcher in _watchers:
        watcher(name, None, None, text)


def is_watched() -> bool:
    return bool(_watchers)


@contextmanager
def watched(watcher: Watcher) -> Iterator[None]:
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)
