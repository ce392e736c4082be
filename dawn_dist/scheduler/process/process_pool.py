"""Children that have loaded their libraries, kept for the next stage that needs the same."""

import atexit
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from dawn_dist.frontends.deps import installed, reads
from dawn_dist.plan.overrides import PLUGIN
from dawn_dist.scheduler.cache import keys
from dawn_dist.scheduler.cache.code import Code
from dawn_dist.scheduler.process.isolation import Child, ProcessEnvironment
from dawn_dist.stages.contract import Request

COMPILING = "compile"


class _Idle(NamedTuple):
    purpose: str
    state: object
    child: Child


_idle: list[_Idle] = []
_lock = threading.Lock()


@contextmanager
def lent(purpose: str, state: object, process_environment: ProcessEnvironment | None = None) -> Iterator[Child]:
    """`state` stands for all that a child takes in as it starts. One that started in another state is ended."""
    child = None
    with _lock:
        # The last to have worked goes first, since the others may still be loading.
        for idle in [idle for idle in reversed(_idle) if idle.purpose == purpose]:
            if idle.state != state or not idle.child.alive:
                _idle.remove(idle)
                idle.child.close()
            elif child is None:
                _idle.remove(idle)
                child = idle.child
    child = child or Child(process_environment or ProcessEnvironment())
    try:
        yield child
    finally:
        if child.usage.is_unkeyed:
            child.close()
        with _lock:
            _idle.append(_Idle(purpose, state, child))


def start_compilers(count: int, source: Code, modules: Sequence[str]) -> None:
    """Has that many children load these modules while another stage runs. Those that are idle count."""
    with _lock:
        ready = sum(idle.purpose == COMPILING and idle.state is source for idle in _idle)
        for _ in range(count - ready):
            _idle.insert(0, _Idle(COMPILING, source, Child(ProcessEnvironment(), modules)))


def start_importer(
    framework: str, source: Code, process_environment: ProcessEnvironment, modules: Sequence[str]
) -> None:
    """Prewarms a child, which `for_import` then finds idle."""
    with _lock:
        _idle.append(
            _Idle(
                f"import {framework}", _import_state(source, process_environment), Child(process_environment, modules)
            )
        )


def for_import(framework: str, source: Code, process_environment: ProcessEnvironment) -> AbstractContextManager[Child]:
    return lent(f"import {framework}", _import_state(source, process_environment), process_environment)


def _import_state(source: Code, process_environment: ProcessEnvironment) -> object:
    return source, installed.stamp(), process_environment, dict(os.environ), reads.look(".").stamp


def for_request(purpose: str, source: Code, request: Request) -> AbstractContextManager[Child]:
    """A child that has loaded someone else's code serves only requests with the very same."""
    foreign = {name: digest for name, digest in request.inputs.items() if name.startswith(PLUGIN)}
    foreign |= keys.foreign(request)
    return lent(f"{purpose} with plugins", (source, foreign)) if foreign else lent(purpose, source)


@atexit.register
def _close_idle() -> None:
    # They all start to die at once, and are then waited for.
    for idle in _idle:
        idle.child.abandon()
    while _idle:
        _idle.pop().child.close()


def _abandon_idle() -> None:
    while _idle:
        _idle.pop().child.abandon()


os.register_at_fork(after_in_child=_abandon_idle)
