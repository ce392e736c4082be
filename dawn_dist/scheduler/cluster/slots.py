"""A first-come semaphore whose size follows the cluster's."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager


class Slots:
    def __init__(self, size: Callable[[], int]) -> None:
        self._size = size
        self._taken = 0
        self._queue: deque[asyncio.Future[None]] = deque()

    @asynccontextmanager
    async def taken(self) -> AsyncIterator[None]:
        turn = asyncio.get_running_loop().create_future()
        self._queue.append(turn)
        self.admit()
        try:
            await turn
            yield
        finally:
            self._taken -= not turn.cancelled()
            self.admit()

    def admit(self) -> None:
        """Lets waiting tasks in. Call it when the size may have grown."""
        size = self._size()
        while self._queue and self._taken < size:
            if not (turn := self._queue.popleft()).cancelled():
                self._taken += 1
                turn.set_result(None)
