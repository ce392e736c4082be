"""What a search for a contraction's tile tried, and what it found."""

from dataclasses import dataclass

CANDIDATE = "candidate."
"""Starts the names of `tune`'s inputs for each tile, as in `candidate.binary/8x48x192`."""
DROPPED = "dropped/"
"""With a tile, the option that says why it never got as far as `tune`, or crashed there."""


def checking(tile: str) -> str:
    """The step of `tune` in which a candidate first runs. A failure there is that candidate's."""
    return f"check {tile}"


@dataclass(frozen=True)
class Candidates:
    tiles: tuple[str, ...]
    """Values for `schedule`'s option `tile`, without the default."""


@dataclass(frozen=True)
class Trial:
    tile: str
    ms: float | None = None
    """The median of a launch."""
    speedup: float | None = None
    """Over the default, which was timed beside it."""
    dropped: str | None = None
    """Why it was not timed."""


@dataclass(frozen=True)
class Tuning:
    hardware: str
    dims: tuple[int, ...]
    """The values of the kernel's symbols at which it was timed."""
    default: str
    """The schedule that it has untuned, in a few words."""
    default_ms: float
    noise: float
    """The share of the default's time that the fastest candidate had to gain."""
    winner: Trial | None
    """None if the default stays."""
    trials: tuple[Trial, ...]
    """The fastest first."""
