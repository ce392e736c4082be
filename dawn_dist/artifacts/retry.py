"""How long to keep trying a remote store that fails."""

import math
import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

SECONDS = 60.0
"""Enough for a server to restart."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
# Not the module's own generator, which a user may have seeded.
_JITTER = random.Random()


class RetryPolicy:
    """Shared by all operations on a store, so that a dead one is waited for once and not by each in turn."""

    def __init__(self, reached: bool) -> None:
        """Nothing is tried twice until the store is `reached`, since the address or the key may just be wrong."""
        self._reached = reached
        self._given_up = threading.Event()
        self._failing_since = math.inf
        # A server whose disk is full still answers reads.
        self._unwritable_since = math.inf

    @property
    def spent(self) -> bool:
        return self._given_up.is_set() or time.monotonic() - self._failing_since > SECONDS

    def give_up(self) -> None:
        self._given_up.set()

    def run(self, attempt: Callable[[], T], *, writes: bool, retry: bool, check: Callable[[], None] | None) -> T:
        """`check` is called before each attempt, and what it raises is final."""
        since, pause = math.inf, _FIRST_PAUSE
        while True:
            if check:
                check()
            try:
                result = attempt()
            except Exception as error:
                # A refusal is an answer, unless it comes from a server that is still starting.
                refused = isinstance(error, PermissionError) and self._failing_since == math.inf
                if refused or not (retry and self._reached):
                    raise
                since = min(since, self._failed(writes))
                if time.monotonic() - since > SECONDS or self._given_up.wait(pause * _JITTER.uniform(0.5, 1)):
                    raise
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                self._reached, self._failing_since = True, math.inf
                if writes:
                    self._unwritable_since = math.inf
                return result

    def _failed(self, writes: bool) -> float:
        """Returns when the trouble began."""
        now = time.monotonic()
        since = self._failing_since = min(self._failing_since, now)
        if writes:
            since = self._unwritable_since = min(self._unwritable_since, since)
        return since
