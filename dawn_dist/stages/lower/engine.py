"""What reads, prints and rewrites MLIR for `dawn lower`: the bindings, or a tool like `mlir-opt`."""

import re
from dataclasses import dataclass
from typing import Protocol

from dawn_dist.plan.frames import Rewrite

_RESTRICTED = re.compile(r"restricted to '([\w.]+)' on a PassManager")


@dataclass(frozen=True)
class Applied:
    generic: str
    ir: str
    """The same in each dialect's own syntax."""
    printed: str
    rewrites: tuple[Rewrite, ...] = ()
    remark: str = ""


class Engine(Protocol):
    """Texts have every op's location in its own line. An error is a `StageError`."""

    def print(self, source: bytes, *, is_generic: bool) -> str: ...

    def apply(self, one: str, text: str) -> Applied: ...


def nested(one: str, refusal: str) -> str | None:
    """A pass inside the op that it runs on, if MLIR refused it for being given the module."""
    if one.partition("{")[0].count("("):
        return None
    if found := _RESTRICTED.search(refusal):
        return f"{found[1]}({one})"
    return f"any({one})" if "trying to schedule" in refusal else None
