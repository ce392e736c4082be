"""Runs a stage again for `dawn passes`, and puts a `Frame` as each of its steps ends, so that a crash loses none."""

import importlib
from dataclasses import replace

from dawn_dist.ir.passes import patterns, rewriting, steps
from dawn_dist.plan import codec
from dawn_dist.plan.frames import MARK, Frame
from dawn_dist.stages.contract import Blobs, Parts, Request
from dawn_dist.stages.printed import Printed


def run(request: Request, blobs: Blobs) -> Parts:
    """The option `module` is the stage's. `patterns` lists the ops, by id, whose rewrites are to be named."""
    options = dict(request.options)
    module, wanted = options.pop("module"), [int(op) for op in options.pop("patterns", "").split()]
    last, printed = "", Printed()

    def keep(name: str, pipeline: str | None, seconds: float | None, left: str | None) -> None:
        nonlocal last
        text = last if left is None else left
        rewrites = patterns.applied(pipeline, last, text, wanted) if wanted and pipeline else ()
        frame = Frame(name, seconds, None if text == last else text, (*rewrites, *in_python), printed.take())
        blobs.put(MARK + codec.encode(frame))
        in_python.clear()
        last = text

    with steps.watched(keep), rewriting.logged(blobs.put) as in_python:
        parts: Parts = importlib.import_module(module).run(replace(request, options=options), blobs)
    return parts
