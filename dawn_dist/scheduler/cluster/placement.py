"""Which nodes run a target's programs, and what a task reserves there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dawn_dist.errors import UsageError
from dawn_dist.plan.binaries import Target
from dawn_dist.runtime import host
from dawn_dist.scheduler.cluster.node_probe import Device, Machine
from dawn_dist.targets import registry
from dawn_dist.targets.cpu import chips

ACCELERATOR = "ray.io/accelerator-type"
NAME = "dawn/name"
CPU = "dawn/cpu"

_ACCELERATORS = {
    "sm_80": ("A100", "A100-40G", "A100-80G", "A10G", "L4", "L40S"),
    "sm_90": ("H100", "H200", "H20", "GH200"),
    "gfx90a": ("AMD-Instinct-MI250X-MI250", "AMD-Instinct-MI250X", "AMD-Instinct-MI210"),
    "gfx942": ("AMD-Instinct-MI300X-OAM", "AMD-Instinct-MI300X-HF", "AMD-Instinct-MI300A", "AMD-Instinct-MI325X-OAM"),
}
"""Ray's names for the devices that run each chip's code."""


@dataclass(frozen=True)
class Node:
    """As Ray lists it. Its labels are claims: only a probe says what it can run."""

    id: str
    name: str
    cpus: int
    gpus: int
    memory: int
    labels: Mapping[str, str]


@dataclass(frozen=True)
class Needs:
    cpus: int = 1
    gpus: int = 0
    memory: int = 0
    nodes: frozenset[str] = frozenset()
    """The ids of those that it may run on. Empty for any."""
    shunned: frozenset[str] = frozenset()
    """Those on which it has already had a transient failure. It goes there again only if there is no other."""
    labels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Site:
    """Where a target's programs are run. All its nodes are alike, so a task takes whichever is free first."""

    hardware: str | None
    """None if nothing can run them."""
    needs: Needs = field(default_factory=Needs)
    threads: int | None = None
    reason: str | None = None
    """Why there is no real device."""

    @property
    def hints(self) -> dict[str, str]:
        """For the stage. A simulation must not take a device that it happens to find, which it has not reserved."""
        if self.hardware == host.SIMULATOR:
            return {"device": "simulator"}
        return {"threads": str(self.threads)} if self.threads else {}


def resolve(name: str, machines: Sequence[Machine]) -> Target:
    """Plain `cpu` means what all the workers have in common."""
    architectures = sorted({machine.architecture for machine in machines})
    if name == "cpu" and len(architectures) > 1:
        raise UsageError(f"the workers are {' and '.join(architectures)}, so 'cpu' is ambiguous; name a target")
    return registry.resolve(name, architectures[0], frozenset.intersection(*(machine.features for machine in machines)))


def here(target: Target) -> Site:
    threads = host.threads()
    if refusal := host.why_not(target):
        return Site(None, reason=refusal) if target.kind == "cpu" else Site(host.SIMULATOR)
    return Site(host.describe_for(target), Needs(cpus=threads), threads if target.kind == "cpu" else None)


def among_cpus(target: Target, machines: Sequence[tuple[Node, Machine]]) -> Site:
    """The hardware is in `verify`'s key, so every run on one cluster must make the same choice."""
    architecture = target.triple.partition("-")[0]
    able: dict[tuple[bool, int, str], set[str]] = {}
    for node, machine in machines:
        if node.cpus and machine.architecture == architecture and machine.features.issuperset(target.features):
            # A node without GPUs goes first, since reserving its cores keeps no device idle.
            rank = (node.gpus > 0, -min(node.cpus, machine.threads), machine.processor)
            able.setdefault(rank, set()).add(node.id)
    if not able:
        return Site(None, reason=f"no node of the cluster has a CPU that runs {architecture} code for {target.chip}")
    best = min(able)
    threads, processor = -best[1], best[2]
    return Site(host.describe(threads, processor), Needs(cpus=threads, nodes=frozenset(able[best])), threads)


def among_gpus(target: Target, devices: Sequence[tuple[Node, Device]]) -> Site:
    able = [(device.hardware, node) for node, device in devices if device.hardware]
    if not able:
        claims = [
            f"{node.name} is labelled {node.labels[ACCELERATOR]}, but says: {device.refusal}"
            for node, device in sorted(devices, key=lambda pair: pair[0].name)
            if claims_to_run(node, target)
        ]
        detail = f" ({claims[0]})" if claims else ""
        return Site(host.SIMULATOR, reason=f"no node of the cluster has a working {target.chip}{detail}")
    best = min(hardware for hardware, _ in able)
    nodes = [node for hardware, node in able if hardware == best]
    cpus = min(1, *(node.cpus for node in nodes))
    return Site(best, Needs(cpus=cpus, gpus=1, nodes=frozenset(node.id for node in nodes)))


def claims_to_run(node: Node, target: Target) -> bool:
    return all(node.labels.get(label) in values for label, values in summons(target).labels.items())


def summons(target: Target) -> Needs:
    """What to ask for so that an autoscaler adds a node for `target`."""
    if target.kind != "cpu":
        return Needs(cpus=0, gpus=1, labels={ACCELERATOR: _ACCELERATORS.get(target.chip, (target.chip,))})
    names = (
        name
        for name, chip in chips.CHIPS.items()
        if chip.target.triple == target.triple and set(target.features) <= set(chip.target.features)
    )
    return Needs(labels={CPU: tuple(names)})
