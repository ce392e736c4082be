"""An exported PyTorch program becomes torch-dialect IR, with its weights as arguments and an id on every op."""

import keyword
import operator
import re
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.fx.graph import _Namespace
from torch_mlir import ir
from torch_mlir.extras.fx_importer import ContextCache, FxImporter, FxImporterHooks, create_mlir_tensor_type

from dawn_dist.errors import StageError
from dawn_dist.frontends import examples
from dawn_dist.frontends.blame import source_line
from dawn_dist.frontends.pytorch import precision, primitives, refusals, signatures
from dawn_dist.frontends.pytorch.rewrites import control, custom_ops, widening
from dawn_dist.frontends.pytorch.signatures import SignatureTypes
from dawn_dist.frontends.pytorch.sizes import data_dependent, guards, kv_caches, slices, symbols
from dawn_dist.frontends.pytorch.triton import nodes as triton_nodes
from dawn_dist.ir.mlir import modules
from dawn_dist.ir.mlir.attributes import SHAPES, layout_attributes, sizes_attribute, state_dimensions
from dawn_dist.ir.passes import handwritten
from dawn_dist.plan import shapes
from dawn_dist.plan.model import Dimension, DType, Op, OpTable, Signature, TensorSpec
from dawn_dist.plan.shapes import Size
from dawn_dist.symbolic import ranges

DTYPES = {getattr(torch, dtype.long_name): dtype for dtype in DType}
_NO_MODULE = "_empty_nn_module_stack_from_metadata_hook"
"""What export gives as the module of a node that it added itself."""
_TORCH_FOLDER = Path(torch.__file__).parent


@dataclass(frozen=True)
class ImportedGraph:
    ir: str
    signature: Signature
    ops: OpTable
    weights: tuple[torch.Tensor, ...]
    """In the signature's order."""
    dtype: DType
    """The narrowest floating type that it computes in."""


def import_graph(
    program: ExportedProgram, names: Mapping[tuple[int, int], str] | None = None, declared: SignatureTypes | None = None
) -> ImportedGraph:
    """`program` has been decomposed. The signature has its tensor inputs and outputs, flattened.

    `names` gives dynamic dimensions their names, by the place of the input in the signature and the axis.
    """
    graph, effects = program.graph, signatures.effects_of(program)
    weights, inputs = signatures.keep_tensor_arguments(program, effects)
    results = signatures.keep_tensor_results(program, inputs, effects)
    dtype = precision.narrowest(graph)
    results = signatures.convert_signature(graph, inputs, results, declared)
    signatures.store_state_as_taken(weights, inputs, effects)
    sizes = _Sizes(program, inputs, names or {}, kv_caches.lengths(inputs, results))
    with ranges.assuming(loosened := ranges.loosened(sizes.dimensions)):
        asserted = data_dependent.mark(graph, sizes.found, sizes.convert)
    # The ops go before the signature, so that a size that cannot be expressed is blamed on the op that made it.
    every = (node for each in control.with_bodies(graph) for node in each.nodes)
    nodes = [node for node in every if node.op == "call_function" and node.target is not operator.getitem]
    ops = {node: _describe(node, name, op_id, sizes) for op_id, (node, name) in enumerate(_named(nodes), start=1)}
    in_kernels = triton_nodes.number(ops)
    signature = Signature(
        weights=tuple(sizes.spec(name, node) for node, (name, _) in weights.items()),
        inputs=tuple(sizes.spec(node.name, node) for node in inputs),
        outputs=tuple(sizes.spec(f"output{slot}", node) for slot, node in enumerate(results)),
        dimensions=sizes.dimensions,
        constraints=guards.constraints(program, sizes.convert) + asserted,
        state=tuple([name for name, _ in weights.values()].index(name) for name in effects.state),
    )
    own = {node: op for node, op in ops.items() if node.graph is graph}
    with ranges.assuming(loosened):
        sliced = slices.constraints(own, signature, sizes.convert)
    signature = replace(signature, constraints=signature.constraints + sliced)
    for each in control.with_bodies(graph):
        widening.hold_as_signed(each)
    tensors = tuple(tensor for _, tensor in weights.values())
    table = OpTable((*ops.values(), *in_kernels))
    return ImportedGraph(_to_mlir(graph, signature, ops), signature, table, tensors, dtype)


class _Sizes:
    """Turns PyTorch's symbolic sizes into shape expressions with stable names."""

    def __init__(
        self,
        program: ExportedProgram,
        inputs: list[Node],
        names: Mapping[tuple[int, int], str],
        lengths: Collection[sympy.Symbol],
    ) -> None:
        """`lengths` are the symbols of KV caches, which may be 0."""
        self._named: dict[sympy.Symbol, Dimension] = {}
        self.found: dict[sympy.Symbol, Size] = {}
        """The symbols that depend on data."""
        dynamic = [
            (size.node, names.get((slot, axis), f"{node.name}_{axis}"))
            for slot, node in enumerate(inputs)
            for axis, size in enumerate(node.meta["val"].shape)
            if isinstance(size, torch.SymInt)
        ]
        # A size that is a bare symbol names it before one that is derived from it does.
        for size, name in sorted(dynamic, key=lambda entry: not entry[0].expr.is_Symbol):
            for free in size.expr.free_symbols - self._named.keys():
                bounds = program.range_constraints.get(free) or size.shape_env.var_to_range[free]
                self._named[free] = Dimension(
                    self._unused(name),
                    example=int(sympy.solve(size.expr - size.hint, free)[0]),
                    # Export writes "at least 2" for any size, since it reasons about 0 and 1 as it does about 2.
                    minimum=int(bounds.lower) if bounds.lower > 2 else int(bounds.lower == 1 or free not in lengths),
                    maximum=int(bounds.upper) if isinstance(bounds.upper, sympy.Integer) else None,
                )
        named: dict[sympy.Symbol, Size] = {free: shapes.symbol(d.name) for free, d in self._named.items()}
        self._known = ChainMap(self.found, named)

    @property
    def dimensions(self) -> tuple[Dimension, ...]:
        return tuple(self._named.values())

    def spec(self, name: str, node: Node) -> TensorSpec:
        tensor = node.meta["val"]
        if tensor.dtype not in DTYPES:
            raise StageError(f"{name} has the type {tensor.dtype}, which is none of {', '.join(DType)}")
        return TensorSpec(name, DTYPES[tensor.dtype], self.shape(tensor))

    def shape(self, tensor: torch.Tensor) -> tuple[Size, ...]:
        return tuple(self.convert(s.node.expr) if isinstance(s, torch.SymInt) else s for s in tensor.shape)

    def _unused(self, name: str) -> str:
        taken = (*keyword.kwlist, *(each.name for each in self.dimensions))
        return examples.unused(re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII), taken)

    def convert(self, size: sympy.Expr) -> Size:
        return symbols.convert(size, self._known)


def _named(nodes: Sequence[Node]) -> Iterator[tuple[Node, str]]:
    """One primitive serves every reduction, so each takes the name that export gives the op whose rule made it."""
    names, taken = _Namespace(), {node.name for node in nodes}
    for node in nodes:
        name = node.name
        if node.target is primitives.reduce and (op := node.meta.get("original_aten")):
            while name in taken:
                name = names.create_name(op.overloadpacket.__name__, None)
        yield node, name


def _describe(node: Node, name: str, op_id: int, sizes: _Sizes) -> Op:
    value = node.meta.get("val")
    tensors = [v for v in (value if isinstance(value, tuple | list) else [value]) if isinstance(v, torch.Tensor)]
    # A primitive goes by the name of the op whose rule made it.
    is_primitive = getattr(node.target, "namespace", None) == "dawn"
    target = node.meta.get("original_aten", node.target) if is_primitive else node.target
    kind = str(target) if hasattr(target, "_schema") else getattr(target, "__name__", node.name)
    paths = (path for path, _ in reversed((node.meta.get("nn_module_stack") or {}).values()))
    module = next((path for path in paths if path != _NO_MODULE), "")
    source = source_line(node.meta.get("stack_trace") or "", lambda file: Path(file).is_relative_to(_TORCH_FOLDER))
    try:
        if refusal := refusals.reason(node):
            raise StageError(refusal)
        return Op(op_id, name, kind, module, source, tuple(map(sizes.shape, tensors)), _called(node))
    except StageError as error:
        raise StageError(f"{Op(op_id, name, kind, module, source, ()).describe()}: {error}") from None


def _called(node: Node) -> str:
    """Export notes it as, for example, `("group_norm_1", "function.group_norm")`."""
    noted = node.meta.get("torch_fn")
    return str(noted[1]).partition(".")[2].partition(".")[0] if noted else ""


class _Locations(ContextCache):  # type: ignore[misc]
    """Gives each op its id as its location, and remembers the last one to say where the importer stopped."""

    def __init__(self, stock: ContextCache, ops: Mapping[Node, Op]) -> None:
        super().__init__(stock._c, py_attr_tracker=stock._py_attr_tracker)
        self.ops = ops
        self.current: Op | None = None

    def format_asm_shape(self, shape: torch.Size) -> str:
        """A size that export has fixed, as it may one that is `Dim.AUTO`, is static."""
        sizes = (symbols.expression(size) for size in shape)
        return ",".join(str(size) if size.is_Integer else "?" for size in sizes)

    def get_node_location(self, node: Node) -> ir.Location:
        # Unpacking a list of results, such as a split's, is part of the op that made the list.
        self.current = self.ops.get(node.all_input_nodes[0] if node.target is operator.getitem else node)
        return modules.op_location(self.current.id) if self.current else ir.Location.unknown()


class _InlineConstants(FxImporterHooks):  # type: ignore[misc]
    """By default a constant tensor is kept apart as a resource, which a kernel's text would not carry along."""

    def resolve_literal(self, importer: Any, literal: object, info: object = None) -> ir.Value | None:
        if not isinstance(literal, torch.Tensor) or literal.numel() < 2:
            return None
        data = literal.detach().contiguous().flatten().view(torch.uint8).numpy()
        value = ir.DenseElementsAttr.get(data, type=create_mlir_tensor_type(literal))
        kind = importer._cc.tensor_to_vtensor_type(literal)
        return ir.Operation.create("torch.vtensor.literal", [kind], attributes={"value": value}).result


def _to_mlir(graph: Graph, signature: Signature, ops: Mapping[Node, Op]) -> str:
    with modules.context() as context:
        importer = FxImporter(context=context, hooks=_InlineConstants())
        importer._graph_node_importer_cls = control.Importer
        importer._cc = locations = _Locations(importer._cc, ops)
        try:
            function = importer.import_stateless_graph(graph)
        except Exception as error:
            where = f"{locations.current.describe()} has no form in the torch dialect: " if locations.current else ""
            raise StageError(f"{where}{error}", step="import-graph") from error
        function.attributes["torch.assume_strict_symbolic_shapes"] = ir.UnitAttr.get()
        _attach_kernels(function, ops)
        if signature.dimensions or any(node.target is primitives.measure for node in ops):
            _record_shapes(function, signature, list(ops.values()))
        return modules.text(importer.module)


def _attach_kernels(function: Any, ops: Mapping[Node, Op]) -> None:
    kernels = custom_ops.kernels()
    texts = {op.id: custom_ops.kernel_text(n, kernels[n.target]) for n, op in ops.items() if n.target in kernels}
    for operation in function.entry_block.operations if texts else ():
        is_the_op = operation.operation.name.startswith(("torch.operator", "torch.aten.", "torch.prims."))
        if is_the_op and (text := texts.get(modules.line(operation.location) or 0)):
            operation.attributes[handwritten.TEXT] = ir.StringAttr.get(text)


def _record_shapes(function: Any, signature: Signature, ops: list[Op]) -> None:
    """Writes each symbolic shape beside its value, where `linalg` checks it. A type holds a static one."""
    function.arg_attrs = [layout_attributes(spec.shape) for spec in (*signature.weights, *signature.inputs)]
    state_dimensions(function, signature.dimensions, signature.constraints)
    final = {modules.line(operation.location): operation for operation in function.entry_block.operations}
    for op in ops:
        if op.id in final and any(shapes.symbols(size) for shape in op.shapes for size in shape):
            final[op.id].attributes[SHAPES] = ir.ArrayAttr.get([sizes_attribute(shape) for shape in op.shapes])
