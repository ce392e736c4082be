"""Immutable bytes, named by their SHA-256 and checked whenever they are read."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from dawn_dist.artifacts.backends import Listed
from dawn_dist.artifacts.files import Files, StoreError
from dawn_dist.plan.model import Digest

_DIGEST = re.compile(r"[0-9a-f]{64}")
# Below this, writing a blob again costs no more than asking whether it is there.
_LARGE = 1 << 20
_CHUNK = 8 << 20
_NOTED = b"noted\n"


class LostBlobError(StoreError):
    def __init__(self, digest: Digest) -> None:
        super().__init__(f"blob {digest[:12]} is missing or damaged; `dawn compile` or `dawn resume` writes it again")
        self.digest = digest


def digest_of(data: bytes | memoryview) -> Digest:
    return hashlib.sha256(data).hexdigest()


def is_digest(text: str) -> bool:
    return _DIGEST.fullmatch(text) is not None


def sharded(folder: str, digest: Digest) -> str:
    """Digests come from stored records too, and must not be able to name any other file."""
    if not is_digest(digest):
        raise StoreError(f"{digest!r} is not a digest")
    return f"{folder}/{digest[:2]}/{digest}"


def shards(listing: Iterable[Listed], folder: str) -> dict[Digest, Listed]:
    """The files that `sharded` could have named."""
    named = ((file.name.rpartition("/")[2], file) for file in listing)
    return {digest: file for digest, file in named if is_digest(digest) and file.name == sharded(folder, digest)}


class BlobStore:
    """Whoever fails to read a blob leaves a mark under `damaged/`.

    A cache hit cannot afford to read the blobs that it names, so the marks are how a later run learns that it
    has to write one again.

    An empty mark is news, and where one blob is lost others may be, so the next run is wary and writes even the
    large blobs that seem to be there. That run notes the mark, since some blobs are never written again.
    """

    def __init__(self, files: Files) -> None:
        self._files = files
        self.damaged: set[Digest] = set()
        self._wary = False
        self._marks: dict[Digest, Listed] | None = None
        self._found: set[Digest] | None = None
        """The blobs that a run has seen on a remote store, where each look costs a request."""

    def begin_run(self) -> None:
        self._found = None if self._files.local else set()
        self.distrust(self.marks())

    def get(self, digest: Digest) -> bytes:
        data = self._files.read(sharded("blobs", digest))
        if data is None or digest_of(data) != digest:
            self.damaged.add(digest)
            self._wary = True
            with suppress(StoreError):  # A reader may have no right to write.
                if self._files.size(_mark(digest)) is None:
                    self._files.write(_mark(digest), b"", retry=False)
            raise LostBlobError(digest)
        return data

    def peek(self, digest: Digest) -> bytes | None:
        """As `get`, but what is lost is None and leaves no mark."""
        data = self._files.read(sharded("blobs", digest)) if is_digest(digest) else None
        return data if data is not None and digest_of(data) == digest else None

    def matches(self, digest: Digest, size: int) -> bool:
        """Whether the stored file, which has `size`, is right. Only a chunk is in memory at a time."""
        if size <= _CHUNK:
            return self.peek(digest) is not None
        hashed = hashlib.sha256()
        for start in range(0, size, _CHUNK):
            hashed.update(self._files.read(sharded("blobs", digest), range(start, start + _CHUNK)) or b"")
        return hashed.hexdigest() == digest

    def put(self, data: bytes | memoryview) -> Digest:
        digest, size = digest_of(data), memoryview(data).nbytes
        name = sharded("blobs", digest)
        if size < _LARGE or self._wary or digest in self.damaged or self._files.size(name) != size:
            self._files.write(name, data)
        if digest in self.damaged:
            self._files.delete(_mark(digest))
            self.damaged.discard(digest)
        return digest

    def intact(self, sizes: Mapping[Digest, int]) -> bool:
        """Whether these blobs can be counted on, as far as can be told without reading them."""
        if not self.damaged.isdisjoint(sizes):
            return False
        found = set() if self._found is None else self._found
        if self.lost({digest: size for digest, size in sizes.items() if digest not in found}):
            return False
        found.update(sizes)
        return True

    def lost(self, sizes: Mapping[Digest, int | None]) -> list[Digest]:
        """Those that are now missing, marked, or not of the size that is given."""
        stored = self._files.sizes([sharded("blobs", digest) for digest in sizes])
        return [
            digest
            for digest, size in zip(sizes, stored, strict=True)
            if size is None or sizes[digest] not in (None, size) or digest in self.damaged
        ]

    def marked(self) -> dict[Digest, Listed]:
        named = ((file.name.removeprefix("damaged/"), file) for file in self._files.listing("damaged"))
        return {digest: file for digest, file in named if is_digest(digest)}

    def marks(self) -> list[Digest]:
        self._marks = self.marked()
        return list(self._marks)

    def mark(self, digest: Digest) -> None:
        """For one who has checked all the others too, so that no run need be wary."""
        self._files.write(_mark(digest), _NOTED)

    def distrust(self, digests: Iterable[Digest]) -> None:
        """Makes a miss of every record that names one of these blobs, until it is put again."""
        fresh = set(digests) - self.damaged
        self.damaged |= fresh
        if not fresh:
            return
        if self._found:
            self._found.clear()
        marks = self._marks
        if marks is None:  # A worker, which is told by its driver.
            marks = {}
            with suppress(StoreError):
                marks = self.marked()
        news = [digest for digest in fresh if digest not in marks or not marks[digest].size]
        self._wary = self._wary or bool(news)
        with suppress(StoreError):
            for digest in news:
                if self._marks and self._marks.pop(digest, None):
                    self.mark(digest)


def _mark(digest: Digest) -> str:
    return f"damaged/{digest}"
