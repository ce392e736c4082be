"""Respells the nodes for which ONNX Runtime departs from the specification, with ops for which it does not.

This is for the reference alone, and shares nothing with the rules that lower those nodes.
"""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, inliner, numpy_helper, version_converter

from dawn_dist.frontends.onnx import files, functions

_OPSET = 13
"""From this one on, all the ops that are written here take integers, and `Pad` takes its widths as an operand."""
_QUANTISED = ("ConvInteger", "QLinearConv")
_WEIGHTS = {"Conv": 1, "ConvTranspose": 1, "ConvInteger": 1, "QLinearConv": 3}
_WINDOWS = ("AveragePool", "MaxPool", "LpPool", *_WEIGHTS)
_MASKED_SCORES = 2
"""The `qk_matmul_output_mode` that gives the scores after the mask."""


@dataclass
class _Writer:
    types: Mapping[str, int]
    numbers: Iterator[int]
    nodes: list[NodeProto] = field(default_factory=list)

    def name(self) -> str:
        return f"respelt {next(self.numbers)}"

    def __call__(self, op: str, *operands: Any, to: str = "", **attributes: Any) -> str:
        """Adds a node, whose result is named `to`. An operand that is no name is a constant."""
        names = [each if isinstance(each, str) else self.constant(np.asarray(each)) for each in operands]
        self.nodes.append(helper.make_node(op, names, [to or self.name()], **attributes))
        return str(self.nodes[-1].output[0])

    def constant(self, array: Any) -> str:
        return self("Constant", value=numpy_helper.from_array(array))

    def dtype(self, name: str) -> Any:
        return helper.tensor_dtype_to_np_dtype(self.types[name])

    def filled(self, like: str, number: float) -> str:
        return self("Expand", np.array(number, self.dtype(like)), self("Shape", like))

    def space(self, name: str, rank: int) -> str:
        return self("Gather", self("Shape", name), range(2, 2 + rank))

    def again(self, node: NodeProto, inputs: list[str], outputs: list[str], **changes: Any) -> str:
        """An attribute that is changed to None is dropped."""
        self.nodes.append(helper.make_node(node.op_type, inputs, outputs, **_attributes(node) | changes))
        return outputs[0]


def corrected(model: ModelProto) -> ModelProto:
    """A copy, or the model itself if it has no such node."""
    if not any(map(_may_depart, files.all_nodes(model))):
        return model
    model = inliner.inline_local_functions(model) if model.functions else copy.deepcopy(model)
    if functions.opsets_of(model)[""] < _OPSET:
        model = version_converter.convert_version(model, _OPSET)
    typed = files.all_graphs(onnx.shape_inference.infer_shapes(model))
    types = {v.name: v.type.tensor_type.elem_type for g in typed for v in (*g.input, *g.value_info, *g.output)}
    types |= {tensor.name: tensor.data_type for graph in typed for tensor in graph.initializer}
    numbers = itertools.count()
    # Inner graphs go first, as an outer one's nodes are copied.
    for graph in reversed(files.all_graphs(model)):
        write = _Writer(types, numbers)
        for node in graph.node:
            if correct := _correction(node):
                correct(node, write)
            else:
                write.nodes.append(copy.deepcopy(node))
        del graph.node[:]
        graph.node.extend(write.nodes)
    return model


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def _may_depart(node: NodeProto) -> bool:
    if node.op_type not in (*_WINDOWS, "Attention"):
        return False
    return any(each.ref_attr_name for each in node.attribute) or _correction(node) is not None


def _correction(node: NodeProto) -> Callable[[NodeProto, _Writer], None] | None:
    if functions.domain_of(node) or node.op_type not in (*_WINDOWS, "Attention"):
        return None
    given = _attributes(node)
    if node.op_type == "Attention":
        return _hide_scores if any(node.output[3:]) and given.get("qk_matmul_output_mode") == _MASKED_SCORES else None
    if not given.get("auto_pad", b"").startswith(b"SAME") or given.get("output_shape"):
        return None
    kernel = given.get("kernel_shape") or itertools.repeat(1)
    skips = any(stride > taps for stride, taps in zip(given.get("strides", ()), kernel, strict=False))
    if node.op_type == "ConvTranspose":
        return _lengthen if skips else None
    return _pad_beforehand if skips or max(given.get("dilations") or [1]) > 1 else None


def _pad_beforehand(node: NodeProto, write: _Writer) -> None:
    """ONNX Runtime works `SAME` padding out without the dilation, and lets it be negative."""
    given, (x, *others) = _attributes(node), node.input
    rank = len(given.get("strides") or given["dilations"])
    strides, dilations = (given.get(name) or [1] * rank for name in ("strides", "dilations"))
    kernel = given.get("kernel_shape") or write.space(node.input[_WEIGHTS[node.op_type]], rank)
    beyond_last_start = write("Mod", write("Sub", write.space(x, rank), 1), strides)
    total = write("Max", write("Sub", write("Mul", write("Sub", kernel, 1), dilations), beyond_last_start), 0)
    low = write("Div", write("Add", total, int(given["auto_pad"] == b"SAME_LOWER")), 2)
    widths = write("Concat", [0, 0], low, [0, 0], write("Sub", total, low), axis=0)

    def slide(operand: str, outputs: list[str], *fill: Any) -> str:
        padded = write("Pad", operand, widths, *fill)
        return write.again(node, [padded, *others], outputs, auto_pad=None, pads=None, ceil_mode=None)

    if node.op_type == "AveragePool" and not given.get("count_include_pad"):
        write("Div", slide(x, [write.name()]), slide(write.filled(x, 1), [write.name()]), to=node.output[0])
    elif node.op_type == "MaxPool":
        dtype = write.dtype(x)
        places = [write.name() for name in node.output[1:] if name]
        slide(x, [node.output[0], *places], np.array(np.iinfo(dtype).min if dtype.kind in "iu" else -np.inf, dtype))
        if places:
            order = [0, 1, *range(2, 2 + rank)[:: -1 if given.get("storage_order") else 1]]
            stored = write("Shape", write("Transpose", x, perm=order))
            own = write("Transpose", write("Reshape", write("Range", 0, write("Size", x), 1), stored), perm=order)
            table = write("Reshape", write("Transpose", write("Pad", own, widths), perm=order), [-1])
            write("Gather", table, places[0], to=node.output[1])
    else:
        slide(x, list(node.output), *(node.input[2:3] if node.op_type in _QUANTISED else ()))


def _lengthen(node: NodeProto, write: _Writer) -> None:
    """ONNX Runtime's `SAME` stops at the last tap, short of the input's size times the stride. More taps reach it."""
    given, (x, weight, *bias) = _attributes(node), node.input
    rank = len(strides := given["strides"])
    dilations, extra = given.get("dilations") or [1] * rank, given.get("output_padding") or [0] * rank
    reach = write("Add", write("Mul", write("Sub", write.space(weight, rank), 1), dilations), np.add(extra, 1))
    excess = write("Max", write("Sub", reach, strides), 0)
    start = write("Div", write("Add", excess, int(given["auto_pad"] == b"SAME_LOWER")), 2)
    longer = write("Pad", weight, [0] * (4 + rank) + strides)
    plain = dict.fromkeys(("auto_pad", "pads", "kernel_shape", "output_padding"))
    whole = write.again(node, [x, longer, *bias], [write.name()], **plain)
    end = write("Add", start, write("Mul", write.space(x, rank), strides))
    write("Slice", whole, start, end, range(2, 2 + rank), to=node.output[0])


def _hide_scores(node: NodeProto, write: _Writer) -> None:
    """ONNX Runtime hides a score with the lowest finite number. Operands of zeros show which scores it hides."""
    scores, probe, zero = write.name(), write.name(), np.zeros((), write.dtype(node.input[0]))
    write.again(node, list(node.input), [*node.output[:3], scores])
    kept = (TensorProto.BOOL, TensorProto.INT64)
    zeros = [write.filled(name, 0) if name and write.types[name] not in kept else name for name in node.input]
    write.again(node, zeros, [*(name and write.name() for name in node.output[:3]), probe])
    hidden = write("Where", write("Less", probe, zero), np.full_like(zero, -np.inf), zero)
    write("Add", scores, hidden, to=node.output[3])
