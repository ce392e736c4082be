"""The steps from the ONNX dialect to Linalg on tensors."""

from collections.abc import Sequence
from functools import partial

from torch_mlir import ir

from dawn_dist.errors import StageError, UnsupportedError
from dawn_dist.ir.mlir import calls, modules
from dawn_dist.ir.mlir.attributes import DIMENSIONS, SHAPE, SHAPES, layout_attributes, read_sizes
from dawn_dist.ir.mlir.builder import Value, create, extent
from dawn_dist.ir.passes.steps import Step, module_passes
from dawn_dist.lowerings.onnx import dialect, table
from dawn_dist.lowerings.onnx.nodes import Node
from dawn_dist.lowerings.ops import sizes
from dawn_dist.lowerings.ops.loops import holding
from dawn_dist.lowerings.ops.tensors import NotConstantError, Tensor
from dawn_dist.plan import shapes
from dawn_dist.plan.model import Dimension


def refuse_unknown_ops(module: ir.Module) -> None:
    missing: dict[str, int | None] = {}
    for op in modules.find(module, dialect.OPERATOR.__eq__):
        if (name := _name(op)) != dialect.CONSTANT and not table.has(name):
            missing.setdefault(dialect.OP_PREFIX + name, modules.line(op.location))
    if missing:
        raise UnsupportedError(missing)


def lower_nodes(module: ir.Module) -> None:
    old = modules.main_function(module)
    with sizes.knowing(knowledge := sizes.Knowledge(calls.Declarations(module), _dimensions(old))):
        signature = old.attributes["function_type"].value
        stated = old.attributes.get("arg_attrs") or [{}] * len(signature.inputs)
        taken = [
            Tensor(*dialect.read_type(kind, {each.name: each.attr for each in given}.get(SHAPE)))
            for kind, given in zip(signature.inputs, stated, strict=True)
        ]
        with ir.InsertionPoint(old):
            new = create("func.func", regions=1, sym_name=old.attributes["sym_name"])
        block = new.regions[0].blocks.append(*(each.type for each in taken))
        arguments = holding(taken, block.arguments)
        with ir.InsertionPoint(block):
            knowledge.values = {each.name: _value_of(each, arguments) for each in knowledge.dimensions}
            results = _lower_block(old.regions[0].blocks[0], {}, arguments)
            create("func.return", [result.value for result in results])
    kind = ir.FunctionType.get([each.type for each in taken], [each.type for each in results])
    new.attributes["function_type"] = ir.TypeAttr.get(kind)
    if knowledge.dimensions:
        new.attributes["arg_attrs"] = ir.ArrayAttr.get([layout_attributes(each.shape) for each in taken])
        new.attributes[DIMENSIONS] = old.attributes[DIMENSIONS]
    old.erase()
    new.verify()


def _dimensions(function: ir.OpView) -> tuple[Dimension, ...]:
    found = []
    for entry in function.attributes.get(DIMENSIONS) or ():
        example, *largest = (shapes.evaluate(size, {}) for size in read_sizes(entry.attr))
        found.append(Dimension(entry.name, example, function.attributes[dialect.LEAST][entry.name].value, *largest))
    return tuple(found)


def _value_of(dimension: Dimension, arguments: Sequence[Tensor]) -> Value:
    for argument in arguments:
        if (size := shapes.symbol(dimension.name)) in argument.shape:
            return extent(argument.value, argument.shape.index(size))
    raise StageError(f"no input has the dimension {dimension.name!r} as a size")


def _lower_block(block: ir.Block, tensors: dict[ir.Value, Tensor], arguments: Sequence[Tensor]) -> list[Tensor]:
    tensors.update(zip(block.arguments, arguments, strict=True))
    *body, terminator = (op.operation for op in block.operations)
    for op in body:
        if op.name == dialect.OPERATOR:
            with op.location:
                tensors.update(zip(op.results, _lower_node(op, tensors), strict=True))
        elif op.name != dialect.NONE:
            raise StageError(f"{op.name} is no op of the ONNX dialect", op=modules.line(op.location))
    return [tensors[value] for value in terminator.operands]


def _lower_node(op: ir.Operation, tensors: dict[ir.Value, Tensor]) -> list[Tensor]:
    listed = op.attributes.get(SHAPES) or [None] * len(op.results)
    stated = [dialect.read_type(result.type, shape) for result, shape in zip(op.results, listed, strict=True)]
    attributes = {
        name.removeprefix(dialect.ATTRIBUTE_PREFIX): dialect.read_attribute(op.attributes[name])
        for name in op.attributes
        if name.startswith(dialect.ATTRIBUTE_PREFIX)
    }
    for name, region in zip(op.attributes.get(dialect.BODIES) or (), op.regions, strict=True):
        attributes[name.value] = partial(_lower_block, region.blocks[0], tensors)
    try:
        if _name(op) == dialect.CONSTANT:
            return [Tensor(*stated[0], known=dialect.read_constant(attributes[dialect.VALUE], stated[0][0]))]
        node = Node(_name(op), op.attributes[dialect.VERSION].value, attributes, len(stated))
        results = table.lower(node, [tensors.get(operand) for operand in op.operands])
    except NotConstantError:
        raise StageError("a shape depends on an operand that is no constant", op=modules.line(op.location)) from None
    except (sizes.NotStaticError, sizes.UnmetError):
        raise StageError("it does not allow the dynamic sizes of its operands", op=modules.line(op.location)) from None
    except ValueError as error:
        raise StageError(str(error), op=modules.line(op.location)) from None
    for result, (shape, dtype) in zip(results, stated, strict=True):
        if (result.shape, result.dtype) != (shape, dtype):
            message = f"lowering gave {result.dtype}{list(result.shape)}, but the imported op has {dtype}{list(shape)}"
            raise StageError(message, op=modules.line(op.location))
    return results


def _name(op: ir.Operation) -> str:
    return str(op.attributes["name"].value).removeprefix(dialect.OP_PREFIX)


def erase_unused(module: ir.Module) -> None:
    """A rule computes all of an op's outputs, wanted or not."""
    for op in reversed(list(modules.main_function(module).regions[0].blocks[0].operations)):
        if len(op.results) and not any(any(result.uses) for result in op.results):
            op.erase()


STEPS = (
    Step("refuse-unknown-ops", refuse_unknown_ops),
    Step("lower-nodes", lower_nodes),
    Step("erase-unused", erase_unused),
    *module_passes("cse"),
)
