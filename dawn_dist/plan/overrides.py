"""What a user has changed about how a model is compiled."""

from dataclasses import dataclass
from pathlib import PurePath

from dawn_dist.plan.model import Digest

TILE, SCRIPT = "tile", "script"
"""The keys of `schedule` that are not lists of passes. A script is one of the stage's inputs."""
ENDS, BESIDE = ("first", "last", "passes"), ("before", "after", "replace")
"""The keys that are. Those of the second kind are followed by a dot and a step's name."""
OPTIMISE = "optimise"
OPTIMISER_KEYS = (f"{OPTIMISE}.first", f"{OPTIMISE}.remove", f"{OPTIMISE}.last")
"""The keys of `llvm` that are lists of LLVM's own passes."""
LIMIT, CHANGES = "limit", "changes"
"""For `dawn bisect`: the option that says how many changes a stage makes, and the part that names those."""
PLUGIN = "plugin/"
"""With a file's name, an input of a stage."""
PACKAGES = "packages"
"""The option that lists the distributions which a stage's plugins import."""


@dataclass(frozen=True)
class UserFile:
    path: str
    """Where it was read from. Stages read the blob."""
    digest: Digest
    packages: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return PurePath(self.path).name


@dataclass(frozen=True)
class Override:
    """Of several with one stage and key that fit a kernel, the last counts."""

    stage: str
    key: str
    value: str = ""
    file: UserFile | None = None
    target: str | None = None
    """A target's name or kind."""
    kernel: str | None = None
    """A class, or the start of an id."""


def is_passes(key: str) -> bool:
    return key.partition(".")[0] in (*ENDS, *BESIDE)
