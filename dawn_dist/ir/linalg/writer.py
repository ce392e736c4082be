"""Writes a kernel as a function of Linalg on tensors: the inverse of `nests.read_kernel`.

The function takes a tensor for each view that it reads and then its dimensions, and returns what it writes. It
holds no name, and an op's location is its position, so equal kernels have equal text.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch_mlir import ir

from dawn_dist.ir.graph import expressions
from dawn_dist.ir.graph.expressions import CHECK, Apply, Load, Number, Reduce, Scalar, Score, Tensor
from dawn_dist.ir.graph.tensors import Memory, Padded
from dawn_dist.ir.linalg.nests import Nest
from dawn_dist.ir.linalg.reader import dimension_name
from dawn_dist.ir.mlir import builder, calls, modules
from dawn_dist.ir.mlir.attributes import layout_attributes
from dawn_dist.ir.mlir.builder import Value, create, segments
from dawn_dist.ir.mlir.evaluation import emit_apply, emit_number
from dawn_dist.plan import shapes
from dawn_dist.plan.binaries import ENTRY
from dawn_dist.plan.shapes import Call, Size, symbol
from dawn_dist.symbolic import indexing


@dataclass(frozen=True)
class KernelSignature:
    """What a kernel reads and writes, over its own dimensions."""

    reads: tuple[Memory, ...]
    writes: tuple[Memory, ...]
    dimensions: int
    alignments: tuple[int | None, ...]
    """For each read and then each write, as `attributes.ALIGNMENT` has it."""


@dataclass(frozen=True)
class _Function:
    module: ir.Module
    arguments: Sequence[ir.Value]
    dimensions: Mapping[str, Value]


def tensor_type(shape: Sequence[Size], element: str) -> ir.Type:
    return ir.RankedTensorType.get(builder.static_sizes(shape), builder.type_of(element))


@contextmanager
def _function(signature: KernelSignature) -> Iterator[_Function]:
    module = ir.Module.create(ir.Location.unknown())
    dimensions = [ir.IndexType.get()] * signature.dimensions
    reads, writes = ([tensor_type(m.shape, m.element) for m in side] for side in (signature.reads, signature.writes))
    views = zip(signature.reads + signature.writes, signature.alignments, strict=True)
    layouts = [layout_attributes(view.shape, view.strides, alignment) for view, alignment in views]
    arguments = ir.ArrayAttr.get(layouts[: len(reads)] + [ir.DictAttr.get({})] * signature.dimensions)
    results = ir.ArrayAttr.get(layouts[len(reads) :])
    with ir.InsertionPoint(module.body):
        function = builder.function(ENTRY, reads + dimensions, writes, arg_attrs=arguments, res_attrs=results)
    block = function.regions[0].blocks.append(*reads, *dimensions)
    sizes = {dimension_name(n): Value.of(size) for n, size in enumerate(block.arguments[len(reads) :])}
    with ir.InsertionPoint(block), modules.position_location(1):
        yield _Function(module, list(block.arguments[: len(reads)]), sizes)
    module.operation.verify()


def write_nest(nest: Nest, signature: KernelSignature) -> str:
    """The position of a node is its place in `expressions.walk`."""
    with _function(signature) as function:
        create("func.return", [_NestWriter(nest, function).tensor(nest.value, nest.loops)])
    return modules.text(function.module)


def write_attention(
    scale: float | None,
    causal: bool,
    masking: calls.Masking,
    signature: KernelSignature,
    fused: Sequence[Nest] = (),
    has_blocks: bool = False,
) -> str:
    """`fused` are the masks and then the modifier, if there is one. Otherwise each read is an operand of the call.

    The call has the first position, and the nodes of `fused` have those after it.
    """
    with _function(signature) as function:
        declarations, operands = calls.Declarations(function.module), list(function.arguments)
        attributes = calls.attention_attributes(scale, causal) | masking.attributes()
        if fused:
            element, shape = fused[-1].value.element, list(fused[-1].loops.values())
            scores = declarations.call(calls.SCORES, operands[:2], [tensor_type(shape, element)]).result
            made, first = [], 2
            for nest in fused:
                writer = _NestWriter(nest, function, first, scores)
                made.append(writer.tensor(nest.value, nest.loops))
                first += len(writer.locations)
            operands[3 : len(operands) - has_blocks] = made
            attributes[calls.MODIFIED] = ir.UnitAttr.get()
        if has_blocks:
            attributes[calls.BLOCKS] = ir.UnitAttr.get()
        results = [tensor_type(written.shape, written.element) for written in signature.writes]
        create("func.return", declarations.call(calls.ATTENTION, operands, results, attributes).results)
    return modules.text(function.module)


def opaque_origins(operation: ir.Operation) -> list[tuple[int, ...]]:
    """By position: those of the op itself, and then those of the ops in its branches and loops."""
    inner = (modules.lines(op.location) for op in modules.find(operation, bool))
    return list(dict.fromkeys([modules.lines(operation.location), *filter(None, inner)]))


def write_opaque(
    operation: ir.Operation, captures: Mapping[ir.Value, Tensor | Number], signature: KernelSignature
) -> str:
    """A copy of one op of the model. The tensors among `captures` are the kernel's reads, in order."""
    with _function(signature) as function:
        arguments, values = iter(function.arguments), {}
        for value, capture in captures.items():
            if isinstance(capture, Number):
                values[value] = emit_number(capture, function.dimensions, {}).raw
            elif isinstance(value.type, ir.ShapedType):
                values[value] = builder.tensor_cast(next(arguments), value.type)
            else:
                values[value] = create("tensor.extract", [next(arguments)], [value.type]).result
        own = modules.find(operation, bool)
        positions = {origins: position for position, origins in enumerate(opaque_origins(operation), 1)}

        def copied(op: ir.Operation) -> ir.Operation:
            copy = op.clone().operation
            modules.relocate(copy, ir.Location.current)
            for inner, original in zip(modules.find(copy, bool), modules.find(op, bool), strict=True):
                inner.location = modules.position_location(positions.get(modules.lines(original.location), 1))
                for place, operand in enumerate(inner.operands):
                    inner.operands[place] = values.get(operand, operand)
            return copy

        for value in modules.used_by(operation):
            if value not in values and modules.is_free(value) and value.owner.operation not in own:
                values[value] = copied(value.owner.operation).result
        clone = copied(operation)
        results = []
        for result, written in zip(clone.results, signature.writes, strict=True):
            wanted = tensor_type(written.shape, written.element)
            convert = "tensor.cast" if isinstance(result.type, ir.ShapedType) else "tensor.from_elements"
            results.append(result if result.type == wanted else create(convert, [result], [wanted]).result)
        create("func.return", results)
    return modules.text(function.module)


class _Indices(dict[str, Value]):
    """The dimensions, and each loop's `linalg.index` from when it is first wanted."""

    def __init__(self, dimensions: Mapping[str, Value], loops: Sequence[str]) -> None:
        super().__init__(dimensions)
        self.loops = loops

    def __missing__(self, loop: str) -> Value:
        dim = builder.integer_attribute(self.loops.index(loop))
        self[loop] = Value.of(create("linalg.index", results=[ir.IndexType.get()], dim=dim).result)
        return self[loop]


class _NestWriter:
    """One `linalg.generic` for each reduction, for what is computed once a row, and for the result."""

    def __init__(self, nest: Nest, function: _Function, first: int = 1, scores: ir.Value | None = None) -> None:
        self.nest = nest
        self.function = function
        self.scores = scores
        self.locations = {
            node: modules.position_location(n) for n, node in enumerate(expressions.walk(nest.value), first)
        }
        self.written: dict[Scalar | Tensor, ir.Value] = {}

    def loops_of(self, node: Scalar) -> dict[str, Size]:
        return {loop: extent for loop, extent in self.nest.extents.items() if loop in node.symbols}

    def tensor(self, node: Scalar, loops: dict[str, Size]) -> ir.Value:
        with self.locations[node]:
            if not (isinstance(node, Reduce) and loops == self.loops_of(node)):
                return self.generic(node, loops, {}, lambda: self.empty(loops, node.element), lambda value, _: value)

            def filled() -> ir.Value:
                start = emit_number(node.start, {}, {})
                return self.generic(None, loops, {}, lambda: self.empty(loops, node.element), lambda *_: start)

            return self.generic(
                node.value, loops, node.loops, filled, lambda v, so_far: builder.apply(node.op, so_far, v)
            )

    def empty(self, loops: indexing.Extents, element: str) -> ir.Value:
        sizes = builder.dynamic_sizes(list(loops.values()), self.function.dimensions)
        return create("tensor.empty", sizes, [tensor_type(list(loops.values()), element)]).result

    def source(self, load: Load) -> ir.Value:
        tensor = load.tensor
        if isinstance(tensor, Memory):
            return self.function.arguments[tensor.buffer]
        assert isinstance(tensor, Padded)
        assert isinstance(tensor.source, Memory)
        if tensor not in self.written:
            with self.locations[load]:
                low, high = (builder.dynamic_sizes(end, self.function.dimensions) for end in (tensor.low, tensor.high))
                fill = emit_number(tensor.fill, {}, {})
                pad = create(
                    "tensor.pad",
                    [self.function.arguments[tensor.source.buffer], *low, *high],
                    [tensor_type(tensor.shape, tensor.element)],
                    regions=1,
                    static_low=ir.DenseI64ArrayAttr.get(builder.static_sizes(tensor.low)),
                    static_high=ir.DenseI64ArrayAttr.get(builder.static_sizes(tensor.high)),
                    operandSegmentSizes=segments(1, len(low), len(high)),
                )
                with ir.InsertionPoint(pad.regions[0].blocks.append(*[ir.IndexType.get()] * len(tensor.shape))):
                    create("tensor.yield", [fill.raw])
            self.written[tensor] = pad.result
        return self.written[tensor]

    def operands(self, root: Scalar, loops: dict[str, Size]) -> dict[Scalar, tuple[ir.Value, Sequence[Size]]]:
        """The nodes under `root` that a generic over `loops` takes as tensors, each with its index."""
        found: dict[Scalar, tuple[ir.Value, Sequence[Size]]] = {}
        seen = set()

        def visit(node: Scalar) -> None:
            seen.add(node)
            own = self.loops_of(node)
            if isinstance(node, Reduce) or (node.reduces and len(own) < len(loops)):
                if node not in self.written:
                    self.written[node] = self.tensor(node, own)
                found[node] = (self.written[node], list(map(symbol, own)))
                return
            if isinstance(node, Score):
                found[node] = (self.scores, list(map(symbol, loops)))
            if isinstance(node, Load):
                source = self.source(node)
                if _has_map(node, loops):
                    found[node] = (source, node.sizes)
            for operand in node.operands:
                if operand not in seen:
                    visit(operand)

        visit(root)
        return found

    def generic(
        self,
        root: Scalar | None,
        parallel: dict[str, Size],
        reduced: dict[str, Size],
        initial: Callable[[], ir.Value],
        finish: Callable[[Value, Value], Value],
    ) -> ir.Value:
        loops = parallel | reduced
        operands = self.operands(root, loops) if root else {}
        tensors = list(operands.values())
        # Linalg reads a loop's extent off an operand. A pooling's window has none, so it gets an empty one.
        covered = {position for _, index in tensors for position in index}
        if window := {loop: extent for loop, extent in reduced.items() if symbol(loop) not in covered}:
            tensors.append((self.empty(window, "i1"), list(map(symbol, window))))
        tensors.append((initial(), list(map(symbol, parallel))))
        names = list(loops)
        maps = [builder.indexing_map(index, names) for _, index in tensors]
        op = builder.generic([tensor for tensor, _ in tensors], maps, range(len(parallel)))
        block = op.regions[0].blocks.append(*(tensor.type.element_type for tensor, _ in tensors))
        values = {}
        for node, argument in zip(operands, block.arguments, strict=False):
            argument.set_location(self.locations[node])
            values[node] = Value.of(argument)
        with ir.InsertionPoint(block):
            output = Value.of(block.arguments[len(tensors) - 1])
            value = self.scalar(root, values, _Indices(self.function.dimensions, names)) if root else output
            create("linalg.yield", [finish(value, output).raw])
        return op.result

    def scalar(self, node: Scalar, values: dict[Scalar, Value], indices: _Indices) -> Value:
        if node in values:
            return values[node]
        arguments = [self.scalar(operand, values, indices) for operand in node.operands]
        with self.locations[node]:
            if isinstance(node, Number):
                values[node] = emit_number(node, indices, self.nest.extents)
            elif isinstance(node, Load):
                extents = self.nest.extents
                index = [
                    values[p] if isinstance(p, Scalar) else builder.evaluate(p, indices, extents) for p in node.index
                ]
                operands = [self.source(node), *(position.raw for position in index)]
                values[node] = Value.of(create("tensor.extract", operands, [builder.type_of(node.element)]).result)
            elif isinstance(node, Apply) and node.op == CHECK:
                create(CHECK, [arguments[1].raw], msg=ir.StringAttr.get("a check of the model failed"))
                values[node] = arguments[0]
            else:
                assert isinstance(node, Apply)
                values[node] = emit_apply(node, arguments)
        return values[node]


def _has_map(load: Load, loops: indexing.Extents) -> bool:
    """Whether an indexing map can say it. Where an index is just a loop, Linalg wants the two of one size."""
    return not load.operands and all(
        _is_affine(position, loops) and loops.get(shapes.sole_atom(position) or "", size) == size
        for position, size in zip(load.sizes, load.tensor.shape, strict=True)
    )


def _is_affine(size: Size, loops: indexing.Extents) -> bool:
    def is_term(atom: str) -> bool:
        if isinstance(atom, Call):
            return atom.function == "//" and isinstance(atom.right, int) and _is_affine(atom.left, loops)
        return atom in loops

    return all(len(monomial) < 2 and all(map(is_term, monomial)) for monomial in shapes.terms(size))
