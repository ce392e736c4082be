"""Puts a failure in the user's terms: which op of the model, and which line of their code."""

import traceback

from msgspec.structs import replace

from dawn_dist.artifacts.records import Failure
from dawn_dist.errors import DawnError
from dawn_dist.plan.launches import Plan
from dawn_dist.plan.model import OpTable


def of_error(stage: str, error: Exception) -> Failure:
    """For what the driver or a worker raised in its own part of a stage."""
    if isinstance(error, DawnError):
        return Failure(stage, str(error))
    output = "".join(traceback.format_exception(error))
    return Failure(stage, f"{type(error).__name__}: {error}", unexpected=True, output=output)


def in_kernel(failure: Failure, kernel: str, plan: Plan) -> Failure:
    """Turns a position in a kernel into an op id of this plan's model. Without one, the kernel's first op stands in."""
    origins = next((launch.origins for launch in (*plan.call, *plan.load) if launch.kernel == kernel), ())
    if failure.op is not None:
        origins = origins[failure.op - 1 : failure.op]
    return replace(failure, kernel=kernel, op=next((op for ops in origins for op in ops), None))


def in_model(failure: Failure, table: OpTable) -> Failure:
    if failure.op is None or not 1 <= failure.op <= len(table.ops):
        return failure
    op = table[failure.op]
    return replace(failure, op_kind=op.kind, source=op.source or None)
