"""Runs one exported program on its device: is it right, and how fast is it?"""

import math
import os
import sys
from dataclasses import dataclass, replace

from dawn_dist.plan.verdict import Latency, Status
from dawn_dist.runtime import archive, comparison, host, inputs, timing
from dawn_dist.runtime.check import blas, thin
from dawn_dist.runtime.check.benchmark import Timed, time_matmuls
from dawn_dist.runtime.errors import ProgramError
from dawn_dist.runtime.gpu import vendors
from dawn_dist.runtime.program import Program
from dawn_dist.runtime.reference import read_tensors
from dawn_dist.runtime.validation import Sizes

_WARMUP_CALLS = 3


@dataclass(frozen=True)
class CheckReport:
    path: str
    target: str
    status: Status
    """`verified`, `failed`, or `compiled` if nothing here can run it or its reference shows nothing."""
    reason: str | None = None
    hardware: str | None = None
    error: float | None = None
    latency: Latency | None = None
    library: str | None = None
    products: tuple[Timed, ...] = ()


def examine(
    path: str | os.PathLike[str],
    *,
    device: int | None = None,
    seconds: float = 1.0,
    tolerance: float = comparison.TOLERANCE,
) -> CheckReport:
    """Raises `LoadError` or `OSError` for a file that is no program. All else is in the report."""
    with archive.opened(path) as file:
        linked, reference = file.linked(), file.reference()
        target, is_thin = linked.target, os.fspath(path).endswith(thin.SUFFIX)
        read = thin.reader(file) if is_thin else file.read
        report = CheckReport(os.fspath(path), f"{target.kind}:{target.chip}", Status.FAILED)
        card = host.why_not(target) if target.kind == "cpu" else vendors.find(target, device)
        if isinstance(card, str):
            return replace(report, status=Status.COMPILED, reason=card)
        report = replace(report, hardware=card.describe() if card else host.describe())
        try:
            with Program(linked, read, device=card.number if card else None) as program:
                found = comparison.check(thin.Checksummed(program) if is_thin else program, reference, read, tolerance)
                report = replace(report, error=found.error if math.isfinite(found.error) else None)
                if found.mismatch:
                    return replace(report, reason=found.mismatch)
                arrays = read_tensors(reference.examples[0].inputs, read)
                latency = timing.measure(program, arrays, seconds=seconds, calls=sys.maxsize, warmup=_WARMUP_CALLS)
                report = replace(report, latency=latency)
            if card:
                sizes = Sizes(inputs.bind(linked.plan.signature, tuple(array.shape for array in arrays)))
                timed = time_matmuls(linked, read, sizes, vendors.connect(target, card))
                report = replace(report, library=blas.LIBRARIES[target.kind].name, products=tuple(timed))
        except ProgramError as failure:
            return replace(report, reason=str(failure))
        return replace(report, status=Status.COMPILED if found.unchecked else Status.VERIFIED, reason=found.unchecked)
