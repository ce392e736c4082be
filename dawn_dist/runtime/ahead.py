"""Reads and checks the next few blobs while their reader works on the last."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from dawn_dist.plan.model import Digest


class ReadAhead:
    def __init__(self, read: Callable[[Digest], bytes], most: int = 4) -> None:
        self._read, self._most = read, most
        self._threads = ThreadPoolExecutor(most)
        self._expected: dict[Digest, None] = {}
        self._started: dict[Digest, Future[bytes]] = {}

    def expect(self, digests: Iterable[Digest]) -> None:
        self._expected |= dict.fromkeys(digests)
        while self._expected and len(self._started) < self._most:
            digest = next(iter(self._expected))
            del self._expected[digest]
            self._started[digest] = self._threads.submit(self._read, digest)

    def get(self, digest: Digest) -> bytes:
        self._expected.pop(digest, None)
        started = self._started.pop(digest, None)
        self.expect(())
        return started.result() if started else self._read(digest)

    def close(self, *, wait: bool = False) -> None:
        self._threads.shutdown(wait, cancel_futures=True)
