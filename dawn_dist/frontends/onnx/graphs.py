"""A model after its functions are expanded and its shape arithmetic is done."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from onnx import NodeProto, TensorProto

from dawn_dist.frontends.imported import dtype_of
from dawn_dist.lowerings.onnx import dialect
from dawn_dist.plan import shapes
from dawn_dist.plan.model import DType
from dawn_dist.plan.shapes import Size
from dawn_dist.runtime.tensors import Array

MOST_INLINE = 64
"""A constant of more elements is a weight, and arithmetic that makes one is left to the program's load."""


@dataclass(frozen=True)
class NodeOrigin:
    """Where a node is in the user's model."""

    name: str
    scope: str
    source: str


@dataclass(eq=False)
class OnnxValue:
    """A constant of the code if it is `known`, a `weight`, the result of an `operation`, or else an argument."""

    name: str
    shape: tuple[Size, ...]
    dtype: DType
    known: Array | None = None
    weight: TensorProto | None = None
    operation: Operation | None = None
    ratios: Array | None = None
    """What an operation makes, if those are floats that follow from sizes. A shape may yet be made of them."""

    @property
    def elements(self) -> Array | None:
        return self.ratios if self.known is None else self.known

    @property
    def is_small(self) -> bool:
        return isinstance(count := shapes.product(self.shape), int) and count <= MOST_INLINE


@dataclass(eq=False)
class Operation:
    origin: NodeOrigin
    op: str
    version: int
    operands: list[OnnxValue | None]
    attributes: dict[str, Any]
    bodies: dict[str, OnnxGraph] = field(default_factory=dict)
    results: list[OnnxValue] = field(default_factory=list)
    node: NodeProto | None = None


@dataclass(eq=False)
class OnnxGraph:
    arguments: list[OnnxValue]
    operations: list[Operation] = field(default_factory=list)
    results: list[OnnxValue] = field(default_factory=list)

    def walk(self) -> Iterator[Operation]:
        for operation in self.operations:
            yield operation
            for body in operation.bodies.values():
                yield from body.walk()

    def used(self) -> list[OnnxValue]:
        """What the results need. A size that depends on data may be all that is used of the op that measures it."""
        measuring = (each for each in self.operations if dialect.MEASURES in each.attributes)
        return ancestors([*(result for each in measuring for result in each.results), *self.results])

    def prune(self) -> None:
        """An operation with no results is a check, and stays."""
        live = {value.operation for value in self.used()}
        for graph in (self, *(body for operation in self.walk() for body in operation.bodies.values())):
            graph.operations = [
                operation for operation in graph.operations if operation in live or not operation.results
            ]


def constant(name: str, array: Array, dtype: DType | None = None) -> OnnxValue:
    return OnnxValue(name, array.shape, dtype or dtype_of(array), known=array)


def ancestors(values: Iterable[OnnxValue]) -> list[OnnxValue]:
    """These values, and all that they are computed from."""
    seen: dict[OnnxValue, None] = {}
    pending = list(values)
    while pending:
        if (value := pending.pop()) not in seen:
            seen[value] = None
            if operation := value.operation:
                pending += filter(None, operation.operands)
                pending += (result for body in operation.bodies.values() for result in body.results)
    return list(seen)
