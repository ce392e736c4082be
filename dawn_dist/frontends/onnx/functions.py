"""What an op means: its schema, and the function that defines it, whether the model's own or the standard's."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import onnx.defs
from onnx import FunctionProto, ModelProto, NodeProto, OperatorSetIdProto, TypeProto, helper, numpy_helper
from onnx.defs import OpSchema

from dawn_dist.errors import StageError
from dawn_dist.frontends.onnx import files
from dawn_dist.frontends.onnx.graphs import OnnxValue
from dawn_dist.lowerings.ops import sizes
from dawn_dist.plan import limits, shapes
from dawn_dist.plan.model import DType

Opsets: TypeAlias = Mapping[str, int]

OLDEST = 7


def domain_of(named: NodeProto | OperatorSetIdProto | FunctionProto) -> str:
    return "" if named.domain == "ai.onnx" else named.domain


def opsets_of(owner: ModelProto | FunctionProto) -> Opsets:
    return {domain_of(each): each.version for each in owner.opset_import}


def check_expansion(model: ModelProto, deepest: int) -> None:
    """Thirty functions that each call the next twice make a billion nodes of a 3 kB file."""
    own = {(domain_of(function), function.name, function.overload): function for function in model.functions}
    counts: dict[tuple[str, str, str], int] = {}

    def count(nodes: Iterable[NodeProto], depth: int) -> int:
        total = 0
        for node in files.nested(nodes):
            key = domain_of(node), node.op_type, node.overload
            if key in own and key not in counts and depth <= deepest:
                counts[key] = 0  # A function that calls itself is refused as it is translated.
                counts[key] = count(own[key].node, depth + 1)
            total += 1 + counts.get(key, 0)
        return total

    if (total := count(model.graph.node, 0)) > limits.ONNX_NODES:
        raise StageError(f"with its functions expanded it has {total:,} nodes, and the limit is {limits.ONNX_NODES:,}")


def full_name(node: NodeProto) -> str:
    return f"{domain_of(node) or 'onnx'}.{node.op_type}"


def schema_of(node: NodeProto, opsets: Opsets) -> OpSchema | None:
    domain = domain_of(node)
    return _schema(node.op_type, domain, opsets.get(domain, 0))


@cache
def _schema(op: str, domain: str, opset: int) -> OpSchema | None:
    if not onnx.defs.has(op, opset, domain):
        return None
    schema = onnx.defs.get_schema(op, opset, domain)
    if not domain and opset > onnx.defs.onnx_opset_version():
        raise StageError(f"the model has opset {opset}, which onnx {onnx.__version__} does not know; upgrade onnx")
    if not domain and opset < OLDEST and onnx.defs.get_schema(op, OLDEST).since_version > opset:
        raise StageError(
            f"the model has opset {opset}, and {op} has changed since; convert it to opset {OLDEST} or later with "
            "onnx.version_converter"
        )
    return schema


def has_standard(schema: Any) -> bool:
    """ONNX's type stubs leave out what a schema says of its function."""
    return schema is not None and bool(schema.has_function or schema.has_context_dependent_function)


def standard(schema: Any, node: NodeProto, operands: Sequence[OnnxValue | None], opset: int) -> FunctionProto:
    """Some of these depend on the node's attributes and on its operands' types."""
    fixed, dependent = schema.function_opset_versions, schema.context_dependent_function_opset_versions
    versions = sorted(dependent or fixed)
    version = max((each for each in versions if each <= opset), default=versions[0])
    if dependent:
        types = [_type(operand).SerializeToString() for operand in operands]
        text = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
    else:
        text = schema.get_function_with_opset_version(version)
    function: FunctionProto = FunctionProto.FromString(text)
    if not function.node:
        # The definition may have needed a size that it was not given.
        sizes.fixed(shapes.total(size for operand in operands if operand for size in operand.shape))
        raise ValueError("ONNX does not define it for these operands and attributes")
    function.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    return function


def code_of(dtype: DType) -> int:
    name = {DType.F32: "FLOAT", DType.F64: "DOUBLE"}.get(dtype, dtype.long_name.upper())
    return int(onnx.TensorProto.DataType.Value(name))


def _type(value: OnnxValue | None) -> TypeProto:
    if not isinstance(value, OnnxValue):
        return TypeProto()
    return helper.make_tensor_type_proto(code_of(value.dtype), [n if isinstance(n, int) else None for n in value.shape])


def rejection(node: NodeProto, operands: Sequence[OnnxValue | None], opsets: Opsets) -> str | None:
    """What ONNX itself finds wrong with a node, given the types of its operands."""
    schema = schema_of(node, opsets)
    if schema is None or files.subgraphs(node) or any(isinstance(operand, tuple) for operand in operands):
        return None
    given = dict(zip(node.input, operands, strict=False))
    known = {name: x.known for name, x in given.items() if x and x.known is not None and x.known.dtype != object}
    try:
        onnx.shape_inference.infer_node_outputs(
            schema,
            node,
            {name: _type(given.get(name)) for name in node.input},
            {name: numpy_helper.from_array(array) for name, array in known.items()},
            opset_imports=[helper.make_opsetid(*each) for each in opsets.items()],
        )
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return " ".join(str(error).split())
    return None


def bound(function: FunctionProto, call: NodeProto) -> list[NodeProto]:
    """The function's nodes, with the call's attributes in place of references to them."""
    given = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
    nodes = copy.deepcopy(list(function.node))
    for node in list(files.nested(nodes)):
        for attribute in [attribute for attribute in node.attribute if attribute.ref_attr_name]:
            if (value := given.get(attribute.ref_attr_name)) is None:
                node.attribute.remove(attribute)
            else:
                name = attribute.name
                attribute.CopyFrom(value)
                attribute.name = name
    return nodes
