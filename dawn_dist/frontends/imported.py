"""What every front end makes of a model."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from dawn_dist.errors import StageError
from dawn_dist.plan import limits
from dawn_dist.plan.model import Digest, DType, OpTable, Reference, Signature, StoredTensor, Weights
from dawn_dist.runtime.tensors import Array

Put: TypeAlias = Callable[[memoryview], Digest]


@dataclass(frozen=True)
class Imported:
    ir: str
    signature: Signature
    ops: OpTable
    weights: Weights
    reference: Reference

    def check_limits(self) -> None:
        if excess := limits.size_excess(len(self.ir), limits.IR_BYTES):
            raise StageError(f"the model's IR, without its weights, {excess}; compile the model in parts")
        for spec in (*self.signature.weights, *self.signature.inputs):
            if excess := limits.tensor_excess(spec.shape):
                raise StageError(f"{spec.name} {excess}")
        for op in self.ops.ops:
            for excess in filter(None, map(limits.tensor_excess, op.shapes)):
                raise StageError(f"the result of {op.describe()} {excess}")


def dtype_of(array: Array | np.generic) -> DType:
    if (found := next((dtype for dtype in DType if dtype.long_name == array.dtype.name), None)) is None:
        raise StageError(f"a tensor has the type {array.dtype}, which is none of {', '.join(DType)}")
    return found


def stored(array: Array | np.generic, put: Put) -> StoredTensor:
    """A row-major array is not copied."""
    dtype, dense = dtype_of(array), np.asarray(array, array.dtype.newbyteorder("="), order="C")
    return StoredTensor(dtype, dense.shape, put(dense.reshape(-1).view(np.uint8).data))


@contextmanager
def storing(weights: Iterable[Array], put: Put) -> Iterator[tuple[Future[Weights], Put]]:
    """Stores the weights on another thread. Until that is done, only the `Put` that it gives may be used."""
    turn = threading.Lock()

    def in_turn(data: memoryview) -> Digest:
        with turn:
            return put(data)

    with ThreadPoolExecutor(1) as thread:
        done = thread.submit(lambda: Weights(tuple(stored(array, in_turn).blob for array in weights)))
        try:
            yield done, in_turn
        finally:
            done.result()  # A bad weight is the cause of whatever else failed meanwhile.
