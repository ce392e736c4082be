"""From what `dawn rerun` was asked to the order and the model of a run."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from dawn_dist.artifacts.records import KernelPins, Record
from dawn_dist.artifacts.runs import Job, ModelRequest, Rerun, Run, RunOptions
from dawn_dist.artifacts.store import Store
from dawn_dist.errors import UsageError, unknown
from dawn_dist.frontends.config import custom, settings
from dawn_dist.frontends.config.checks import at
from dawn_dist.plan.launches import KernelClass, Plan
from dawn_dist.plan.overrides import TILE, Override
from dawn_dist.scheduler import run_options
from dawn_dist.scheduler.rerun import edits, parent_run
from dawn_dist.stages.pipeline import PIPELINE, STAGES, Scope, Stage

_OWN_KEYS = ("tolerance", "plugin")


@dataclass(frozen=True)
class RerunRequest:
    stage: str
    order: RunOptions
    """The new run's last stage, name and limits."""
    kernel: str | None = None
    """A whole id."""
    ir: Path | None = None
    settings: Sequence[str] = ()


def make(store: Store, parent: Run, job: Job, wanted: RerunRequest) -> tuple[RunOptions, ModelRequest]:
    start = _start(parent, job, wanted)
    model = _with_settings(store, job, replace(parent.model_of(job), targets=(job.target,)), wanted)
    kernels = store.kernel_pins(job.products)
    rerun = Rerun(start.name, job.products, job.resolved, wanted.kernel)
    if wanted.ir:
        originals = _originals(store, job, kernels, start)
        rerun = replace(rerun, edits=edits.make(store, start, wanted.ir, originals, wanted.kernel))
    imported = parent_run.kept_pin(rerun, kernels, PIPELINE[0], None)
    if imported is None and not run_options.is_reachable(model):
        raise UsageError(f"the source of {job.model} cannot be reached; every stage after import reruns without it")
    before = parent.request.order
    edited = bool(wanted.ir) or (before.edited and _keeps_an_edit(store, rerun, kernels))
    order = replace(run_options.with_limits_of(before, wanted.order), sources=(), targets=(), only=(), refresh=False)
    order = replace(order, to=wanted.order.to, name=wanted.order.name, require=wanted.order.require, edited=edited)
    carries = job.status.is_success and (edited or not before.edited)
    rerun = replace(rerun, carries=carries, hub_commit=job.hub_commit)
    return order, replace(model, readable=imported is None, imported=imported, rerun=rerun)


def _start(parent: Run, job: Job, wanted: RerunRequest) -> Stage:
    if wanted.stage not in STAGES:
        raise UsageError(f"--from: {unknown('stage', wanted.stage, STAGES)}")
    start = STAGES[wanted.stage]
    if PIPELINE.index(STAGES[wanted.order.to]) < PIPELINE.index(start):
        raise UsageError(f"--to {wanted.order.to} comes before --from {start.name}")
    if wanted.kernel and start.scope is not Scope.KERNEL and not (wanted.ir and start.name == "partition"):
        raise UsageError(f"{start.name} runs for the whole model; leave out --kernel, or start from schedule")
    if "import" not in job.products.pins and (wanted.ir or start is not PIPELINE[0]):
        raise UsageError(f"{job.model} was not imported in run {parent.request.id}, so there is nothing to go on from")
    return start


def _with_settings(store: Store, job: Job, model: ModelRequest, wanted: RerunRequest) -> ModelRequest:
    for setting in wanted.settings:
        key, equals, text = setting.partition("=")
        with at(f"--set {key}" if key in _OWN_KEYS or not equals else "--set"):
            if not equals:
                raise UsageError("write KEY=VALUE, as in tile=64x64x32")
            if key == "tolerance":
                model = replace(model, tolerance=settings.tolerance(text))
            elif key == "plugin":
                files = (*model.plugins, custom.plugin(text, Path.cwd()))
                model = replace(model, plugins=tuple({file.name: file for file in files}.values()))
            elif difflib.get_close_matches(key, _OWN_KEYS):
                raise UsageError(unknown("key", key, _OWN_KEYS))
            else:
                model = replace(model, custom=(*model.custom, _override(store, job, wanted, key, text)))
    return model


def _override(store: Store, job: Job, wanted: RerunRequest, key: str, text: str) -> Override:
    made = custom.override(key, text, Path.cwd(), job.target, wanted.kernel)
    if PIPELINE.index(STAGES[made.stage]) < PIPELINE.index(STAGES[wanted.stage]) + bool(wanted.ir):
        raise UsageError(f"{key} is for {made.stage}, which this rerun does not execute")
    if key == TILE and wanted.kernel:
        kind = _plan(store, job).kernel(wanted.kernel).kind
        if kind not in (KernelClass.CONTRACTION, KernelClass.ATTENTION):
            raise UsageError(f"kernel {wanted.kernel} has no tile: it is neither a contraction nor an attention")
    return made


def _originals(store: Store, job: Job, kernels: KernelPins, stage: Stage) -> dict[str, Record]:
    if stage.scope is Scope.KERNEL:
        pins = {kernel: stages[stage.name] for kernel, stages in kernels.kernels.items() if stage.name in stages}
    else:
        pins = {stage.name: job.products.pins[stage.name]} if stage.name in job.products.pins else {}
    if not pins:
        raise UsageError(f"{job.model} has no output of {stage.name} in that run for the file to take the place of")
    originals = {name: store.pinned(pin, Record) for name, pin in pins.items()}
    if stage.name == "partition":
        return {kernel.id: originals["partition"] for kernel in _plan(store, job).kernels}
    return originals


def _plan(store: Store, job: Job) -> Plan:
    return store.part(store.pinned(job.products.pins["partition"], Record), "plan", Plan)


def _keeps_an_edit(store: Store, rerun: Rerun, kernels: KernelPins) -> bool:
    owners: dict[bool, list[str | None]] = {True: list(kernels.kernels), False: [None]}
    pins = (
        parent_run.kept_pin(rerun, kernels, stage, kernel)
        for stage in PIPELINE
        for kernel in owners[stage.scope is Scope.KERNEL]
    )
    return any(store.pinned(pin, Record).key.is_edit for pin in pins if pin)
