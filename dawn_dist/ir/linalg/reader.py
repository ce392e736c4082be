"""Reads a function of Linalg on tensors, a whole model or one kernel, as a graph."""

from collections.abc import Sequence

from torch_mlir import ir

from dawn_dist.ir.graph import expressions
from dawn_dist.ir.graph.expressions import CHECK, Number, Tensor
from dawn_dist.ir.graph.tensors import Count, Graph, Memory, Opaque
from dawn_dist.ir.linalg import attention_calls, bodies, tensor_ops
from dawn_dist.ir.linalg.bodies import IndescribableError
from dawn_dist.ir.linalg.reading import Reading
from dawn_dist.ir.mlir import calls, modules
from dawn_dist.ir.mlir.attributes import SHAPE, read_layouts, read_sizes
from dawn_dist.plan import measured, shapes
from dawn_dist.plan.model import Constraint
from dawn_dist.plan.shapes import Size, symbol

SHAPE_CHECK = "shape"
"""A call that says what shape its operand must have."""

_NOT_ON_THE_GENERAL_PATH = ("func.call", "tensor.bitcast", "tensor.gather", "tensor.scatter", "linalg.softmax")


def read_graph(module: ir.Module) -> Graph:
    return Reader(module).read()


def dimension_name(position: int) -> str:
    """A kernel's dimensions are its `index` arguments."""
    return f"s{position}"


class Reader(Reading):
    def read(self) -> Graph:
        block = self.function.regions[0].blocks[0]
        given = [argument for argument in block.arguments if isinstance(argument.type, ir.RankedTensorType)]
        arguments: list[Memory] = []
        for argument, (shape, strides) in zip(given, read_layouts(self.function, "arg"), strict=True):
            arguments.append(Memory(shape, str(argument.type.element_type), len(arguments), strides))
            self.tensors[argument] = self.add(arguments[-1])
        for position, argument in enumerate(block.arguments[len(given) :]):
            self.scope.values[argument] = Number("index", symbol(dimension_name(position)))
        results = tuple(self.tensors[value] for value in self.read_block(block).operands)
        checks, constraints = tuple(self.checks), tuple(self.constraints)
        return Graph(tuple(arguments), tuple(self.order), results, checks, constraints, self.module)

    def read_block(self, block: ir.Block) -> ir.Operation:
        """Reads each op of the block but its terminator, which is returned."""
        *body, terminator = (op.operation for op in block.operations)
        for op in body:
            self.origins = modules.lines(op.location)
            try:
                self.read_op(op)
            except IndescribableError:
                self.opaque(op)
        return terminator

    def read_op(self, op: ir.Operation) -> None:
        name = op.name
        if name.startswith("linalg.") and len(op.regions):
            for value, result in bodies.read_structured(op, self.enter, self.scope, f"%r{len(self.order)}").items():
                self.tensors[value] = self.add(result)
        elif name == "ub.poison" or any(isinstance(result.type, ir.VectorType) for result in op.results):
            if not modules.is_free(op.results[0]):
                raise self.fail(f"{name} makes a vector outside any loop; put it in an scf.forall or an scf.for")
        elif name == "func.call":
            self.call(op)
        elif len(op.results) == 1 and not isinstance(op.result.type, ir.ShapedType):
            self.scope.values[op.result] = self.scope.read(op, self.origins)
        elif name == CHECK:
            self.assertion(op)
        elif name in tensor_ops.READERS:
            self.tensors[op.result] = tensor_ops.READERS[name](self, op)
        else:
            raise IndescribableError

    def call(self, op: ir.Operation) -> None:
        declared = calls.declaration(op, self.module)
        operands = [self.tensors[operand] for operand in op.operands if operand in self.tensors]
        if calls.kind(op) == SHAPE_CHECK:
            self.agree(operands[0].shape, read_sizes(declared.attributes[SHAPE]), "the imported op")
        elif calls.kind(op) == calls.MEASURE:
            self.scope.values[op.result] = self.measure(operands[0], declared.attributes)
        elif calls.kind(op) == calls.TRITON:
            self.triton(op)
        elif calls.kind(op) in attention_calls.KINDS:
            self.tensors[op.result] = self.add(attention_calls.read(op, declared, operands))
        else:
            raise self.fail(f"{op.attributes['callee']} is declared and never defined")

    def triton(self, op: ir.Operation) -> None:
        """What the kernel writes needs no first value if it is uninitialised."""
        operands, first_written = list(op.operands), len(op.operands) - len(op.results)
        needed = (value for place, value in enumerate(operands) if place < first_written or not modules.is_free(value))
        self.results_of(op, {value: self.in_memory(self.tensors[value]) for value in needed})

    def measure(self, count: Tensor, attributes: ir.OpAttributeMap) -> Number:
        dimension = attributes[calls.DIMENSION].value
        if (count.shape, count.element) != ((), "i64") or not measured.is_measured(dimension):
            raise self.fail(f"only a tensor<i64> can be measured, as a dimension with a name like {measured.name(0)}")
        if dimension in self.dimensions:
            raise self.fail(f"the model already has a dimension {dimension!r}")
        self.dimensions[dimension] = (0,)
        self.add(Count((), count.element, count.at(()), stored=True, dimension=dimension))
        (size,) = read_sizes(attributes[calls.EQUALS]) if calls.EQUALS in attributes else (symbol(dimension),)
        if (holds := shapes.truth("eq", symbol(dimension), size)) != 1:
            self.constraints.append(Constraint(holds, f"it needs {dimension} == {size}"))
        return Number("index", size, origins=self.origins)

    def assertion(self, op: ir.Operation) -> None:
        condition = self.scope.values[op.operands[0]]
        if any(expressions.loads(condition)):
            self.checks.append(self.computed((), self.scope.checked(condition, [condition]), stored=True))
        elif (holds := self.scope.folder.size(condition)) != 1:
            self.constraints.append(Constraint(holds, op.attributes["msg"].value, next(iter(self.origins), None)))

    def opaque(self, op: ir.Operation) -> None:
        if stranded := modules.find(op, _NOT_ON_THE_GENERAL_PATH.__contains__):
            what = calls.kind(stranded[0]) if stranded[0].name == "func.call" else stranded[0].name
            raise self.fail(
                f"{what} is not supported" + (f" inside {op.name}" if stranded[0] != op else " in this form")
            )
        captures: dict[ir.Value, Tensor | Number] = {}
        for value in modules.used_by(op):
            if modules.is_free(value):
                continue
            if value in self.tensors:
                captures[value] = self.in_memory(self.tensors[value])
            elif (scalar := self.scope.values.get(value)) is not None:
                captures[value] = scalar if isinstance(scalar, Number) else self.computed((), scalar, stored=True)
        self.results_of(op, captures)

    def results_of(self, op: ir.Operation, captures: dict[ir.Value, Tensor | Number]) -> None:
        siblings: list[Opaque] = []
        for result in op.results:
            if isinstance(result.type, ir.ShapedType):
                element, shape = str(result.type.element_type), self.result_shape(op, result)
                siblings.append(self.add(Opaque(shape, element, op, captures, siblings)))
                self.tensors[result] = siblings[-1]
            else:
                siblings.append(self.add(Opaque((), str(result.type), op, captures, siblings)))
                self.scope.values[result] = siblings[-1].at(())

    def result_shape(self, op: ir.Operation, result: ir.OpResult) -> tuple[Size, ...]:
        number = result.result_number
        if result.type.has_static_shape:
            return tuple(result.type.shape)
        if op.name == "scf.if":
            then, otherwise = (self.yielded_shape(region.blocks[0], [], number) for region in op.regions)
            self.agree(then, otherwise, "the other branch")
            return then
        if op.name == "scf.while":
            return self.yielded_shape(op.regions[0].blocks[0], list(op.operands), 1 + number)
        if op.name == "tensor.generate":
            return self.mixed(result.type.shape, iter(op.operands))
        # Other ops take the tensors that they update last, one for each result.
        updated = op.operands[1:2] if op.name.startswith("tensor.insert") else op.operands[-len(op.results) :]
        if len(updated) == len(op.results) and updated[number].type == result.type:
            return self.tensors[updated[number]].shape
        return self.static_shape(result)

    def yielded_shape(self, block: ir.Block, given: Sequence[ir.Value], number: int) -> tuple[Size, ...]:
        """Of an operand of the block's last op. Nothing else that reading the block finds is kept."""
        inner = Reader(self.module)
        inner.tensors.update(self.tensors)
        inner.scope.values.update(self.scope.values)
        for argument, value in zip(block.arguments, given, strict=True):
            if value in self.tensors:
                inner.tensors[argument] = self.tensors[value]
            else:
                inner.scope.values[argument] = Memory((), str(argument.type), 0, ()).at(())
        return inner.tensors[inner.read_block(block).operands[number]].shape
