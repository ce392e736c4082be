"""The cache: from the digest of a key to the record that was last made for it."""

from typing import Generic, TypeVar

import msgspec

from dawn_dist.artifacts import records
from dawn_dist.artifacts.blobs import digest_of, sharded
from dawn_dist.artifacts.files import Files
from dawn_dist.plan.model import Digest

T = TypeVar("T")


class _Entry(msgspec.Struct, frozen=True):
    """An entry's name is not the digest of its bytes, so it carries that digest itself."""

    key: Digest
    sha256: Digest
    record: msgspec.Raw


class Index(Generic[T]):
    def __init__(self, files: Files, folder: str, kind: type[T]) -> None:
        self._files, self.folder, self._kind = files, folder, kind

    def get(self, key: Digest) -> T | None:
        """A damaged entry is a miss."""
        data = self._files.read(sharded(self.folder, key))
        return None if data is None else self.decode(key, data)

    def decode(self, key: Digest, data: bytes) -> T | None:
        entry = records.decode_or_none(data, _Entry)
        if entry and entry.key == key and entry.sha256 == digest_of(body := bytes(entry.record)):
            return records.decode_or_none(body, self._kind)
        return None

    def put(self, key: Digest, record: T) -> None:
        body = records.encode(record)
        self._files.write(sharded(self.folder, key), records.encode(_Entry(key, digest_of(body), msgspec.Raw(body))))
