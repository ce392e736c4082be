"""`verify` for a GPU that is not here."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from dawn_dist.plan import codec
from dawn_dist.plan.launches import Launch
from dawn_dist.plan.model import Example, OpTable, Reference
from dawn_dist.plan.program import Linked
from dawn_dist.plan.verdict import Simulation, Status, Verdict
from dawn_dist.runtime import comparison, host, inputs
from dawn_dist.runtime.errors import ProgramError
from dawn_dist.runtime.program import Program
from dawn_dist.runtime.validation import Sizes
from dawn_dist.simulator import machine
from dawn_dist.simulator.faults import Violation, ViolationError
from dawn_dist.stages.contract import Blobs, Request
from dawn_dist.stages.verify import blame, host_kernels
from dawn_dist.stages.verify.grids import GridSimulator
from dawn_dist.stages.verify.sampling import SampleError, Sampler

WHOLE_WORK = 1 << 30
"""A program with no more work than this runs whole, which takes some seconds."""
_UNMODELLED = (Violation.UNMODELLED, Violation.UNMODELLED_OPERAND)
_ELEMENT_WORK = 32
"""Simulating an element's load or store takes about as long as this many terms of a matmul."""


def judge(
    request: Request, blobs: Blobs, linked: Linked, reference: Reference, tolerance: float, extent: Simulation | None
) -> Verdict:
    if reason := machine.why_not():
        return Verdict(Status.COMPILED, f"{host.why_not(linked.target) or 'no GPU was chosen'}, and {reason}")
    device_ir, linalg = (blame.texts(request, blobs, linked, part) for part in ("llvm.ir", "partition.kernel"))

    def verdict(status: Status, reason: str, error: float = math.inf) -> Verdict:
        return Verdict(status, reason, error if math.isfinite(error) else None, None, host.SIMULATOR, extent)

    try:
        extent = extent or (Simulation.WHOLE if work(linked, linalg, reference) <= WHOLE_WORK else Simulation.SAMPLED)
        # A user's tolerance may loosen a kernel's, but a strict one is about the model's outputs.
        for_kernels = max(tolerance, comparison.TOLERANCE)
        chip, is_whole = linked.target.chip, extent is Simulation.WHOLE
        driver = GridSimulator(device_ir, chip) if is_whole else Sampler(device_ir, chip, linalg, for_kernels)
        with Program(linked, blobs.get, driver=driver) as program:
            found = comparison.check(program, reference, blobs.get, tolerance)
    except (ViolationError, SampleError) as failure:
        ops = codec.decode(blobs.get(linked.ops), OpTable)
        launch = blame.first_launch(linked, failure.kernel)
        # Dawn's schedules use only what the simulator models. Someone else's kernel is not wrong for using more.
        if launch.grid and isinstance(failure, ViolationError) and failure.violation in _UNMODELLED:
            return verdict(Status.COMPILED, f"{failure}{_origin(launch, ops, failure.position)}")
        failed = verdict(Status.FAILED, f"{failure}{_origin(launch, ops, failure.position)}")
        return replace(failed, kernel=failure.kernel, ops=blame.at(failed, launch, ops).ops)
    except ProgramError as failure:
        return verdict(Status.FAILED, str(failure))
    if found.unchecked:
        return verdict(Status.COMPILED, f"in the simulator, {found.unchecked}", found.error)
    if not isinstance(driver, Sampler):
        if found.mismatch:
            failed = verdict(Status.FAILED, f"in the simulator, {found.mismatch}", found.error)
            return blame.located(failed, request, blobs, linked, reference, tolerance, whole=True)
        return verdict(Status.SIMULATED, "it ran whole in the simulator, and not on a GPU", found.error)
    if found.mismatch:
        return verdict(Status.FAILED, f"with the plan's kernels run on the CPU, {found.mismatch}", found.error)
    blocks, kernels = sum(driver.sampled.values()), len({name for name, _ in driver.sampled})
    ran = f"{blocks} block{'s' * (blocks != 1)} of {kernels} kernel{'s' * (kernels != 1)}"
    rest = "and the CPU ran the whole plan"
    if linked.plan.has_triton_kernels:
        rest = "ran the Triton kernels whole, and the CPU ran the rest of the plan"
    return verdict(Status.SIMULATED, f"the simulator sampled {ran}, {rest}", found.error)


def work(linked: Linked, linalg: Mapping[str, str], reference: Reference) -> int:
    """Of loading the program and running every example and the trials that luck calls for, in terms of a matmul."""

    def of(launches: Sequence[Launch], sizes: Sizes) -> int:
        total = 0
        for launch in launches:
            if launch.grid:  # It runs whole either way.
                continue
            total += host_kernels.read(linalg[launch.kernel]).terms([sizes[size] for size in launch.dims])
            # A gather reads little of its table, and what a reduction reads is among its terms.
            total += _ELEMENT_WORK * sum(math.prod(sizes[size] for size in view.shape) for view in launch.writes)
        return total

    def calls(example: Example) -> int:
        is_luck = any(comparison.is_luck(example.trials, slot) for slot in range(len(example.outputs)))
        return len(example.trials) if is_luck else 1

    plan = linked.plan
    given = (
        tuple(tensor.shape for tensor in example.inputs)
        for example in reference.examples
        for _ in range(calls(example))
    )
    return of(plan.load, Sizes({})) + sum(of(plan.call, Sizes(inputs.bind(plan.signature, each))) for each in given)


def _origin(launch: Launch, table: OpTable, position: int | None) -> str:
    """The ops behind a position, or else behind the result."""
    origins = launch.origins
    at_position = origins[position - 1] if position and position <= len(origins) else ()
    ops = at_position or next(filter(None, reversed(origins)), ())
    return f"; first launched for {table[ops[0]].describe()}" if ops else ""
