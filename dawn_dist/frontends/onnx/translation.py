"""Walks a model's nodes with the shapes of its inputs: expands functions, works out what follows from shapes and
constants, and learns the type of all else from the rule that will lower it.
"""

import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.defs import OpSchema
from torch_mlir import ir

from dawn_dist.errors import StageError, UnsupportedError
from dawn_dist.frontends.onnx import constants, containers, expressions, files, functions, graphs, origins, positions
from dawn_dist.frontends.onnx.dimensions import InputShapes
from dawn_dist.frontends.onnx.graphs import MOST_INLINE, NodeOrigin, OnnxGraph, OnnxValue, Operation
from dawn_dist.frontends.onnx.inputs import signature_type
from dawn_dist.ir.mlir import builder, calls
from dawn_dist.lowerings.onnx import dialect, table
from dawn_dist.lowerings.onnx.nodes import Node, dtype_of
from dawn_dist.lowerings.ops import sizes, tensors
from dawn_dist.lowerings.ops.tensors import NotConstantError, Tensor
from dawn_dist.plan import measured, shapes
from dawn_dist.plan.model import Constraint, DType
from dawn_dist.runtime.inputs import describe
from dawn_dist.runtime.tensors import Array

_RESOLVED = ("Constant", "Identity", "Shape", "Size", "CastLike", *containers.OPS)
"""These leave no op of their own."""
_DEEPEST = 64
_NO_SEQUENCES = "a sequence cannot pass through it, since its tensors must be known one by one"
_Types = list[tuple[tuple[shapes.Size, ...], DType]]


class _DataDependentError(StageError):
    """A shape depends on the values of these `inputs`, or of these `weights`, or on these `dimensions` in a way that
    no expression says.
    """

    def __init__(self, node: str, operand: OnnxValue) -> None:
        ancestors = graphs.ancestors([operand])
        self.dimensions = {name for each in ancestors for size in each.shape for name in shapes.symbols(size)}
        self.dimensions.update(*(expressions.symbols(each.known) for each in ancestors if each.known is not None))
        roots = [each for each in ancestors if each.operation is None and each.known is None]
        self.inputs = {each.name for each in roots if each.weight is None}
        self.weights = [each for each in roots if each.weight is not None]
        cause = f"the values of {', '.join(sorted(self.inputs))}" if self.inputs else "a large tensor"
        super().__init__(f"{node}: its operand {operand.name!r} must be a constant, but depends on {cause}")


@dataclass(frozen=True)
class Translation:
    graph: OnnxGraph
    inputs: InputShapes
    constraints: tuple[Constraint, ...]


def translate(model: ModelProto, inputs: InputShapes, given: Mapping[str, Array]) -> Translation:
    """Needs an MLIR context, and starts again whenever it learns something about the model's inputs or weights.

    A small weight that turns out to decide a shape becomes a constant of the code. So does a short input whose value
    the user has `given`, and each call checks that it has that value.
    """
    functions.check_expansion(model, _DEEPEST)
    for output in model.graph.output:
        signature_type(output)
    types = {each.name: signature_type(each) for each in model.graph.input if each.name in inputs.shapes}
    short = {name for name, s in inputs.example_shapes.items() if len(s) < 2 and math.prod(s) <= MOST_INLINE}
    inline, fixed, module = constants.literals(model.graph), set[str](), ir.Module.create()
    while True:
        graph = OnnxGraph([OnnxValue(name, shape, types[name]) for name, shape in inputs.shapes.items()])
        values = {x.name: _fix(graph, x, given[x.name]) if x.name in fixed else x for x in graph.arguments}
        knowledge, is_met = sizes.Knowledge(calls.Declarations(module), inputs.dimensions), True
        try:
            with ir.InsertionPoint(module.body), sizes.knowing(knowledge):
                knowledge.values = {name: builder.constant(size) for name, size in inputs.example.items()}
                scope = _Scope(dict(values), functions.opsets_of(model), graph)
                graph.results = _Translator(model, inline, knowledge).graph(model.graph, scope)
        except sizes.UnmetError:
            is_met = False
        except sizes.NotStaticError as error:
            revised = inputs.revised(knowledge.conditions)
            inputs = revised if revised != inputs else inputs.pinned(error.dimensions, knowledge.subject)
            continue
        except _DataDependentError as error:
            weights = {each.name for each in error.weights if each.is_small}
            if not error.inputs <= short or (weights <= inline and error.inputs <= fixed and not error.dimensions):
                raise
            if not error.inputs.issubset(given):
                raise StageError(
                    f"{error}; give them in an `examples` file, and the program is fixed to those"
                ) from None
            varying = {name for each in error.inputs for size in inputs.shapes[each] for name in shapes.symbols(size)}
            is_stuck = weights <= inline and error.inputs <= fixed
            inputs = inputs.pinned(error.dimensions if is_stuck else varying, knowledge.subject)
            inline, fixed = inline | weights, fixed | error.inputs
            continue
        revised = inputs.revised(knowledge.conditions)
        if revised == inputs and not is_met:
            revised = inputs.meeting(knowledge.conditions)
        if revised != inputs:
            inputs = revised
            continue
        constraints = tuple(Constraint(c.holds, f"{op} needs {c}") for c, op in knowledge.conditions.items())
        if not is_met:
            example = describe({name: inputs.example[name] for name in sorted(shapes.symbols(constraints[-1].holds))})
            raise StageError(f"{constraints[-1].message}, but the example inputs have {example}", step="inputs")
        graph.prune()
        return Translation(graph, inputs, constraints)


def _fix(graph: OnnxGraph, argument: OnnxValue, array: Array) -> OnnxValue:
    constant = graphs.constant(argument.name, array)
    origin = NodeOrigin(argument.name, f"the input {argument.name} decides a shape, and must be {array.tolist()}", "")
    graph.operations.append(Operation(origin, dialect.EXPECT, 0, [argument, constant], {}))
    return constant


@dataclass(frozen=True)
class _Scope:
    values: MutableMapping[str, OnnxValue | TensorProto | None]
    opsets: functions.Opsets
    graph: OnnxGraph
    """The graph that new operations are added to."""
    call: NodeOrigin | None = None
    depth: int = 0
    is_body: bool = False

    def inside(self, arguments: Mapping[str, OnnxValue], graph: OnnxGraph) -> "_Scope":
        return replace(
            self,
            values=ChainMap(dict(arguments), self.values),
            graph=graph,
            is_body=self.is_body or graph is not self.graph,
        )


class _Translator:
    def __init__(self, model: ModelProto, inline: set[str], knowledge: sizes.Knowledge) -> None:
        self.model = model
        self.inline = inline
        self.knowledge = knowledge
        self.functions = {(functions.domain_of(f), f.name, f.overload): f for f in model.functions}
        self.result_types: dict[object, _Types] = {}

    def graph(self, graph: GraphProto, scope: _Scope) -> list[OnnxValue]:
        scope.values.update({tensor.name: tensor for tensor in graph.initializer})
        self.nodes(graph.node, scope)
        return [self.find(output.name, scope) for output in graph.output]

    def find(self, name: str, scope: _Scope) -> OnnxValue:
        """An initializer is read on its first use, so one that nothing uses may be of any type."""
        if (found := scope.values.get(name)) is None:
            raise StageError(f"the model uses {name!r} before any node has computed it")
        if isinstance(found, TensorProto):
            is_shape = found.data_type == TensorProto.INT64 and len(found.dims) < 2
            found = scope.values[name] = self.stored(name, found, is_code=is_shape)
        return found

    def stored(self, name: str, tensor: TensorProto, *, is_code: bool) -> OnnxValue:
        value = OnnxValue(name, tuple(tensor.dims), dtype_of(tensor.data_type))
        if name in self.inline or math.prod(tensor.dims) <= (MOST_INLINE if is_code else 0):
            return replace(value, known=constants.array(tensor))
        return replace(value, weight=tensor)

    def nodes(self, nodes: Iterable[NodeProto], scope: _Scope) -> None:
        for node in nodes:
            origin = origins.of(node, scope.call)
            # A function's optional input that its call leaves out is None.
            operands = [self.find(n, scope) if n and scope.values.get(n, n) is not None else None for n in node.input]
            while operands and operands[-1] is None:
                operands.pop()
            outer = self.knowledge.subject
            self.knowledge.subject = subject = f"{functions.full_name(node)} ({origin.name})"
            try:
                results = self.node(node, operands, origin, scope)
            except ValueError as error:
                raise StageError(f"{subject}: {error}") from error
            except (TypeError, LookupError, ArithmeticError, AttributeError, RuntimeError) as error:
                # Rules take a node to be valid. If ONNX finds that it is, the fault is Dawn's.
                if (rejection := functions.rejection(node, operands, scope.opsets)) is None:
                    error.add_note(f"while translating {subject}")
                    raise
                raise StageError(f"{subject}: it is malformed: {rejection}") from error
            self.knowledge.subject = outer
            scope.values.update({name: result for name, result in zip(node.output, results, strict=False) if name})

    def node(
        self, node: NodeProto, operands: list[OnnxValue | None], origin: NodeOrigin, scope: _Scope
    ) -> Sequence[Any]:
        domain = functions.domain_of(node)
        if own := self.functions.get((domain, node.op_type, node.overload)):
            return self.call(own, node, operands, origin, scope)
        if (schema := functions.schema_of(node, scope.opsets)) is None:
            raise self.unsupported(node)
        if not domain and node.op_type in containers.OPS:
            inner = replace(scope, opsets={"": containers.OPSET})
            return containers.resolve(node, operands, lambda op, given: self.node(op, given, origin, inner))
        if not domain and (resolved := self.resolved(node, operands, origin, scope)) is not None:
            return resolved
        if not domain and table.has(node.op_type):
            results = self.operation(node, schema, operands, origin, scope)
            if not all(result.is_small for result in results):
                return results
            folded = self.folded(node, operands, scope) or self.expressed(node, operands, results, scope)
            return folded if [(x.shape, x.dtype) for x in folded] == [(x.shape, x.dtype) for x in results] else results
        if functions.has_standard(schema):
            function = functions.standard(schema, node, operands, scope.opsets[domain])
            return self.call(function, node, operands, origin, scope)
        if not (folded := self.folded(node, operands, scope)):
            raise self.unsupported(node)
        return folded

    def resolved(self, node: NodeProto, operands: list[Any], origin: NodeOrigin, scope: _Scope) -> Sequence[Any] | None:
        name, given = node.output[0], {each.name: each for each in node.attribute}
        match node.op_type:
            case "Constant":
                return [self.stored(name, constants.held_by(node), is_code=True)]
            case "Identity":
                return operands
            case "Size":
                return [_sizes(name, shapes.product(operands[0].shape))]
            case "Shape":
                start, end = (given[side].i if side in given else None for side in ("start", "end"))
                return [_sizes(name, operands[0].shape[start:end])]
            case "CastLike":
                cast = helper.make_node("Cast", node.input[:1], node.output, to=functions.code_of(operands[1].dtype))
                return self.node(cast, operands[:1], origin, scope)
            case "Cast" if dtype_of(given["to"].i) is operands[0].dtype:
                return operands
            case "If" if operands[0].known is not None:
                branch = given["then_branch" if sizes.choose("ne", operands[0].known.item(), 0) else "else_branch"].g
                return self.graph(branch, scope.inside({}, scope.graph))
            case "NonZero" if (mask := constants.worked_out(operands[0])) is not None:
                places = np.array(np.nonzero(np.atleast_1d(mask)), np.int64)
                return [self.stored(name, numpy_helper.from_array(places), is_code=True)]
        return None

    def folded(self, node: NodeProto, operands: Sequence[OnnxValue | None], scope: _Scope) -> list[OnnxValue]:
        if functions.domain_of(node) or any(x and (x.known is None or expressions.symbols(x.known)) for x in operands):
            return []
        arrays = constants.evaluate(node, scope.opsets[""], [x.known if x else None for x in operands])
        return list(map(graphs.constant, node.output, arrays or ()))

    def expressed(
        self, node: NodeProto, operands: Sequence[OnnxValue | None], results: Sequence[OnnxValue], scope: _Scope
    ) -> list[OnnxValue]:
        """The results as shape expressions, if the operands are such."""
        given = [operand.elements if operand else None for operand in operands]
        if not (operands and operands[0]) or any(x and x.elements is None for x in operands):
            return []
        if not any(each is not None and expressions.symbols(each) for each in given):
            return []
        dtype = results[0].dtype
        arrays = expressions.evaluate(node, scope.opsets[""], given, operands[0].dtype, dtype) or []
        if dtype.is_float and any(map(expressions.symbols, arrays)):
            for result, array in zip(results, arrays, strict=False):
                result.ratios = array
            return []
        if not (arrays and (dtype.is_float or _are_exact(filter(None, operands)))):
            return []
        return [graphs.constant(x.name, array, dtype) for x, array in zip(results, arrays, strict=False)]

    def call(
        self,
        function: FunctionProto,
        node: NodeProto,
        operands: Sequence[OnnxValue | None],
        origin: NodeOrigin,
        outer: _Scope,
    ) -> list[Any]:
        if outer.depth > _DEEPEST:
            raise StageError(f"the function {function.name} calls itself")
        values: dict[str, Any] = dict.fromkeys(function.input) | dict(zip(function.input, operands, strict=False))
        opsets = {**outer.opsets, **functions.opsets_of(function)}
        scope = replace(outer, values=values, opsets=opsets, call=origin, depth=outer.depth + 1)
        self.nodes(functions.bound(function, node), scope)
        return [values.get(name) for name in function.output]

    def operation(
        self, node: NodeProto, schema: OpSchema, operands: list[OnnxValue | None], origin: NodeOrigin, scope: _Scope
    ) -> list[OnnxValue]:
        operation = Operation(origin, node.op_type, schema.since_version, list(operands), {}, node=node)
        bodies = {}
        for each in (*(attribute.default_value for attribute in schema.attributes.values()), *node.attribute):
            if each.type == AttributeProto.GRAPH:
                bodies[each.name] = partial(self.body, operation, each, scope)
            elif each.type == AttributeProto.TENSOR:
                operation.operands.append(self.stored(each.name, each.t, is_code=True))
            elif each.type:
                operation.attributes[each.name] = _plain(helper.get_attribute_value(each))
        count = max((place + 1 for place, name in enumerate(node.output) if name), default=1)
        if any(isinstance(operand, tuple) for operand in operands):
            raise ValueError(_NO_SEQUENCES)
        if node.op_type in table.MEASURING:
            operation.attributes[dialect.MEASURES] = self.new_dimension(scope)
        with tensors.scratch():
            given = {operand: _placeholder(operand) for operand in operation.operands if operand}
            described = Node(operation.op, operation.version, operation.attributes | bodies, count)
            try:
                made = self.lowered(described, [given[x] if x else None for x in operation.operands], bool(bodies))
            except NotConstantError as error:
                operand = next(value for value, tensor in given.items() if tensor is error.tensor)
                if operand.ratios is None or not (expressions.is_whole(operand.ratios) and _are_exact([operand])):
                    raise _DataDependentError(self.knowledge.subject, operand) from None
                whole = graphs.constant(operand.name, operand.ratios, operand.dtype)
                return self.operation(node, schema, [whole if x is operand else x for x in operands], origin, scope)
        if node.op_type == "Gather" and operands[0] and operands[1]:
            positions.hold_within(operands[1], operands[0].shape[operation.attributes["axis"]])
        operation.results = [
            OnnxValue(n, *kind, operation=operation) for n, kind in zip(node.output, made, strict=False)
        ]
        scope.graph.operations.append(operation)
        return operation.results

    def lowered(self, node: Node, operands: Sequence[Tensor | None], has_bodies: bool) -> _Types:
        """Remembered for equal nodes, except with dynamic sizes, where a rule also records conditions."""
        seen = (x and (x.shape, x.dtype, None if x.known is None else repr(x.known.tolist())) for x in operands)
        key = None if has_bodies or self.knowledge.values else (repr(node), *seen)
        if key is None or key not in self.result_types:
            self.result_types[key] = [(result.shape, result.dtype) for result in table.lower(node, operands)]
        return self.result_types[key]

    def new_dimension(self, scope: _Scope) -> str:
        if scope.is_body:
            raise ValueError("the size of its result depends on data, which a branch or a loop does not allow")
        name = measured.name(sum(map(measured.is_measured, self.knowledge.values)))
        # What a rule builds here is thrown away, so any value will do that outlives it.
        self.knowledge.values[name] = builder.constant(0)
        return name

    def body(self, owner: Operation, given: AttributeProto, outer: _Scope, taken: Sequence[Tensor]) -> list[Tensor]:
        """Translated once, however often the rule asks."""
        if given.name not in owner.bodies:
            graph = OnnxGraph(
                [OnnxValue(each.name, x.shape, x.dtype) for each, x in zip(given.g.input, taken, strict=True)]
            )
            arguments = {argument.name: argument for argument in graph.arguments}
            if owner.op == "Loop":
                arguments[graph.arguments[1].name] = graphs.constant(graph.arguments[1].name, np.array(True))
            graph.results = self.graph(given.g, outer.inside(arguments, graph))
            if any(isinstance(result, tuple) for result in graph.results):
                raise ValueError(_NO_SEQUENCES)
            owner.bodies[given.name] = graph
        return list(map(_placeholder, owner.bodies[given.name].results))

    def unsupported(self, first: NodeProto) -> UnsupportedError:
        """With every other op of the model that has no rule and no definition."""
        opsets = {d: v for owner in (*self.model.functions, self.model) for d, v in functions.opsets_of(owner).items()}

        def is_supported(node: NodeProto) -> bool:
            domain = functions.domain_of(node)
            has_rule = not domain and (node.op_type in _RESOLVED or table.has(node.op_type))
            is_own = (domain, node.op_type, node.overload) in self.functions
            return has_rule or is_own or functions.has_standard(functions.schema_of(node, opsets))

        missing = [first, *(node for node in files.all_nodes(self.model) if not is_supported(node))]
        return UnsupportedError(dict.fromkeys(map(functions.full_name, missing)))


def _sizes(name: str, listed: Any) -> OnnxValue:
    return graphs.constant(name, expressions.array(listed, DType.I64), DType.I64)


def _are_exact(values: Iterable[OnnxValue]) -> bool:
    """Whether the floats that these values come from can be held to sizes at which they do not round."""
    return all(expressions.hold_within(x.ratios, x.dtype) for x in graphs.ancestors(values) if x.ratios is not None)


def _placeholder(value: OnnxValue) -> Tensor:
    if value.known is None:
        return tensors.empty(value.shape, value.dtype)
    return Tensor(value.shape, value.dtype, known=value.known)


def _plain(value: Any) -> Any:
    return (
        list(map(_plain, value)) if isinstance(value, list) else value.decode() if isinstance(value, bytes) else value
    )
