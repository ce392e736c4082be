"""From an ONNX file to all that `import` leaves: IR, signature, ops, weights and reference."""

from collections.abc import Iterable
from pathlib import Path

from onnx.reference.ops import load_op

from dawn_dist import activity
from dawn_dist.frontends import examples
from dawn_dist.frontends.imported import Imported, Put, storing
from dawn_dist.frontends.onnx import constants, dimensions, files, inputs, reference, translation, writing
from dawn_dist.frontends.onnx.graphs import OnnxValue, Operation
from dawn_dist.frontends.sources import Source
from dawn_dist.ir.mlir import modules
from dawn_dist.lowerings.onnx.dialect import OP_PREFIX
from dawn_dist.plan.model import DType, Op, OpTable, Signature, TensorSpec


def preload() -> None:
    reference.runtime()
    load_op("", "Identity")


def import_source(source: Source, put: Put) -> Imported:
    activity.begin("load")
    path = Path(source.location)
    model = files.load(path)
    given = examples.by_name(examples.read(source), inputs.names(model.graph))
    arrays = inputs.choose(model.graph, source.inputs, given)
    stated = {*given, *(spec.name for spec in source.inputs)}
    declared = dimensions.declare(model.graph, source, {name: array.shape for name, array in arrays.items()}, stated)
    activity.begin("import-graph")
    with modules.context():
        translated = translation.translate(model, declared, given)
        graph, varying = translated.graph, translated.inputs.dimensions
        values = graph.used()
        weights = {value: value.weight for value in reversed(values) if value.weight is not None}
        ids = {operation: op_id for op_id, operation in enumerate(graph.walk(), start=1)}
        text = writing.write(graph, list(weights), ids, varying)
    outputs = tuple(
        TensorSpec(o.name, x.dtype, x.shape) for o, x in zip(model.graph.output, graph.results, strict=True)
    )
    signature = Signature(_specs(weights), _specs(graph.arguments), outputs, varying, translated.constraints)
    used = {value.dtype for value in values}
    narrowest = next((dtype for dtype in DType if dtype.is_float and dtype in used), DType.F32)
    arrays = inputs.at_shapes(model.graph, arrays, translated.inputs.example_shapes)
    with storing(map(constants.array, weights.values()), put) as (blobs, shared_put):
        answers = reference.make(model, path, graph, signature, arrays, given, narrowest, shared_put)
        activity.begin("weights")
    return Imported(text, signature, OpTable(tuple(_describe(*each) for each in ids.items())), blobs.result(), answers)


def _specs(values: Iterable[OnnxValue]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(value.name, value.dtype, value.shape) for value in values)


def _describe(operation: Operation, op_id: int) -> Op:
    origin, shapes = operation.origin, tuple(result.shape for result in operation.results)
    return Op(op_id, origin.name, OP_PREFIX + operation.op, origin.scope, origin.source, shapes)
