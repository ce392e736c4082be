"""A stage's steps as the user's overrides have them."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial

from torch_mlir import ir

from dawn_dist import plugins
from dawn_dist.errors import StageError, unknown
from dawn_dist.frontends.blame import blamed
from dawn_dist.frontends.deps import installed
from dawn_dist.ir.passes import pipelines, rewriting, steps
from dawn_dist.ir.passes.steps import Step
from dawn_dist.plan import overrides
from dawn_dist.plan.frames import PRINTED
from dawn_dist.plan.overrides import CHANGES, LIMIT
from dawn_dist.plugins import loading
from dawn_dist.stages.contract import Blobs, Parts, Request, plugin_texts
from dawn_dist.stages.printed import Printed


class Customised:
    """With the option `limit`, only so many of the user's changes are made, and the part `changes` names them."""

    def __init__(self, request: Request, blobs: Blobs) -> None:
        self._request, self._blobs = request, blobs
        self._requested = {key: value for key, value in request.options.items() if overrides.is_passes(key)}
        self._limit = int(request.options[LIMIT]) if LIMIT in request.options else None
        self._printed: list[str] = []
        self.changes: list[str] = []

    def run(self, own: Sequence[Step], module: ir.Module, complete: Callable[[list[Step]], list[Step]] = list) -> None:
        """`complete` adds to the user's whole list of steps what the stage cannot do without."""
        if not self._requested:
            return steps.run(own, module)
        load_plugins(self._request, self._blobs)
        chosen, printed = list(self._steps(own, complete)), Printed()
        for step in chosen:
            steps.run([step], module)
            self._printed += (f"{step.name}: {line}\n" for line in printed.take().splitlines())
        return None

    def makes(self, change: str) -> bool:
        """Is asked of each change, in the order in which they take effect."""
        if is_made := self._limit is None or len(self.changes) < self._limit:
            self.changes.append(change)
        return is_made

    def parts(self) -> Parts:
        texts = {PRINTED: "".join(self._printed), CHANGES: "" if self._limit is None else json.dumps(self.changes)}
        return {name: self._blobs.put(text.encode()) for name, text in texts.items() if text}

    def _steps(self, own: Sequence[Step], complete: Callable[[list[Step]], list[Step]]) -> Iterator[Step]:
        """A step whose name comes several times is changed at each."""
        known = {step.name: step for step in own}
        listed = {key: [_step(text, known) for text in pipelines.split(v)] for key, v in self._requested.items()}
        middle = complete(listed["passes"]) if "passes" in listed else own
        names = {step.name for step in middle}
        foreign = [step for step in listed.get("passes", ()) if step is not known.get(step.name)]
        for key in listed:
            if (name := key.partition(".")[2]) and name not in names:
                raise StageError(f"{key}: {unknown('step', name, names, list_all=True)}", step="customise")

        def added(key: str) -> Iterator[Step]:
            return (step for step in listed.get(key, ()) if self.makes(f"the pass {step.name} ({key})"))

        yield from added("first")
        for step in middle:
            yield from added(f"before.{step.name}")
            if (others := listed.get(key := f"replace.{step.name}")) is not None:
                instead = ", ".join(other.name for other in others) or "nothing"
                yield from others if self.makes(f"{instead} in the place of {step.name} ({key})") else [step]
            elif step not in foreign or self.makes(f"the pass {step.name} (passes)"):
                yield step
            yield from added(f"after.{step.name}")
        yield from added("last")


def load_plugins(request: Request, blobs: Blobs) -> None:
    with _plugin_code("loading the plugins", "load-plugins"):
        loading.load(plugin_texts(request, blobs))


def plugin_step(name: str) -> Step | None:
    function, patterns = plugins.REGISTERED.passes.get(name), plugins.REGISTERED.patterns.get(name)
    if function and patterns:
        raise StageError(f"the plugins give {name} both a function and patterns; rename one", step=name)
    function = partial(rewriting.apply, patterns) if patterns else function
    return Step(name, partial(_run_pass, name, function)) if function else None


def _step(text: str, own: Mapping[str, Step]) -> Step:
    if step := plugin_step(text) or own.get(text) or steps.any_pass(text):
        return step
    others = unknown("pass", text, [*plugins.REGISTERED.passes, *plugins.REGISTERED.patterns, *own])
    raise StageError(f"MLIR has no such pass or option, and neither has Dawn nor a plugin: {others}", step="customise")


def _run_pass(name: str, function: Callable[[ir.Module], object], module: ir.Module) -> None:
    with _plugin_code(f"the pass {name}", name):
        function(module)
    module.operation.verify()


@contextmanager
def _plugin_code(doing: str, step: str) -> Iterator[None]:
    """A module of the user's that is no plugin is in no key, so an edit to it would leave stale results."""
    before = _modules_before_plugins()
    with blamed(doing, step, given=True):
        yield
    for name in sorted(sys.modules.keys() - before):
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.startswith("/") and installed.owner(file) is installed.Owner.USER:
            raise StageError(f"a plugin imports {file}; list that in `plugins` too, or install it", step=step)


@cache
def _modules_before_plugins() -> frozenset[str]:
    return frozenset(sys.modules)
