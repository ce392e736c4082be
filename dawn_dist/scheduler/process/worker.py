"""How a worker carries out a task."""

import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from dawn_dist.artifacts import records
from dawn_dist.artifacts.blobs import BlobStore, LostBlobError
from dawn_dist.artifacts.files import StoreError
from dawn_dist.artifacts.records import Failure, Key, Record
from dawn_dist.artifacts.store import Store
from dawn_dist.errors import OutdatedError
from dawn_dist.frontends.sources import Source
from dawn_dist.plan.model import Digest
from dawn_dist.plan.verdict import Status, Verdict
from dawn_dist.runtime import host
from dawn_dist.scheduler import diagnosis
from dawn_dist.scheduler.cache import code, keys
from dawn_dist.scheduler.cache.code import Code
from dawn_dist.scheduler.process import process_pool
from dawn_dist.scheduler.process.child import Unshipped
from dawn_dist.scheduler.process.isolation import Child, ProcessEnvironment, Usage
from dawn_dist.scheduler.process.limits import Limits
from dawn_dist.scheduler.tasks import Chain, Done, Lost, Outcome, Task, Trail, TransientFailure
from dawn_dist.stages.contract import Parts


class Ledger:
    """Blobs that note what is put in them, so that a record can list all that its parts refer to."""

    def __init__(self, blobs: BlobStore) -> None:
        self._blobs = blobs
        self._started = time.time()
        self._sizes: dict[Digest, int] = {}

    def get(self, digest: Digest) -> bytes:
        return self._blobs.get(digest)

    def put(self, data: bytes | memoryview) -> Digest:
        digest = self._blobs.put(data)
        self._sizes[digest] = memoryview(data).nbytes
        return digest

    def record(self, key: Key, parts: Parts) -> Record:
        return Record(key, parts, self._sizes, socket.gethostname(), self._started, time.time() - self._started)


def execute(task: Task, stop: threading.Event | None = None, node: str | None = None) -> list[Trail]:
    """`node` is this machine's name in a cluster."""
    try:
        worker = _Worker(task, stop or threading.Event(), node)
    except StoreError as error:
        return [(TransientFailure(str(error)),) for _ in task.chains]
    return [tuple(worker.follow(chain)) for chain in task.chains]


class _Worker:
    def __init__(self, task: Task, stop: threading.Event, node: str | None) -> None:
        self._task, self._stop, self._node = task, stop, node
        self._source = code.current()
        self._store = Store(task.store, retry_at_once=True)
        self._store.blobs.distrust(task.damaged)

    def follow(self, first: Chain) -> Iterator[Outcome]:
        chain: Chain | None = first
        while chain and not self._stop.is_set():
            started = time.time()
            try:
                outcome = self._step(chain)
            except LostBlobError as error:
                outcome = Lost(error.digest)
            except (StoreError, OSError) as error:
                outcome = TransientFailure(str(error))
            except Exception as error:
                outcome = diagnosis.of_error(chain.stages[0].name, error)
            if isinstance(outcome, Failure):
                outcome = structs.replace(outcome, node=self._node, started=started, seconds=time.time() - started)
            yield outcome
            chain = chain.after(outcome.record) if isinstance(outcome, Done) else None

    def _step(self, chain: Chain) -> Outcome:
        stage, source, store = chain.stages[0], self._source, self._store
        # The key describes this worker, not the driver: a worker with other code or tools cannot poison the cache.
        key = keys.key(stage, chain.request, source, self._task.hardware)
        # Another run may have done it while the task waited. Only the driver can tell whether its `reads` still hold.
        if not stage.is_traced and (record := store.lookup(key)) and chain.accepts(record):
            return Done.found(record)
        ledger = Ledger(store.blobs)
        parts, usage = self._isolated(chain, source, ledger)
        if isinstance(parts, Failure | Unshipped):
            return parts
        record = structs.replace(
            ledger.record(key, parts),
            run=self._task.run,
            node=self._node,
            store_seconds=usage.store_seconds,
            memory=usage.memory,
        )
        # If code was edited meanwhile, there is no telling which of the two versions the child loaded.
        reusable = source.is_current(*keys.reach(stage, chain.request)) and stage.name != "bench"
        reusable = reusable and not usage.is_unkeyed and keys.foreign(chain.request).items() <= key.tools.items()
        if stage.name == "verify":
            verdict = store.part(record, "report", Verdict)
            reusable = reusable and verdict.status in (Status.VERIFIED, Status.SIMULATED)
            # A device may have failed since it was chosen, so the key says what really ran the program.
            record = structs.replace(record, key=structs.replace(key, hardware=verdict.hardware))
        pin = store.pin(record)
        if reusable:
            store.stages.put(records.identity(record.key), record)
        return Done(record, pin, executed=True, reusable=reusable)

    def _isolated(self, chain: Chain, source: Code, ledger: Ledger) -> tuple[Parts | Failure | Unshipped, Usage]:
        stage, options = chain.stages[0], {**chain.request.options, **chain.hints}
        with ExitStack() as stack:
            if "shipment" in options:
                # Made here, so that it is removed however the child ends.
                folder = tempfile.TemporaryDirectory(prefix="dawn-mirror-", ignore_cleanup_errors=True)
                options["mirror"] = str(Path(stack.enter_context(folder)).resolve())
            request, limits = replace(chain.request, options=options), chain.limits.get(stage.name, Limits())
            parts = None
            # Each try ends an idle child whose libraries have changed. A new child has loaded nothing that could have.
            while parts is None:
                with suppress(OutdatedError), self._child(chain, source) as child:
                    parts, usage = child.run(stage, request, ledger, limits, self._stop), child.usage
        if isinstance(parts, Failure) and (mirror := options.get("mirror")):
            message, output = (text.replace(mirror, "") for text in (parts.message, parts.output))
            parts = structs.replace(parts, message=message, output=output)
        return parts, usage

    def _child(self, chain: Chain, source: Code) -> AbstractContextManager[Child]:
        task, target = self._task, chain.request.target
        if chain.stages[0].name == "import":
            return process_pool.for_import(
                Source.from_options(chain.request.options).framework, source, task.process_environment
            )
        if chain.stages[0].is_traced:
            engine = "with a tool" if "tool" in chain.request.options else "with the bindings"
            return process_pool.for_import(engine, source, task.process_environment)
        if task.hardware not in (None, host.SIMULATOR) and target and target.kind != "cpu":
            # It must see only the device that Ray has given this task, and let go of it afterwards.
            return closing(Child(ProcessEnvironment()))
        # Compiled code gets a child of its own, so that a stray write in a kernel cannot reach a compiler's memory.
        return process_pool.for_request(task.hardware or process_pool.COMPILING, source, chain.request)
