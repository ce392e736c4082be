"""What a search for a contraction's tile or a Triton kernel's configuration tried, and what it found."""

from dataclasses import dataclass, replace

from dawn_dist.plan.launches import Launch

CANDIDATE = "candidate."
"""Starts the names of `tune`'s inputs for each tile, as in `candidate.binary/8x48x192`."""
DROPPED = "dropped/"
"""With a tile, the option that says why it never got as far as `tune`, or crashed there."""


def checking(tile: str) -> str:
    """The step of `tune` in which a candidate first runs. A failure there is that candidate's."""
    return f"check {tile}"


def detached(launch: Launch) -> Launch:
    """A Triton launch with nothing of its model in it. Each view has a buffer of its own, numbered by its place."""
    views = tuple(replace(view, buffer=n, offset=0) for n, view in enumerate((*launch.reads, *launch.writes)))
    return replace(launch, reads=views[: len(launch.reads)], writes=views[len(launch.reads) :], origins=())


@dataclass(frozen=True)
class Uses:
    """How a model uses a Triton kernel."""

    launches: tuple[Launch, ...]
    """Detached and distinct. The first is the one to time."""

    @property
    def has_integers(self) -> bool:
        return any(not view.dtype.is_float for launch in self.launches for view in (*launch.reads, *launch.writes))


@dataclass(frozen=True)
class Candidates:
    tiles: tuple[str, ...]
    """Values for `schedule`'s option `tile`, without the default."""


@dataclass(frozen=True)
class Trial:
    tile: str
    """Or the name of a Triton kernel's configuration."""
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
