"""What a node is asked about itself before it is given work."""

import platform
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field

from dawn_dist.artifacts.files import StoreError
from dawn_dist.artifacts.records import Failure
from dawn_dist.artifacts.store import Store
from dawn_dist.frontends.deps.reads import Setup
from dawn_dist.plan.binaries import Target
from dawn_dist.runtime import host
from dawn_dist.scheduler.cache import code, keys
from dawn_dist.scheduler.process.isolation import Child, ProcessEnvironment
from dawn_dist.scheduler.process.limits import Limits
from dawn_dist.stages.contract import Blobs, Parts, Request
from dawn_dist.stages.pipeline import PIPELINE, Scope, Stage
from dawn_dist.targets import registry

_FRAMEWORKS = ("torch", "transformers")
_SOURCE = "Dawn's source"
_PROBE = Stage("probe", Scope.JOB, __name__, (), (), ())
_PROBE_LIMITS = Limits(seconds=60)
# A network file system can take a moment to show a new file.
_LOOKS, _PAUSE = 4, 0.5


@dataclass(frozen=True)
class Rejection:
    text: str
    is_fatal: bool = False
    """The run is set up wrongly, rather than the node."""


@dataclass(frozen=True)
class NodeRequirements:
    """What a node must meet to take a run's tasks."""

    store: str = field(repr=False)
    token: str
    """A file of the store that only this run can have written."""
    versions: Mapping[str, str]

    @staticmethod
    def of(store: str, token: str, targets: Iterable[str]) -> "NodeRequirements":
        tools = {tool for stage in PIPELINE for tool in stage.tools}
        tools.update(tool for name in targets for tool in registry.tools(registry.kind(name)))
        tools.update(keys.added_target(name) for name in targets if name not in registry.NAMES)
        versions = _versions(sorted(tools))
        # A driver can do without these. Their builds for different devices import alike.
        versions |= {name: v for name, v in _versions(_FRAMEWORKS).items() if v != keys.NOT_INSTALLED}
        return NodeRequirements(store, token, versions)

    def rejection(self) -> Rejection | None:
        """Why the machine that this is called on does not meet the requirements, if it does not."""
        if self.token in _met:
            return None
        here = _versions(set(self.versions) - {"python", _SOURCE})
        if other := [f"{name} is {here[name]}, not {v}" for name, v in self.versions.items() if here[name] != v]:
            return Rejection(f"its tools are not the driver's ({'; '.join(other)})")
        if not (rejection := self._store_rejection()):
            _met.add(self.token)
        return rejection

    def _store_rejection(self) -> Rejection | None:
        try:
            files = Store(self.store).files
            for _ in range(_LOOKS):
                if files.size(self.token) is not None:
                    return None
                time.sleep(_PAUSE)
        except StoreError as error:
            return Rejection(f"it {error}")
        if not files.local:
            return Rejection(f"it sees another store at {files.shown}; check its endpoint and credentials")
        advice = "use an object store such as s3://bucket/dawn, or a folder that every node mounts"
        return Rejection(f"it cannot see the store {files.shown}, a folder of the driver's machine; {advice}", True)


_met: set[str] = set()


@dataclass(frozen=True)
class Machine:
    architecture: str
    features: frozenset[str]
    processor: str
    threads: int
    setup: Setup | None = None
    """Left out for the driver's own machine."""

    @staticmethod
    def here(setup: Setup | None = None) -> "Machine":
        return Machine(host.architecture(), host.features(), host.processor(), host.threads(), setup)


@dataclass(frozen=True)
class Device:
    """How a machine stands to one GPU target. It has exactly one of the two."""

    hardware: str | None = None
    refusal: str | None = None


def examine(requirements: NodeRequirements) -> Machine | Rejection:
    return requirements.rejection() or Machine.here(Setup.for_another_machine())


def probe(target: Target) -> Device:
    """A broken driver can hang or crash whoever loads it, so a child asks."""
    with closing(Child(ProcessEnvironment())) as child:
        found = child.run(_PROBE, Request({}, target), Store("memory://").blobs, _PROBE_LIMITS, threading.Event())
    if isinstance(found, Failure):
        return Device(refusal=f"looking for the device failed: {found.message}")
    assert isinstance(found, dict)
    return Device(**found)


def run(request: Request, _: Blobs) -> Parts:
    """The child's side of `probe`."""
    refusal = host.why_not(request.resolved_target)
    return {"refusal": refusal} if refusal else {"hardware": host.describe_for(request.target)}


def _versions(distributions: Iterable[str]) -> dict[str, str]:
    versions = {name: keys.version(name) for name in distributions}
    versions |= {name: versions[name].partition("+")[0] for name in _FRAMEWORKS if name in versions}
    return {"python": platform.python_version(), _SOURCE: code.current().digest("", "dawn_dist")[:12], **versions}
