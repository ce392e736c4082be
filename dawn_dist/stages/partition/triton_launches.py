"""The parameters of a Triton kernel, as Triton lays them out for a target."""

from collections.abc import Iterator

from dawn_dist.plan.binaries import Target
from dawn_dist.plan.launches import Parameter
from dawn_dist.plan.model import DType
from dawn_dist.plan.triton_calls import Alternative, TritonCall

_FIRST_WITH_TMA = 90


def parameters(call: TritonCall | Alternative, target: Target) -> Iterator[Parameter]:
    has_tma = target.kind == "cuda" and int(target.chip.removeprefix("sm_")) >= _FIRST_WITH_TMA
    for given in call.parameters:
        if given.shape and not has_tma:
            yield Parameter(view=given.view)
            yield from (Parameter(DType.I64, size) for size in (*given.shape, *given.strides))
            # Whether it pads with NaN, and whether it rounds to TF32.
            yield from [Parameter(DType.BOOL, 0)] * 2
        else:
            yield given
        yield from (Parameter(DType.I32, size) for size in given.shape)
        yield from (Parameter(DType.I64, stride) for stride in given.strides)
    yield Parameter(is_scratch=True)
    # A null pointer, for the memory of Triton's profiler.
    yield Parameter(DType.U64, 0)
