"""What a model should answer: the outputs in its examples file, or else ONNX Runtime's. If the model is
dynamic, also ONNX Runtime's at other sizes.
"""

import copy
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from dawn_dist.errors import StageError
from dawn_dist.frontends import resizing, rounding
from dawn_dist.frontends.blame import blamed
from dawn_dist.frontends.imported import Put
from dawn_dist.frontends.onnx import departures, files
from dawn_dist.frontends.onnx.graphs import OnnxGraph, OnnxValue
from dawn_dist.plan import shapes
from dawn_dist.plan.model import DType, Reference, Signature
from dawn_dist.runtime.tensors import Array

_Run: TypeAlias = Callable[[Mapping[str, Array]], list[Array]]

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision", "softmax_precision")
_FATAL_ONLY = 4
_SUMS = frozenset({
    "ReduceSum", "ReduceMean", "ReduceSumSquare", "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "CumSum",
    "MatMul", "Gemm", "Einsum", "Conv", "GlobalAveragePool", "Softmax", "LogSoftmax", "LpNormalization",
    "LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization",
})  # fmt: skip


def runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime


def make(
    model: ModelProto,
    path: Path,
    graph: OnnxGraph,
    signature: Signature,
    inputs: Mapping[str, Array],
    given: Mapping[str, Array],
    dtype: DType,
    put: Put,
) -> Reference:
    """`dtype` is the narrowest floating type that the model computes in."""
    is_changed = _declare_dynamic(model, signature) | _sort_top_k(model)
    file = None if is_changed and not _is_huge(model) else path
    if (corrected := departures.corrected(model)) is not model:
        model, file = corrected, None
    long_sums = _long_sums(graph, signature)
    own = cache(lambda: _load(_rounding(model)) if dtype.is_half else _load(model, file))
    wide = cache(lambda: _load(_widened(model) if dtype.is_half else _summing_exactly(model, long_sums)))

    def answer(arrays: Sequence[Array], engine: Callable[[], tuple[_Run, str]] = own) -> list[Array]:
        feeds = dict(zip(inputs, arrays, strict=True))
        return engine()[0](_wide_inputs(feeds) if dtype.is_half else feeds)

    first = list(inputs.values())
    names = [output.name for output in model.graph.output]
    if lacking := [name for name in names if name not in given]:
        if any(name in given and name not in inputs for name in names):
            raise StageError(f"the examples file has some outputs, but not {', '.join(lacking)}", step="inputs")
        with blamed("running the model in ONNX Runtime", "reference"):
            outputs, framework = answer(first), own()[1]
    else:
        outputs, framework = [given[name] for name in names], "the examples file"
    may_round = dtype.is_half or long_sums
    both = rounding.Framework(answer, partial(answer, engine=wide), dtype) if may_round else None
    answers = itertools.chain([(first, outputs)], resizing.answers(signature, first, answer))
    found = tuple(rounding.example(*each, both, put) for each in answers)
    if not lacking and found[1:]:
        framework += f", and {own()[1]} at other sizes"
    return Reference(found, framework, dtype)


def _declare_dynamic(model: ModelProto, signature: Signature) -> bool:
    """ONNX Runtime holds a model to the sizes that it states. Whether `dynamic` has set some of them free."""
    declared = {each.name: each.type.tensor_type.shape.dim for each in model.graph.input}
    pairs = (pair for spec in signature.inputs for pair in zip(declared[spec.name], spec.shape, strict=False))
    for axis in (freed := [axis for axis, size in pairs if axis.dim_value > 0 and not isinstance(size, int)]):
        axis.Clear()
    for graph in files.all_graphs(model) if freed else ():
        for value in (*graph.output, *graph.value_info):
            value.type.tensor_type.ClearField("shape")
    return bool(freed)


def _sort_top_k(model: ModelProto) -> bool:
    """Where ONNX leaves the order of the top k open, a program sorts them. Whether any was left so."""
    attributes = (a for node in files.all_nodes(model) if node.op_type == "TopK" for a in node.attribute)
    for attribute in (unsorted := [a for a in attributes if a.name == "sorted" and not a.i]):
        attribute.i = 1
    return bool(unsorted)


def _long_sums(graph: OnnxGraph, signature: Signature) -> set[str]:
    """The kinds of op that have a long sum at the example's sizes."""

    def shapes_of(values: Iterable[OnnxValue | None]) -> list[list[int]]:
        sizes = ((shapes.substitute(n, signature.example_sizes) for n in v.shape) for v in filter(None, values))
        return [[size if isinstance(size, int) else 1 for size in shape] for shape in sizes]

    sums = (each for each in graph.walk() if each.op in _SUMS and each.results)
    return {each.op for each in sums if rounding.is_long_sum(shapes_of(each.operands), shapes_of(each.results)[0])}


def _load(model: ModelProto, path: Path | None = None) -> tuple[_Run, str]:
    """ONNX's own implementation answers for a model that ONNX Runtime cannot load, such as one of a newer opset."""
    engine = runtime()
    options = engine.SessionOptions()
    # Its optimisations change the arithmetic, and so does the way that it splits a sum among threads.
    options.graph_optimization_level = engine.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, _FATAL_ONLY
    # Packing would copy every weight for the sake of one call.
    options.add_session_config_entry("session.disable_prepacking", "1")
    start = partial(engine.InferenceSession, sess_options=options, providers=["CPUExecutionProvider"])
    session = None
    # From the file, it maps external data. It is stricter than Dawn about where that may be.
    with suppress(Exception):
        session = start(str(path)) if path else None
    try:
        session = session or start(_whole(model).SerializeToString())
    except Exception as refusal:
        return partial(_evaluate, _whole(model), refusal), f"the reference implementation of onnx {onnx.__version__}"
    return lambda inputs: session.run(None, dict(inputs)), f"onnxruntime {engine.__version__}"


def _is_huge(model: ModelProto) -> bool:
    return bool(sum(map(files.length, files.tensors(model))) > onnx.checker.MAXIMUM_PROTOBUF // 2)


def _whole(original: ModelProto) -> ModelProto:
    """A copy with all its data in it. Another thread may be reading the original's."""
    model = copy.deepcopy(original)
    for tensor in files.tensors(model):
        files.take_in(tensor)
    return model


def _evaluate(model: ModelProto, refusal: Exception, inputs: Mapping[str, Array]) -> list[Array]:
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        return list(map(np.asarray, ReferenceEvaluator(model).run(None, dict(inputs))))
    raise refusal


def _rounding(model: ModelProto) -> ModelProto:
    """On a CPU, ONNX Runtime keeps float32 from one half-precision node to the next, so the rounding is spelt out."""
    typed = onnx.shape_inference.infer_shapes(model).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*typed.value_info, *typed.output)}
    wide, nodes = _widened(model), []
    for node in wide.graph.node:
        nodes.append(copy.deepcopy(node))
        outputs = nodes[-1].output
        for place, name in enumerate(node.output):
            if types.get(name) in _HALVES:
                outputs[place], half = f"{name} unrounded", f"{name} rounded"
                nodes.append(helper.make_node("Cast", [outputs[place]], [half], to=types[name]))
                nodes.append(helper.make_node("Cast", [half], [name], to=TensorProto.FLOAT))
    del wide.graph.node[:]
    wide.graph.node.extend(nodes)
    return wide


def _wide_inputs(inputs: Mapping[str, Array]) -> dict[str, Array]:
    return {name: array.astype(np.float32) if array.dtype == np.float16 else array for name, array in inputs.items()}


def _summing_exactly(original: ModelProto, kinds: set[str]) -> ModelProto:
    """Each float32 node of these kinds computes in float64, and rounds once."""
    model, nodes = _whole(original), []
    typed = onnx.shape_inference.infer_shapes(model).graph
    values = (*typed.input, *typed.value_info, *typed.output)
    singles = {value.name for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT}
    singles |= {tensor.name for tensor in typed.initializer if tensor.data_type == TensorProto.FLOAT}
    for node in map(copy.deepcopy, model.graph.node):
        if node.op_type not in kinds or not singles.issuperset((node.input[0], node.output[0])):
            nodes.append(node)
            continue
        result = node.output[0]
        for place, name in enumerate(node.input):
            if name in singles:
                node.input[place] = f"{result} operand {place}"
                nodes.append(helper.make_node("Cast", [name], [node.input[place]], to=TensorProto.DOUBLE))
        node.output[0] = f"{result} unrounded"
        nodes += [node, helper.make_node("Cast", [node.output[0]], [result], to=TensorProto.FLOAT)]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def _widened(original: ModelProto) -> ModelProto:
    model = _whole(original)
    for tensor in files.tensors(model):
        if tensor.data_type in _HALVES:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for attribute in (attribute for node in files.all_nodes(model) for attribute in node.attribute):
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i in _HALVES:
            attribute.i = TensorProto.FLOAT
    for value in (
        value for graph in files.all_graphs(model) for value in (*graph.input, *graph.output, *graph.value_info)
    ):
        if value.type.tensor_type.elem_type in _HALVES:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    return model
