"""A Triton kernel's candidates, which are the other configurations of its `@triton.autotune`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod

from dawn_dist.plan import shapes
from dawn_dist.plan.launches import KernelClass, Launch, Plan
from dawn_dist.plan.model import Digest
from dawn_dist.plan.triton_calls import CONFIGURATION
from dawn_dist.plan.tuning import Uses, detached
from dawn_dist.scheduler.tasks import Chain
from dawn_dist.scheduler.tuning import attempts

_NOT_SHARED = "the launches that share the first configuration's code would not share this one's"


@dataclass(frozen=True)
class Choices:
    kernel: str
    uses: Uses
    texts: dict[str, Digest]
    """The TTIR of each configuration that can be compiled, by its name."""
    dropped: dict[str, str]

    def chain(self, first: Chain, name: str) -> Chain:
        inputs = {**first.request.inputs, CONFIGURATION: self.texts[name]}
        return attempts.with_tile(replace(first, request=replace(first.request, inputs=inputs)), name)


def choices(plan: Plan, artifacts: Mapping[str, Digest]) -> dict[str, Choices]:
    """For each Triton kernel that calls use. `artifacts` has the parts of `partition`, named as a stage's inputs."""
    found = {}
    for kernel in (kernel.id for kernel in plan.kernels if kernel.kind is KernelClass.TRITON):
        called = sorted((launch for launch in plan.call if launch.kernel == kernel), key=_elements, reverse=True)
        # Launches at load would run the winner too, so they are checked.
        launches = [*called, *(launch for launch in plan.load if launch.kernel == kernel)]
        listed = [{each.name: each for each in launch.configurations} for launch in launches]
        texts, dropped = {}, {}
        for name in dict.fromkeys(name for each in listed for name in each):
            every = [each[name] for each in listed if name in each]
            if cause := next((each.dropped for each in every if each.dropped), None):
                dropped[name] = cause
            elif len(every) < len(launches) or len({each.text for each in every}) > 1:
                dropped[name] = _NOT_SHARED
            else:
                texts[name] = artifacts[f"partition.configuration/{every[0].text}"]
        if called:
            found[kernel] = Choices(kernel, Uses(tuple(dict.fromkeys(map(detached, launches)))), texts, dropped)
    return found


def _elements(launch: Launch) -> int:
    return sum(prod(shapes.evaluate(size, {}) for size in view.shape) for view in (*launch.reads, *launch.writes))
