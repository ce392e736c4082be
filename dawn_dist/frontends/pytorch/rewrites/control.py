"""`torch.cond` and `torch.while_loop` become ops with regions, which upstream lowers to `scf`."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch_mlir import ir
from torch_mlir.extras.fx_importer import GraphNodeImporter

from dawn_dist.errors import StageError
from dawn_dist.ir.mlir.builder import create, integer_attribute

_BOXED = {"!torch.int": torch.int64, "!torch.float": torch.float64}


def bodies(graph: Graph) -> Iterator[Graph]:
    """Of its branches and loops, at any depth."""
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(_attribute(node), GraphModule):
            yield _attribute(node).graph
            yield from bodies(_attribute(node).graph)


def with_bodies(graph: Graph) -> tuple[Graph, ...]:
    return graph, *bodies(graph)


def _attribute(node: Any) -> Any:
    return operator.attrgetter(node.target)(node.graph.owning_module)


class Importer(GraphNodeImporter):  # type: ignore[misc]
    """Upstream's has no `cond`, and makes a loop's body a function."""

    def _import_argument(self, loc: ir.Location, arg: Any, expected_jit_type: Any = None) -> ir.Value:
        """Upstream's boxes only a constant where an op takes a tensor, and not a size, as in `x.shape[0] - x`."""
        value = super()._import_argument(loc, arg, expected_jit_type)
        if isinstance(expected_jit_type, torch.TensorType) and (element := _BOXED.get(str(value.type))):
            with loc:
                kind = self._cc.get_vtensor_type(torch.Size(), element)
                return create("torch.prim.NumToTensor.Scalar", [value], [kind]).result
        return value

    def _import_scalar_as_tensor(self, loc: ir.Location, arg: Any) -> ir.Value:
        """The torch dialect cannot box a bool. The op's result type is already known, so an integer does as well."""
        return super()._import_scalar_as_tensor(loc, int(arg) if isinstance(arg, bool) else arg)

    def _import_hop_cond(self, loc: ir.Location, node: Any, _hop: object) -> None:
        condition, *branches, operands = node.args
        given, kinds = self._values(loc, operands), self._result_types(node)
        with loc:
            op = create("torch.prim.If", [_truth(self._import_argument(loc, condition))], kinds, regions=2)
            for region, branch in zip(op.regions, branches, strict=True):
                with ir.InsertionPoint(region.blocks.append()):
                    create("torch.prim.If.yield", self._inlined(loc, branch, given))
        self._bind(node, op)

    def _import_hop_while_loop(self, loc: ir.Location, node: Any, _hop: object) -> None:
        condition, body, carried, others = node.args
        if not all(isinstance(value, torch.Tensor) for value in node.meta["val"]):
            raise StageError("it carries a number; carry a tensor instead")
        start, fixed, kinds = self._values(loc, carried), self._values(loc, others), self._result_types(node)
        with loc:
            endless = create("torch.constant.int", [], [self._cc.torch_int_type], value=integer_attribute(2**63 - 1))
            (goes_on,) = self._inlined(loc, condition, [*start, *fixed])
            op = create("torch.prim.Loop", [endless.result, _truth(goes_on), *start], kinds, regions=1)
            block = op.regions[0].blocks.append(self._cc.torch_int_type, *kinds)
            with ir.InsertionPoint(block):
                updated = self._inlined(loc, body, [*block.arguments[1:], *fixed])
                (goes_on,) = self._inlined(loc, condition, [*updated, *fixed])
                create("torch.prim.Loop.condition", [_truth(goes_on), *updated])
        self._bind(node, op)

    def _values(self, loc: ir.Location, arguments: Sequence[Any]) -> list[ir.Value]:
        return [self._import_argument(loc, argument) for argument in arguments]

    def _result_types(self, node: Node) -> list[ir.Type]:
        return [self._cc.value_info_to_type(value) for value in node.meta["val"]]

    def _inlined(self, loc: ir.Location, body: Node, given: Sequence[ir.Value]) -> list[ir.Value]:
        graph = _attribute(body).graph
        inner = Importer(self.fx_importer, self._c, self._cc, ir.InsertionPoint.current.block)
        for placeholder, value in zip(graph.find_nodes(op="placeholder"), given, strict=True):
            inner.bind_node_value(placeholder, value)
        inner.import_nodes(graph.nodes, skip_placeholders_outputs=True)
        (results,) = graph.output_node().args
        return inner._values(loc, results if isinstance(results, list | tuple) else [results])

    def _bind(self, node: Node, op: ir.Operation) -> None:
        self._multi_result_nodes.add(node)
        for number, result in enumerate(op.results):
            self.bind_node_value(node, result, number)


def _truth(value: ir.Value) -> ir.Value:
    kind = ir.Type.parse("!torch.bool")
    return value if value.type == kind else create("torch.aten.Bool.Tensor", [value], [kind]).result
