"""Half precision is a way to store numbers. Arithmetic on them is done in float32."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from torch_mlir import ir

from dawn_dist.ir.graph import expressions, tensors
from dawn_dist.ir.graph.elements import HALVES
from dawn_dist.ir.graph.expressions import Apply, Load, Number, Reduce, Scalar, Tensor, unwidened
from dawn_dist.ir.graph.tensors import Computed
from dawn_dist.symbolic import indexing

_SEE_THE_FORMAT = ("arith.bitcast", "math.isnormal")
OPTIONAL = "optional"
"""As the predicate of an `arith.truncf`: it only ends an op that computes in float32, and is no cast of the model."""


def is_optional(truncation: ir.Operation) -> bool:
    """MLIR's `contract` flag allows a conversion to a half and back to be dropped."""
    is_to_a_half = str(truncation.result.type) in HALVES and str(truncation.operands[0].type) == "f32"
    return is_to_a_half and "contract" in str(truncation.attributes.get("fastmath"))


def computed_in_single(root: Scalar) -> Scalar:
    """Rounds the result, each cast that the model writes, and other conversions of what the kernel has not summed."""
    if not any(node.element in HALVES for node in expressions.walk(root)):
        return root

    @cache
    def wide(node: Scalar) -> Scalar:
        """The node, in float32 if it is a half."""
        if isinstance(node, Apply) and node.op in ("arith.extf", "arith.truncf", "arith.convertf", *_SEE_THE_FORMAT):
            (source,) = node.arguments
            if source.reduces and (node.predicate == OPTIONAL or (node.op, node.element) == ("arith.extf", "f32")):
                # A sum passes through its epilogue whole. These conversions are only the seams between fused ops.
                return wide(source)
            rounded = _converted(wide(source), source.element, node)
            if node.op in _SEE_THE_FORMAT:
                return _widened(replace(node, arguments=(rounded,)))
            return _widened(_converted(rounded, node.element, node))
        changed = node.map(wide, lambda size: size)
        if node.element not in HALVES or isinstance(node, Load):
            return _widened(changed)
        if isinstance(node, Apply) and node.op in ("arith.sitofp", "arith.uitofp") and node.operands[0].element != "i1":
            return _widened(_converted(replace(changed, element="f32"), node.element, node))
        if isinstance(changed, Reduce):
            return replace(changed, element="f32", start=Number("f32", changed.start.value))
        return replace(changed, element="f32")

    return _converted(wide(root), root.element, root)


def absorb_widening(order: Sequence[Tensor]) -> Sequence[Tensor]:
    """A matmul of float32 copies of half tensors reads those tensors instead, which a matrix unit can multiply."""
    for tensor in order:
        if isinstance(tensor, Computed) and tensor.is_contraction:
            tensor.redefine(_reading_halves(tensor.value, tensors.axes(tensor.shape)))
    return order


def _reading_halves(value: Scalar, extents: indexing.Extents) -> Scalar:
    def is_free(load: Load) -> bool:
        assert isinstance(load.tensor, Computed)
        source = unwidened(load.tensor.value)
        return isinstance(source, Load) and not source.operands and not load.tensor.stored

    def narrow(factor: Scalar) -> Scalar:
        inlined = tensors.inline(factor, expressions.all_extents(value, extents), is_free, lambda load: load)
        return inlined if unwidened(inlined) is not inlined else factor

    def change(node: Reduce) -> Reduce:
        return node.multiplying(map(narrow, node.value.operands)) if node.factors else node

    return expressions.with_reductions(value, extents, change)


def _widened(node: Scalar) -> Scalar:
    return _converted(node, "f32", node) if node.element in HALVES else node


def _converted(node: Scalar, element: str, origin: Scalar) -> Scalar:
    """To or from a half, it goes by way of float32."""
    if node.element == element:
        return node
    if unwidened(node).element == element:
        return unwidened(node)
    if "f32" not in (element, node.element):
        return _converted(_converted(node, "f32", origin), element, origin)
    grows = node.element in HALVES or element == "f64"
    return Apply(element, "arith.extf" if grows else "arith.truncf", (node,), origins=origin.origins)
