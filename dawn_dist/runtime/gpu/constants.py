"""Uploads the weights and runs the `load` launches, holding as little as it can at a time."""

from collections.abc import Callable, Mapping

from dawn_dist.plan.binaries import GPU_ALIGNMENT
from dawn_dist.plan.launches import Space
from dawn_dist.plan.model import Digest
from dawn_dist.plan.program import Linked
from dawn_dist.runtime import loading
from dawn_dist.runtime.gpu.launches import Launches
from dawn_dist.runtime.gpu.resources import Resources
from dawn_dist.runtime.layout import lay_out
from dawn_dist.runtime.validation import Sizes


def load(
    linked: Linked,
    read: Callable[[Digest], bytes],
    resources: Resources,
    functions: Mapping[str, object],
    *,
    together: bool,
) -> dict[int, int]:
    """The address of each weight and constant that calls read.

    A real driver rounds a large allocation up to whole pages of 2 MiB, so there they lie `together` in one. Apart,
    they let a simulator see an access beyond the end of any of them.
    """
    plan, driver, sizes = linked.plan, resources.driver, Sizes({})

    def fill(buffer: int) -> None:
        if plan.buffers[buffer].space is Space.WEIGHT and (weight := loading.weight(linked, buffer, read)).size:
            driver.upload(addresses[buffer], weight)
            driver.synchronize()  # Until then the driver holds the host's copy.

    kept = loading.kept(plan)
    if together and kept:
        offsets, nbytes = lay_out(kept.items(), GPU_ALIGNMENT)
        block = resources.allocate(nbytes)
        addresses = {buffer: block + offset for buffer, offset in offsets.items()}
    else:
        addresses = {buffer: resources.allocate(nbytes) for buffer, nbytes in kept.items()}
    for buffer in kept:
        fill(buffer)
    for launch, born, dead in loading.steps(plan):
        launches = Launches(linked, [launch], sizes)
        for buffer in born:
            addresses[buffer] = resources.allocate(sizes[plan.buffers[buffer].nbytes])
            fill(buffer)
        addresses |= {buffer: resources.allocate(nbytes) for buffer, nbytes in launches.nbytes.items()}
        launches.clear(driver, addresses)
        launches.issue(driver, functions, addresses)
        launches.finish(driver, addresses)
        for buffer in (*dead, *launches.nbytes):
            resources.free(addresses.pop(buffer))
    driver.synchronize()
    return addresses
