"""A stage's steps as the user's overrides have them."""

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
from dawn_dist.plugins import loading
from dawn_dist.stages.contract import Blobs, Request, plugin_texts


def customised(own: Sequence[Step], request: Request, blobs: Blobs) -> Sequence[Step]:
    """A step whose name comes several times is changed at each."""
    requested = {key: value for key, value in request.options.items() if overrides.is_passes(key)}
    if not requested:
        return own
    load_plugins(request, blobs)
    known = {step.name: step for step in own}
    listed = {key: [_step(text, known) for text in pipelines.split(value)] for key, value in requested.items()}
    middle = listed.get("passes", own)
    names = {step.name for step in middle}
    for key in requested:
        if (name := key.partition(".")[2]) and name not in names:
            raise StageError(f"{key}: {unknown('step', name, names, list_all=True)}", step="customise")
    beside = (
        (*listed.get(f"before.{s.name}", ()), *listed.get(f"replace.{s.name}", [s]), *listed.get(f"after.{s.name}", ()))
        for s in middle
    )
    return (*listed.get("first", ()), *(step for some in beside for step in some), *listed.get("last", ()))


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
