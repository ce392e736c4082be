"""A job's program, exported."""

from pathlib import Path

from msgspec import Struct

from dawn_dist.errors import UsageError
from dawn_dist.inspect.jobs import StoredJob
from dawn_dist.plan.model import Reference
from dawn_dist.plan.program import Linked
from dawn_dist.runtime import archive


class Exported(Struct, frozen=True):
    run: str
    model: str
    target: str
    status: str
    path: str
    size: int


def export(stored: StoredJob, path: Path) -> Exported:
    job = stored.job
    linked, reference = stored.part("link", "program", Linked), stored.part("import", "reference", Reference)
    try:
        archive.write(path, linked, reference, stored.store.blobs.get)
        size = archive.expanded(path).stat().st_size
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    return Exported(stored.run.request.id, job.model, job.target, job.status, str(path), size)
