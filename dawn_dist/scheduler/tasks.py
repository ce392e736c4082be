"""A task, which is some artifacts each to be taken through one or more stages in a row, and what can become of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from dawn_dist.artifacts import records
from dawn_dist.artifacts.records import Failure, Record
from dawn_dist.plan.model import Digest
from dawn_dist.scheduler.custom import Additions
from dawn_dist.scheduler.process.child import Unshipped
from dawn_dist.scheduler.process.isolation import ProcessEnvironment
from dawn_dist.scheduler.process.limits import Limits
from dawn_dist.stages.contract import Request
from dawn_dist.stages.pipeline import Stage


@dataclass(frozen=True)
class Forced:
    """A stage that must execute, unless one of these runs has already executed it."""

    stage: str
    runs: frozenset[str]


@dataclass(frozen=True)
class Chain:
    """`request` is for the first stage. Each of the others reads only the one before it."""

    stages: tuple[Stage, ...]
    request: Request
    hints: Mapping[str, str] = field(default_factory=dict)
    """Options that enter no key."""
    limits: Mapping[str, Limits] = field(default_factory=dict)
    """The keys are names of stages."""
    kept: Mapping[str, Record] = field(default_factory=dict)
    """An earlier run's records, by stage. They go before the cache."""
    forced: Forced | None = None
    later: Mapping[str, Additions] = field(default_factory=dict)
    """What the user adds to the stages after the first."""

    def after(self, record: Record) -> "Chain | None":
        if len(self.stages) == 1:
            return None
        inputs = {name: record.parts[name.partition(".")[2]] for name in self.stages[1].reads}
        request = self.later.get(self.stages[1].name, Additions()).added_to(Request(inputs, self.request.target))
        return replace(self, stages=self.stages[1:], request=request, hints={})

    def accepts(self, record: Record) -> bool:
        return self.forced is None or self.forced.stage != record.key.stage or record.run in self.forced.runs


@dataclass(frozen=True)
class Task:
    store: str = field(repr=False)
    run: str
    chains: tuple[Chain, ...]
    damaged: frozenset[Digest] = frozenset()
    process_environment: ProcessEnvironment = field(default_factory=ProcessEnvironment)
    hardware: str | None = None
    """What a measurement is expected to run on."""


@dataclass(frozen=True)
class Done:
    record: Record
    pin: Digest
    executed: bool
    reusable: bool = True

    @staticmethod
    def found(record: Record) -> "Done":
        return Done(record, records.identity(record), executed=False)


@dataclass(frozen=True)
class Lost:
    """The stage could not read this blob. The driver has its producer run again."""

    digest: Digest


@dataclass(frozen=True)
class TransientFailure:
    """The fault of the node or the store, and not of the stage, so another try may succeed."""

    cause: str
    node: str | None = None
    """The id of the node that it happened on."""


@dataclass(frozen=True)
class Unplaced:
    """The nodes that were chosen for a measurement are gone. The driver chooses again."""


Outcome = Done | Failure | Lost | TransientFailure | Unplaced | Unshipped
Trail = tuple[Outcome, ...]
"""One outcome for each stage of a chain, up to the first that is not `Done`."""
