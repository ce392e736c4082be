"""The choice of a winner, on made-up times."""

import numpy as np
import pytest

from dawn_dist.stages.tune import selection


def clock(seconds, seed=0, jitter=0.0, drift=0.0):
    """`seconds` are the true times of those that do not take 1."""
    random = np.random.default_rng(seed)

    def turns(names):
        while True:
            load = random.lognormal(0, drift)
            yield {name: seconds.get(name, 1) * load * random.lognormal(0, jitter) for name in names}

    return turns


TILES = list("abcdefghijklmnopqrst")


@pytest.mark.parametrize("seed", range(5))
def test_the_luckiest_of_many_equals_does_not_win(seed):
    assert selection.choose(TILES, clock({}, seed, jitter=0.2)).winner is None


@pytest.mark.parametrize("seed", range(5))
def test_a_real_gain_is_found_on_a_machine_that_drifts(seed):
    found = selection.choose(TILES, clock({"k": 0.9, "c": 1.5}, seed, jitter=0.05, drift=0.5))
    assert (found.winner.tile, found.trials[-1].tile) == ("k", "c")
    assert found.winner.speedup == pytest.approx(1 / 0.9, abs=0.02)


@pytest.mark.parametrize("seconds", [{"a": 0.99}, {"a": 0.95, selection.TWIN: 1.1}, {"a": 0, selection.DEFAULT: 0}])
def test_a_gain_that_is_tiny_or_that_the_default_shows_over_itself_is_noise(seconds):
    assert selection.choose(["a"], clock(seconds)).winner is None


def test_with_no_candidate_left_the_default_stays():
    found = selection.choose([], clock({}))
    assert (found.winner, found.trials, found.default_ms) == (None, [], 1000)
