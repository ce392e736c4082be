"""A loaded program, which is called like a function."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, Self

from dawn_dist.plan import codec, shapes
from dawn_dist.plan.model import Digest, OpTable, Signature, StoredTensor, TensorSpec
from dawn_dist.plan.program import Linked
from dawn_dist.runtime import host, inputs, validation
from dawn_dist.runtime.conditions import Conditions
from dawn_dist.runtime.device import Call, Executable, Measuring, load
from dawn_dist.runtime.errors import ClosedError, KernelError, OutOfMemoryError
from dawn_dist.runtime.faults import LaunchFailedError
from dawn_dist.runtime.gpu import dlpack
from dawn_dist.runtime.gpu.driver import Driver
from dawn_dist.runtime.reference import read_tensors
from dawn_dist.runtime.tensors import numpy_type

REMEMBERED_SHAPES = 64


class Program:
    """Takes arrays by position or name, and returns one array, or a tuple if the model has several outputs.

    Loading reads all that it needs through `read`, which is not kept. Several threads may call one program at once.
    What a model changes of its own is kept in `state` from call to call, unless a call gives it as the last inputs.
    A GPU program runs on the GPU numbered `device`, or else the first that fits. Given a `driver`, it runs on that
    instead, and closes it in the end.
    """

    def __init__(
        self,
        linked: Linked,
        read: Callable[[Digest], bytes],
        *,
        threads: int | None = None,
        device: int | None = None,
        outputs_on_device: bool = False,
        driver: Driver | None = None,
    ) -> None:
        self.linked = linked
        allowed = host.threads(threads)
        self.threads = allowed if linked.target.kind == "cpu" else 1
        validation.check_version(linked.version)
        validation.check(linked)
        for spec in (*self.signature.inputs, *self.signature.outputs):
            numpy_type(spec.dtype)
        self._ops = read(linked.ops)
        conditions = Conditions(linked, self._ops)
        try:
            executable = load(linked, read, conditions, self.threads, driver, device, outputs_on_device)
        except LaunchFailedError as failure:
            raise failure.explain(codec.decode(self._ops, OpTable)) from None
        # Nothing here refers back to the program, so dropping it ends its threads at once, without a collection.
        prepare = partial(_prepare, self.signature, conditions, executable)
        self._call_for: Callable[[inputs.Shapes], Call] = lru_cache(REMEMBERED_SHAPES)(prepare)
        self._executable: Executable | None = executable
        self.state = _first_state(linked, read)
        self._turns: dict[int, threading.Lock] = {}
        """By process, since a fork copies a lock but not the thread that holds it."""

    @property
    def signature(self) -> Signature:
        return self.linked.plan.signature

    def __call__(self, /, *positional: object, **named: object) -> Any:
        if (kept := len(self.state)) and len(positional) + len(named) + kept <= len(self.signature.inputs):
            with self._turns.setdefault(os.getpid(), threading.Lock()):
                outputs = self._run(positional, self.state | named)
                outputs, self.state = outputs[:-kept], dict(zip(self.state, outputs[-kept:], strict=True))
        else:
            outputs = self._run(positional, named)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _run(self, positional: Sequence[object], named: Mapping[str, object]) -> Sequence[object]:
        arrays = inputs.gather(self.signature.inputs, positional, named, self._borrow)
        given = tuple([array.shape for array in arrays])
        try:
            return self._call_for(given)(arrays)
        except LaunchFailedError as failure:
            raise self._explained(failure) from None
        except (MemoryError, OverflowError) as failure:
            dimensions = inputs.describe(inputs.bind(self.signature, given))
            raise OutOfMemoryError(f"a call{dimensions and ' with '}{dimensions} is too large: {failure}") from None

    def time_launches(self, *positional: object) -> list[float]:
        """Makes a call, and returns the seconds that each of the plan's `call` launches took in it."""
        arrays = inputs.gather(self.signature.inputs, positional, {}, self._borrow)
        given = tuple(array.shape for array in arrays)
        self._call_for(given)  # Checks the sizes.
        try:
            return self._open().time_launches(validation.Sizes(inputs.bind(self.signature, given)), arrays)
        except LaunchFailedError as failure:
            raise self._explained(failure) from None

    def sizes(self, *positional: object) -> validation.Sizes:
        """Those of a call on these inputs, which is made if some depend on data."""
        arrays = inputs.gather(self.signature.inputs, positional, {}, self._borrow)
        sizes = validation.Sizes(inputs.bind(self.signature, tuple(array.shape for array in arrays)))
        if not isinstance(executable := self._open(), Measuring):
            return sizes
        try:
            return executable.measure(sizes, arrays)
        except LaunchFailedError as failure:
            raise self._explained(failure) from None

    def close(self) -> None:
        """Ends the threads and releases code and memory, once calls in progress are over. Outputs stay valid."""
        executable, self._executable, self._call_for = self._executable, None, _closed
        if executable is not None:
            executable.close()

    def _explained(self, failure: LaunchFailedError) -> KernelError:
        # Without its traceback, an error that the caller keeps does not keep the device and its threads.
        return failure.with_traceback(None).explain(codec.decode(self._ops, OpTable))

    def _borrow(self, spec: TensorSpec, value: object, place: tuple[int, int]) -> dlpack.DeviceView:
        return self._open().borrow(spec, value, place)

    def _open(self) -> Executable:
        if (executable := self._executable) is None:
            raise ClosedError("the program is closed")
        return executable

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        def listed(specs: tuple[TensorSpec, ...]) -> str:
            return ", ".join(f"{spec.name}: {'x'.join(map(str, (*spec.shape, spec.dtype)))}" for spec in specs)

        takes, gives = listed(self.signature.inputs), listed(self.signature.outputs)
        return f"<Program ({takes}) -> ({gives}) for {self.linked.target.triple} {self.linked.target.chip}>"


def _first_state(linked: Linked, read: Callable[[Digest], bytes]) -> dict[str, object]:
    signature = linked.plan.signature
    state: dict[str, object] = {}
    for slot, spec in zip(signature.state[::-1], signature.inputs[::-1], strict=False):
        stored = StoredTensor(spec.dtype, tuple(shapes.evaluate(size, {}) for size in spec.shape), linked.weights[slot])
        state = {spec.name: read_tensors([stored], read)[0]} | state
    return state


def _prepare(signature: Signature, conditions: Conditions, executable: Executable, given: inputs.Shapes) -> Call:
    sizes = validation.Sizes(inputs.bind(signature, given))
    conditions.check(sizes)
    return executable.prepare(sizes)


def _closed(_: inputs.Shapes) -> Call:
    raise ClosedError("the program is closed")
