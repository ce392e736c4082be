"""Which candidate beats the default by more than the noise.

One round picks a few, and a second times those afresh: the best of many noisy figures is partly just the luckiest. In a
turn each runs once, and only the times of one turn are compared, since a shared machine drifts.
"""

import math
import statistics
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TypeAlias

from dawn_dist.plan.tuning import Trial

DEFAULT, TWIN = "default", "twin"
"""The twin is the default again, at other addresses. Whatever it seems to gain or lose is noise."""
LEAST_GAIN = 0.02

Turn: TypeAlias = Mapping[str, float]
"""The seconds of each one's launch."""
Turns: TypeAlias = Callable[[Sequence[str]], Generator[Turn, None, None]]

_FINALISTS = 3
_FIRST, _FINAL = (5, 100, 0.5), (25, 400, 1.0)
"""The fewest turns and the most, and the seconds after which a round ends between those."""
_SURENESS = 2.58
"""Standard deviations, for 99 in 100."""
_TICK = 1e-9
"""A clock may not move at all during a short launch."""


@dataclass(frozen=True)
class Outcome:
    default_ms: float
    noise: float
    winner: Trial | None
    trials: list[Trial]
    """The finalists and then the others, each the fastest first."""


def choose(tiles: Sequence[str], turns: Turns) -> Outcome:
    first = _ranked(tiles, _round(turns([DEFAULT, *tiles]), *_FIRST))
    finalists = [trial.tile for trial in first[:_FINALISTS]]
    final = _round(turns([DEFAULT, TWIN, *finalists]), *_FINAL)
    trials = _ranked(finalists, final)
    best = trials[0].tile if trials else TWIN
    speedups = _speedups(best, final)
    noise = max(LEAST_GAIN, _doubt(speedups) + abs(statistics.median(_speedups(TWIN, final)) - 1))
    winner = trials[0] if trials and statistics.median(speedups) > 1 + noise else None
    return Outcome(_milliseconds(DEFAULT, final), noise, winner, trials + first[_FINALISTS:])


def _round(turns: Generator[Turn, None, None], fewest: int, most: int, seconds: float) -> list[Turn]:
    with closing(turns):
        next(turns)  # It touches the code and the scratch memory for the first time.
        taken, deadline = list[Turn](), time.monotonic() + seconds
        while len(taken) < fewest or (len(taken) < most and time.monotonic() < deadline):
            taken.append(next(turns))
    return taken


def _ranked(tiles: Sequence[str], turns: Sequence[Turn]) -> list[Trial]:
    speedups = {tile: statistics.median(_speedups(tile, turns)) for tile in tiles}
    return [
        Trial(tile, _milliseconds(tile, turns), speedups[tile]) for tile in sorted(tiles, key=lambda t: -speedups[t])
    ]


def _speedups(name: str, turns: Sequence[Turn]) -> list[float]:
    return sorted(max(turn[DEFAULT], _TICK) / max(turn[name], _TICK) for turn in turns)


def _milliseconds(name: str, turns: Sequence[Turn]) -> float:
    return statistics.median(turn[name] for turn in turns) * 1e3


def _doubt(ordered: Sequence[float]) -> float:
    """How far below their median the true one may lie, by the sign test, which assumes nothing of their spread."""
    lowest = math.floor((len(ordered) - 1 - _SURENESS * math.sqrt(len(ordered))) / 2)
    return statistics.median(ordered) - ordered[max(lowest, 0)]
