"""`lower`: one pass of the pipeline that `dawn lower` was given.

Passes hand on the generic form, which alone keeps the locations of ops that a dialect's own syntax leaves out.
"""

from dawn_dist import activity
from dawn_dist.ir.passes import pipelines
from dawn_dist.plan import codec
from dawn_dist.plan.frames import Frame
from dawn_dist.stages.contract import Blobs, Parts, Request
from dawn_dist.stages.lower import engines, generic
from dawn_dist.stages.lower.engines import preload as preload


def run(request: Request, blobs: Blobs) -> Parts:
    """The option `pass` is the pass, inside the ops that it is nested in."""
    text, one = blobs.get(request.inputs["ir"]).decode(), request.options["pass"]
    with engines.traced(request, blobs) as (engine, parts):
        activity.begin(name := pipelines.name(one))
        applied = engine.apply(one, text)
        parts["ir"] = blobs.put(generic.unmarked(applied.ir).encode())
        parts["generic"] = blobs.put(generic.unmarked(applied.generic).encode())
        frame = Frame(name, None, None, applied.rewrites, applied.printed, applied.remark)
        parts["step"] = blobs.put(codec.encode(frame))
    return parts
