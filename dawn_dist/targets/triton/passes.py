"""Makes each of Triton's passes a named step, while Triton's back end still says which passes there are."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any
from unittest import mock

from triton._C.libtriton import ir

from dawn_dist.ir.passes import steps

_BINDINGS = ("ir", "passes", "nvidia", "amd")
"""The names by which a back end's module reaches the pass manager and the passes."""
_NAME = re.compile(r"[\w-]+(?=[{)])")


class _Immediate:
    """Stands in for a pass manager. A pass runs as it is added, so nothing is left for `run`."""

    def __init__(self, _context: object) -> None: ...

    def enable_debug(self) -> bool:
        return False

    def run(self, *_: object) -> None: ...


class _Bindings:
    def __init__(self, real: ModuleType, run: Callable[..., None]) -> None:
        self._real, self._run = real, run

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._real, name)
        if found is ir.pass_manager:
            return _Immediate
        if isinstance(found, ModuleType):
            return _Bindings(found, self._run)
        return partial(self._run, found) if name.startswith("add_") else found


@contextmanager
def one_by_one(backend: object, module: Any, text: Callable[[], str]) -> Iterator[None]:
    """For the passes that `backend` runs on `module`. `text` prints that."""

    def run(add: Callable[..., None], first: object, *options: object) -> None:
        if not isinstance(first, _Immediate):
            return add(first, *options)
        manager = ir.pass_manager(module.context)
        add(manager, *options)
        name = found[0] if (found := _NAME.search(manager.get_pipeline_str())) else add.__name__
        with steps.taken(name, text):
            manager.run(module, name)
        return None

    names = vars(sys.modules[type(backend).__module__])
    with mock.patch.dict(names, {name: _Bindings(names[name], run) for name in _BINDINGS if name in names}):
        yield
