"""Writes a graph in the ONNX dialect, with its weights as arguments and an id on every op."""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from torch_mlir import ir

from dawn_dist.frontends.onnx.graphs import OnnxGraph, OnnxValue, Operation
from dawn_dist.ir.mlir import modules
from dawn_dist.ir.mlir.attributes import SHAPES, layout_attributes, sizes_attribute, state_dimensions
from dawn_dist.ir.mlir.builder import create
from dawn_dist.lowerings import dialects
from dawn_dist.lowerings.onnx import dialect
from dawn_dist.lowerings.ops import sizes
from dawn_dist.plan.model import Dimension


def write(
    graph: OnnxGraph, weights: Sequence[OnnxValue], ids: Mapping[Operation, int], dimensions: Sequence[Dimension]
) -> str:
    module, arguments = ir.Module.create(), [*weights, *graph.arguments]
    module.operation.attributes[dialects.ATTRIBUTE] = ir.StringAttr.get("onnx")
    kind = ir.TypeAttr.get(ir.FunctionType.get(_types(arguments), _types(graph.results)))
    with ir.InsertionPoint(module.body):
        function = create("func.func", regions=1, sym_name=ir.StringAttr.get("main"), function_type=kind)
    if dimensions:
        function.attributes["arg_attrs"] = ir.ArrayAttr.get([layout_attributes(each.shape) for each in arguments])
        state_dimensions(function, dimensions)
        function.attributes[dialect.LEAST] = ir.DictAttr.get(
            {d.name: dialect.write_attribute(d.minimum) for d in dimensions}
        )
    _Writer(ids, {}).block(function.regions[0], arguments, graph, "func.return")
    return modules.text(module)


def _types(values: Sequence[OnnxValue]) -> list[ir.Type]:
    return [dialect.write_type(value.shape, value.dtype) for value in values]


def _node(
    op: str, operands: Sequence[ir.Value], results: Sequence[OnnxValue], given: Mapping[str, Any], regions: int = 0
) -> Any:
    attributes = {dialect.ATTRIBUTE_PREFIX + name: dialect.write_attribute(value) for name, value in given.items()}
    attributes["name"] = ir.StringAttr.get(dialect.OP_PREFIX + op)
    if not all(sizes.are_static(*result.shape) for result in results):
        attributes[SHAPES] = ir.ArrayAttr.get([sizes_attribute(result.shape) for result in results])
    return ir.Operation.create(dialect.OPERATOR, _types(results), list(operands), attributes, regions=regions)


class _Writer:
    def __init__(self, ids: Mapping[Operation, int], values: MutableMapping[OnnxValue | None, ir.Value]) -> None:
        self.ids = ids
        self.values = values

    def block(self, region: ir.Region, arguments: Sequence[OnnxValue], graph: OnnxGraph, terminator: str) -> None:
        block = region.blocks.append(*_types(arguments))
        self.values.update(zip(arguments, block.arguments, strict=True))
        with ir.InsertionPoint(block):
            for operation in graph.operations:
                with modules.op_location(self.ids[operation]):
                    self.operation(operation)
            create(terminator, list(map(self.value, graph.results)))

    def operation(self, operation: Operation) -> None:
        operands = list(map(self.value, operation.operands))
        op = _node(operation.op, operands, operation.results, operation.attributes, len(operation.bodies))
        op.attributes[dialect.VERSION] = dialect.write_attribute(operation.version)
        if operation.bodies:
            op.attributes[dialect.BODIES] = dialect.write_attribute(list(operation.bodies))
        for region, body in zip(op.regions, operation.bodies.values(), strict=True):
            _Writer(self.ids, ChainMap({}, self.values)).block(region, body.arguments, body, dialect.TERMINATOR)
        self.values.update(zip(operation.results, op.results, strict=True))

    def value(self, value: OnnxValue | None) -> ir.Value:
        """A constant is written before its first use, as part of the op that uses it."""
        if value is None and value not in self.values:
            self.values[value] = create(dialect.NONE, [], [ir.Type.parse("!torch.none")]).result
        elif value is not None and value.known is not None and value not in self.values:
            self.values[value] = _node(
                dialect.CONSTANT, [], [value], {dialect.VALUE: value.known.ravel().tolist()}
            ).result
        return self.values[value]
