"""Gives a stage of `dawn lower` its engine, and records all that the engine reads, as for an import."""

from collections.abc import Iterator
from contextlib import contextmanager

from dawn_dist.frontends.deps import lookups
from dawn_dist.frontends.deps.recorder import Recorder, prepare_recording
from dawn_dist.plan import codec
from dawn_dist.stages.contract import Blobs, Parts, Request
from dawn_dist.stages.lower.engine import Engine
from dawn_dist.stages.lower.tool import Tool


def preload(request: Request) -> None:
    """A trace cannot be undone, so each stage is forked from here."""
    lookups.watch()
    if "tool" not in request.options:
        from dawn_dist.stages.lower import bindings

        bindings.context()
    prepare_recording()


@contextmanager
def traced(request: Request, blobs: Blobs) -> Iterator[tuple[Engine, Parts]]:
    """The parts gain `reads`: the tool, its libraries, and any file or variable that a pass read."""
    recorder, parts = Recorder(), Parts()
    recorder.trace()
    if tool := request.options.get("tool"):
        yield Tool(tool, blobs, names_patterns="patterns" in request.options), parts
    else:
        from dawn_dist.stages.lower import bindings

        yield bindings.Bindings(request, blobs), parts
    parts["reads"] = blobs.put(codec.encode(recorder.finish(None)))
