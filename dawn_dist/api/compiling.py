"""`dawn_dist.compile`: one job through the same graph as a zoo, without Ray."""

import dataclasses
import os
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from dawn_dist.artifacts.records import Failure, Record, Status
from dawn_dist.artifacts.runs import ModelRequest, RunOptions
from dawn_dist.artifacts.store import Store
from dawn_dist.errors import CompileError, StageError, UsageError
from dawn_dist.frontends.sources import Source
from dawn_dist.plan.program import Linked
from dawn_dist.runtime import host
from dawn_dist.runtime.program import Program
from dawn_dist.scheduler import driver, run_options
from dawn_dist.scheduler.cache import code, keys
from dawn_dist.scheduler.executors import InProcess
from dawn_dist.scheduler.process.worker import Ledger
from dawn_dist.stages import import_
from dawn_dist.stages.contract import Request
from dawn_dist.stages.pipeline import STAGES
from dawn_dist.targets import registry


def compile_one(
    model: Any,
    example_inputs: Any,
    target: str,
    store: str | os.PathLike[str] | None,
    dynamic_shapes: Any,
    verify: bool,
    tune: bool = False,
) -> Program:
    is_path = isinstance(model, str | os.PathLike)
    if is_path and dynamic_shapes is not None:
        raise UsageError("a source's dynamic sizes are set in a zoo file")
    sources = (os.fspath(model),) if is_path else ()
    target = registry.check(str(target))
    resolved = registry.resolve(target, host.architecture(), host.features())
    # A program that can be neither returned nor kept is not worth minutes in the simulator.
    useful = store is not None or host.why_not(resolved) is None
    options = run_options.make(sources, targets=(target,), to="verify" if verify and useful else "link", tune=tune)
    models = run_options.read(options) if is_path else ()
    if len(models) > 1:
        raise UsageError(f"{model} has {len(models)} models, and this call compiles one; use `dawn compile`")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dawn-")))
        if is_path and example_inputs is not None:
            models = (_with_examples(models[0], example_inputs, folder / "examples.npz"),)
        opened = Store.create(os.fspath(folder / "store" if store is None else store), is_private=store is None)
        stack.enter_context(opened.leases.held())
        return _program(opened, options, models or (_live(opened, model, example_inputs, dynamic_shapes, target),))


def _with_examples(model: ModelRequest, example_inputs: object, file: Path) -> ModelRequest:
    """The import runs in another process, which reads them from a file."""
    if not isinstance(example_inputs, Mapping):
        listed = example_inputs if isinstance(example_inputs, tuple | list) else [example_inputs]
        example_inputs = {f"arr_{number}": value for number, value in enumerate(listed)}
    arrays: dict[str, Any] = {name: np.asarray(value) for name, value in example_inputs.items()}
    if any(array.dtype.kind not in "biuf" for array in arrays.values()):
        raise UsageError('the example inputs of a source are arrays of numbers, as in (array,) or {"x": array}')
    np.savez(file, **arrays)
    source = dataclasses.replace(Source.from_options(model.options), inputs=(), examples=str(file))
    return replace(model, options=source.to_options())


def _live(store: Store, model: Any, example_inputs: Any, dynamic_shapes: Any, target: str) -> ModelRequest:
    """The record is pinned but never indexed: nothing could tell whether a live module has changed."""
    store.blobs.begin_run()
    ledger = Ledger(store.blobs)
    try:
        parts = import_.import_live(model, example_inputs, dynamic_shapes, ledger)
    except StageError as error:
        raise _error(Failure("import", str(error), error.step)) from error
    record = ledger.record(keys.key(STAGES["import"], Request({}), code.current()), parts)
    return ModelRequest(
        getattr(model, "__name__", type(model).__name__), {}, (target,), imported=store.pin(record), readable=False
    )


def _program(store: Store, options: RunOptions, models: tuple[ModelRequest, ...]) -> Program:
    (job,) = driver.drive(store, options, models, InProcess()).snapshot.jobs
    if job.failure:
        raise _error(job.failure)
    if job.status is Status.BLOCKED:
        raise CompileError(f"{job.stage} is blocked: {job.reason}", stage=job.stage)
    linked = store.part(store.pinned(job.products.pins["link"], Record), "program", Linked)
    if refusal := host.why_not(linked.target):
        raise CompileError(
            f"it compiled, but cannot run here: {refusal}; with `store` given, `dawn export` can write it"
        )
    return Program(linked, store.blobs.get)


def _error(failure: Failure) -> CompileError:
    error = CompileError(f"{failure.stage} failed: {failure.describe()}", stage=failure.stage)
    if failure.output:
        error.add_note(f"The stage printed:\n{failure.output.rstrip()}")
    return error
