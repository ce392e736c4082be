"""One store: its format, and the blobs, indexes, runs and leases in it."""

from typing import TypeVar

import msgspec

from dawn_dist.artifacts import records
from dawn_dist.artifacts.blobs import BlobStore, digest_of
from dawn_dist.artifacts.files import Files, StoreError
from dawn_dist.artifacts.index import Index
from dawn_dist.artifacts.leases import Leases
from dawn_dist.artifacts.ownership import Ownership
from dawn_dist.artifacts.records import HubPin, JobOutputs, KernelPins, Key, Record, Summary
from dawn_dist.artifacts.runs import Runs
from dawn_dist.plan import codec
from dawn_dist.plan.model import Digest

T = TypeVar("T")

FORMAT = 1
_MARKER = "dawn-store.json"


class _Marker(msgspec.Struct, frozen=True):
    format: int


class Store:
    def __init__(self, url: str, *, retry_at_once: bool = False, is_private: bool = False) -> None:
        """Touches nothing. Use `open` or `create`, unless one of them has already accepted this store.

        In that case it can be `retry_at_once`, and wait for a remote store that fails from the very first request.
        """
        self.files = Files(url, retry_at_once=retry_at_once)
        self.leases = Leases(self.files, is_private=is_private)
        self.ownership = Ownership(self.files)
        self.blobs = BlobStore(self.files)
        self.stages = Index(self.files, "stages", Record)
        self.summaries = Index(self.files, "jobs", Summary)
        self.hub_pins = Index(self.files, "hub", HubPin)
        self.runs = Runs(self.files)

    @staticmethod
    def open(url: str) -> "Store":
        store = Store(url)
        if not store.exists():
            raise StoreError(f"there is no store at {store.files.shown}; run `dawn compile`, or name one with --store")
        return store

    @staticmethod
    def create(url: str, *, is_private: bool = False) -> "Store":
        """Opens the store at `url` for writing, making it first if there is none. A private one is a temporary one."""
        store = Store(url, is_private=is_private)
        is_new = not store.exists()
        store.ownership.claim(is_new=is_new)
        if is_new:
            store.files.write(_MARKER, records.encode(_Marker(FORMAT)))
        return store

    def lookup(self, key: Key) -> Record | None:
        """The record for `key`, if all that it put is still there."""
        record = self.stages.get(records.identity(key))
        if record is None or not self.blobs.intact(record.blobs):
            return None
        # The index holds a whole copy of the record, so a lost pin costs no rerun.
        body = records.encode(record)
        if not self.blobs.intact({digest_of(body): len(body)}):
            self.blobs.put(body)
        return record

    def pin(self, record: Record | KernelPins) -> Digest:
        return self.blobs.put(records.encode(record))

    def pinned(self, pin: Digest, kind: type[T]) -> T:
        return records.decode(self.blobs.get(pin), kind)

    def kernel_pins(self, products: JobOutputs) -> KernelPins:
        """Empty for a job that has not got as far as its kernels."""
        return self.pinned(products.kernel_pins, KernelPins) if products.kernel_pins else KernelPins({})

    def part(self, record: Record, name: str, kind: type[T]) -> T:
        """A part that is one of the formats of `dawn_dist.plan`."""
        return codec.decode(self.blobs.get(record.parts[name]), kind)

    def exists(self) -> bool:
        data = self.files.read(_MARKER)
        if data is None:
            return False
        try:
            found = records.decode(data, _Marker).format
        except StoreError:
            raise StoreError(
                f"the store {self.files.shown} has a damaged {_MARKER}, so its format is unknown"
            ) from None
        if found != FORMAT:
            advice = "upgrade Dawn" if found > FORMAT else "use another store"
            raise StoreError(f"the store {self.files.shown} has format {found}, and this Dawn reads {FORMAT}; {advice}")
        return True
