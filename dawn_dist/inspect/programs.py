"""A job's program, exported."""

from itertools import takewhile
from pathlib import Path

from msgspec import Struct

from dawn_dist.artifacts.runs import RunOptions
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


def export(stored: StoredJob, path: Path, *, force: bool = False) -> Exported:
    """With `force`, also the program of a job that failed or never ended."""
    job = stored.job
    linked, reference = stored.part("link", "program", Linked), stored.part("import", "reference", Reference)
    if not (job.status.is_success or force):
        ending = f"failed in {job.failure.stage}" if job.failure else "has not finished"
        raise UsageError(
            f"{job.model} {ending} in run {stored.run.request.id}, so its program may be wrong; see `dawn status`, "
            "name an earlier run with --run, or export it all the same with --force"
        )
    try:
        archive.write(path, linked, reference, stored.store.blobs.get)
        size = archive.expanded(path).stat().st_size
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    return Exported(stored.run.request.id, job.model, job.target, job.status, str(path), size)


def check_not_renamed(stored: StoredJob) -> None:
    """A name that a later compile of the same sources no longer has would go on giving the old weights."""
    request, model = stored.run.request, stored.model
    for later in takewhile(lambda other: other.id > request.id, stored.store.runs.requests()):
        is_repeat = bool(_sources(later.order) & _sources(request.order)) and not later.order.only
        names = [other.name for other in later.models if other.options == model.options]
        if is_repeat and names and model.name not in names:
            raise UsageError(
                f"the source of {model.name} has since been compiled as {names[0]}, in run {later.id}; export that, "
                f"or take the older program with --run {request.id}"
            )


def _sources(order: RunOptions) -> set[Path]:
    return {Path(order.folder, source) for source in order.sources}
