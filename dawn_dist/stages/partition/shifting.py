"""Dimensions that may be 0.

All reasoning about indices takes a symbol to be at least 1. So while kernels are made, such a dimension `n` is written
as `n_plus_1 - 1`, and the finished plan has `n + 1` in the place of `n_plus_1`. A kernel's own symbols are never 0.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from torch_mlir import ir

from dawn_dist.ir.mlir import modules
from dawn_dist.ir.mlir.attributes import CONSTRAINTS, DIMENSIONS, SHAPE, read_sizes, sizes_attribute
from dawn_dist.plan import shapes
from dawn_dist.plan.launches import Plan
from dawn_dist.plan.model import Dimension, Signature
from dawn_dist.plan.shapes import Size, symbol

T = TypeVar("T")


class Shift:
    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._names: dict[str, str] = {}
        taken = {dimension.name for dimension in signature.dimensions}
        for name in (dimension.name for dimension in signature.dimensions if dimension.minimum == 0):
            self._names[name] = f"{name}_plus_1"
            while self._names[name] in taken:
                self._names[name] += "_"

    def apply(self, module: ir.Module) -> Signature:
        """Rewrites the sizes that the model's function states, and gives the signature that goes with it."""
        if not self._names:
            return self._signature
        values = {old: symbol(new) - 1 for old, new in self._names.items()}
        function = modules.main_function(module)

        def shifted(sizes: ir.StringAttr) -> ir.StringAttr:
            return sizes_attribute(_substituted(read_sizes(sizes), values))

        def of_argument(stated: ir.DictAttr) -> ir.DictAttr:
            return ir.DictAttr.get({e.name: shifted(e.attr) if e.name == SHAPE else e.attr for e in stated})

        function.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(of_argument, function.attributes["arg_attrs"])))
        if CONSTRAINTS in function.attributes:
            function.attributes[CONSTRAINTS] = shifted(function.attributes[CONSTRAINTS])
        stated = {entry.name: entry.attr for entry in function.attributes[DIMENSIONS]}
        for old, new in self._names.items():
            stated[new] = sizes_attribute(size + 1 for size in read_sizes(stated.pop(old)))
        function.attributes[DIMENSIONS] = ir.DictAttr.get(stated)
        dimensions = tuple(map(self._dimension, self._signature.dimensions))
        return dataclasses.replace(_substituted(self._signature, values), dimensions=dimensions)

    def undo(self, plan: Plan) -> Plan:
        if not self._names:
            return plan
        values = {new: symbol(old) + 1 for old, new in self._names.items()}
        return dataclasses.replace(_substituted(plan, values), signature=self._signature)

    def _dimension(self, given: Dimension) -> Dimension:
        if given.name not in self._names:
            return given
        return Dimension(self._names[given.name], given.example + 1, 1, given.maximum and given.maximum + 1)


def _substituted(record: T, values: Mapping[str, Size]) -> T:
    """With every size in it changed, at any depth."""
    changed: Any = record
    if isinstance(record, shapes.Expr):
        changed = shapes.substitute(record, values)
    elif isinstance(record, tuple):
        changed = tuple(_substituted(item, values) for item in record)
    elif dataclasses.is_dataclass(record):
        changed = dataclasses.replace(changed, **{name: _substituted(v, values) for name, v in vars(record).items()})
    result: T = changed
    return result
