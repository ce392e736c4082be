"""Adds to a wrong result the first kernel that diverges, and its ops."""

from dataclasses import replace

from dawn_dist import activity
from dawn_dist.errors import DawnError
from dawn_dist.plan import codec
from dawn_dist.plan.launches import Launch
from dawn_dist.plan.model import OpTable, Reference
from dawn_dist.plan.program import Linked
from dawn_dist.plan.verdict import Verdict
from dawn_dist.runtime import comparison
from dawn_dist.runtime.program import Program
from dawn_dist.simulator import machine
from dawn_dist.simulator.faults import ViolationError
from dawn_dist.stages.contract import Blobs, Request
from dawn_dist.stages.verify import locating
from dawn_dist.stages.verify.locating import Divergence
from dawn_dist.stages.verify.sampling import SampleError, Sampler

_MOST_NAMED = 3


def texts(request: Request, blobs: Blobs, linked: Linked, part: str) -> dict[str, str]:
    return {name: blobs.get(request.inputs[f"{part}/{name}"]).decode() for name in linked.kernels}


def located(
    verdict: Verdict,
    request: Request,
    blobs: Blobs,
    linked: Linked,
    reference: Reference,
    tolerance: float,
    *,
    whole: bool,
) -> Verdict:
    """A GPU's kernels are searched in the simulator: every block if `whole`, and else a few."""
    if any(f"partition.kernel/{name}" not in request.inputs for name in linked.kernels):
        return verdict
    activity.begin("locate")
    linalg, tolerance = texts(request, blobs, linked, "partition.kernel"), max(tolerance, comparison.TOLERANCE)
    try:
        if linked.target.kind == "cpu":
            found = locating.first(linked, linalg, reference, blobs, tolerance)
        elif machine.why_not():
            return verdict
        else:
            sampler = Sampler(texts(request, blobs, linked, "llvm.ir"), linked.target.chip, linalg, tolerance, whole)
            found = _in_simulator(linked, reference, blobs, sampler)
    except DawnError as error:
        return replace(verdict, reason=f"{verdict.reason}; the search for the kernel at fault failed: {error}")
    if found is None:
        how = "" if linked.target.kind == "cpu" else " in the simulator"
        where = "at the Triton kernels, which have none" if linked.plan.has_triton_kernels else "before schedule"
        return replace(verdict, reason=f"{verdict.reason}; no kernel differs from its own Linalg{how}, so look {where}")
    reason = f"{verdict.reason}; the first kernel to diverge is {found.launch.kernel}, where {found.what}"
    return at(replace(verdict, reason=reason), found.launch, codec.decode(blobs.get(linked.ops), OpTable))


def at(verdict: Verdict, launch: Launch, table: OpTable) -> Verdict:
    ops = sorted({op for origins in launch.origins for op in origins})
    more = f" and {len(ops) - _MOST_NAMED} more" if len(ops) > _MOST_NAMED else ""
    named = ", ".join(table[op].describe() for op in ops[-_MOST_NAMED:])
    reason = f"{verdict.reason}; it holds {named}{more}" if ops else verdict.reason
    return replace(verdict, reason=reason, kernel=launch.kernel, ops=tuple(ops))


def first_launch(linked: Linked, kernel: str) -> Launch:
    return next(launch for launch in (*linked.plan.load, *linked.plan.call) if launch.kernel == kernel)


def _in_simulator(linked: Linked, reference: Reference, blobs: Blobs, sampler: Sampler) -> Divergence | None:
    try:
        with Program(linked, blobs.get, driver=sampler) as program:
            comparison.check(program, reference, blobs.get)
    except (ViolationError, SampleError) as failure:
        what = failure.what if isinstance(failure, SampleError) else str(failure)
        return Divergence(first_launch(linked, failure.kernel), what)
    return None
