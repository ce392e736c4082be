"""An op's operands and attributes, in the terms of the op library."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch_mlir import ir

from dawn_dist.ir.graph import elements
from dawn_dist.lowerings.linalg import signs
from dawn_dist.lowerings.ops import lifting, sizes
from dawn_dist.lowerings.ops.tensors import Tensor
from dawn_dist.lowerings.ops.windows import Slide
from dawn_dist.lowerings.stablehlo.sizes import SizeReader
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size


class LiftedOperands:
    def __init__(self, op: ir.Operation) -> None:
        self.sizes = SizeReader(op)
        self._symbols: dict[str, Size] = {}

    def tensor(self, value: ir.Value) -> Tensor:
        shape, value = self._lifted(self.sizes.shape(value)), signs.without_sign(value)
        return Tensor(tuple(shape), elements.dtype(str(value.type.element_type)), value)

    def listed(self, value: ir.Value) -> list[Size]:
        """The elements of a tensor of sizes."""
        return self._lifted(self.sizes.listed(value))

    def _lifted(self, listed: Sequence[Size]) -> list[Size]:
        for name in sorted({name for size in listed for name in shapes.symbols(size)} - self._symbols.keys()):
            self._symbols[name] = lifting.size(*self.sizes.emit([shapes.symbol(name)]))
        return [shapes.substitute(size, self._symbols) for size in listed]


def have_known_types(*values: ir.Value) -> bool:
    return all(elements.is_known(str(signs.signless(value.type.element_type))) for value in values)


def numbers(op: ir.Operation, name: str, count: int, default: int = 1) -> list[int]:
    return list(op.attributes[name]) if name in op.attributes else [default] * count


def padding(op: ir.Operation, count: int) -> Sequence[Size]:
    """The low and the high amount of each axis in turn."""
    return np.ravel(op.attributes["padding"]).tolist() if count and "padding" in op.attributes else [0] * 2 * count


def slides(
    shape: Sequence[Size], kernel: Sequence[Size], steps: Sequence[Sequence[int]], ends: Sequence[Size]
) -> list[Slide]:
    """`steps` are the strides, the tensor's dilations and the window's. A window that does not fit gives nothing."""
    made = []
    for size, taps, stride, spacing, dilation, low, high in zip(
        shape, kernel, *steps, ends[::2], ends[1::2], strict=True
    ):
        slide = Slide(size, taps, stride, dilation, low, high, spacing=spacing)
        made.append(replace(slide, stated_count=sizes.maximum(shapes.upright(slide.steps + 1), 0)))
    return made
