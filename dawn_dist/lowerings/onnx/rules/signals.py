"""Fourier transforms, as matmuls with a matrix of sines. A last axis holds the real part, and any imaginary one."""

import math

from dawn_dist.ir.mlir.builder import Value, apply
from dawn_dist.lowerings.onnx.nodes import Node, rule
from dawn_dist.lowerings.ops import arrays, sizes
from dawn_dist.lowerings.ops.tensors import Index, Tensor, at, generate
from dawn_dist.plan.model import DType


def _transform(x: Tensor, axis: int, length: int, *, inverse: bool, one_sided: bool) -> Tensor:
    wide, half = arrays.widen(x), length // 2 + 1
    terms = sizes.minimum(x.shape[axis], half if inverse and one_sided else length)
    shape = (half if one_sided and not inverse else length, 1 if inverse and one_sided else 2)

    def entry(i: Index) -> Value:
        """Sines are cosines a quarter of a turn on, so the angle is counted in `4 * length` steps to the turn."""
        frequency, given, term, taken = map(at, i)
        steps = frequency * term % length * (4 if inverse else -4) + (taken - given) * length
        value = apply("math.cos", steps.cast("index_cast", "i64").cast("sitofp", "f64") * (math.pi / 2 / length))
        if inverse and one_sided:
            # Each term stands for its mirror image too, unless it is its own.
            value *= (~(term * 2 % length).equals(0)).cast("uitofp", "f64") + 1.0
        return value / float(length) if inverse else value

    matrix = arrays.cast(generate((*shape, terms, x.shape[-1]), DType.F64, entry), wide.dtype)

    def factors(i: Index, k: Index) -> tuple[Value, Value]:
        return wide[*arrays.replaced(i[:-1], axis, k[0]), k[1]], matrix[i[axis], i[-1], *k]

    result_shape = (*arrays.replaced(x.shape[:-1], axis, shape[0]), shape[1])
    return arrays.cast(arrays.contract(result_shape, matrix.shape[2:], wide.dtype, factors), x.dtype)


@rule("DFT")
def _dft(node: Node, x: Tensor, length: Tensor | None = None, along: Tensor | None = None) -> Tensor:
    axis = x.axis(along.number() if along else node.get("axis", -2))
    natural = 2 * (x.shape[axis] - 1) if node["inverse"] and node["onesided"] else x.shape[axis]
    size = length.number() if length else sizes.fixed(natural)
    return _transform(x, axis, size, inverse=node["inverse"], one_sided=node["onesided"])


@rule("STFT")
def _stft(node: Node, x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None) -> Tensor:
    x = arrays.reshape(x, (*x.shape[:2], -1))
    hop, size = step.number(), sizes.fixed(window.count if window else length.number() if length else x.shape[1])
    shape = (x.shape[0], (x.shape[1] - size) // hop + 1, size, x.shape[2])
    frames = arrays.view(x, shape, lambda i: (i[0], i[1] * hop + i[2], i[3]))
    frames = frames * arrays.on_axis(window, 2, 4) if window else frames
    return _transform(frames, 2, size, inverse=False, one_sided=node["onesided"])
