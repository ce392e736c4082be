"""What a replay, or a pass of `dawn lower`, says about each step of a stage."""

from dataclasses import dataclass

from dawn_dist.plan.model import Digest

MARK = b"dawn-frame "
"""Starts a frame's bytes, which tells them from the stage's own blobs."""
PRINTED = "printed"
"""The part with what the user's passes printed. A stage has it only if they did."""


@dataclass(frozen=True)
class Rewrite:
    place: int
    """An op id, or 0 for an op that has no origin."""
    op: str
    """The name of the MLIR op that was rewritten."""
    pattern: str
    before: Digest | None = None
    after: Digest | None = None
    """These two are the IR around this one application, where that is known."""
    column: int | None = None
    """If they are around the whole pass, the column in the locations of the op and of all that replaced it."""


@dataclass(frozen=True)
class Frame:
    step: str
    seconds: float | None
    text: str | None
    """The IR after the step, or None if it is as it was."""
    rewrites: tuple[Rewrite, ...] = ()
    printed: str = ""
    remark: str = ""
    """Why some of its rewrites are not named."""
