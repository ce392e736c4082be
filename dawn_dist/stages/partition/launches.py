"""Turns nests over the model's buffers into canonical kernels, and launches that bind them to those buffers."""

import hashlib
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from dawn_dist.ir.graph import elements, expressions, tensors
from dawn_dist.ir.graph.expressions import Load, Number, Scalar, Tensor
from dawn_dist.ir.graph.tensors import Attention, Memory, Opaque, Padded
from dawn_dist.ir.linalg import writer
from dawn_dist.ir.linalg.nests import Nest
from dawn_dist.ir.linalg.reader import dimension_name
from dawn_dist.plan import shapes
from dawn_dist.plan.binaries import Target
from dawn_dist.plan.launches import Argument, Configuration, Kernel, KernelClass, Launch
from dawn_dist.plan.shapes import Size, symbol
from dawn_dist.plan.triton_calls import TritonCall
from dawn_dist.stages.partition import empties, triton_launches
from dawn_dist.symbolic import indexing


class Kernels:
    """The model's distinct kernels. Each is written once, however often it is launched."""

    def __init__(self, alignment: int) -> None:
        self._alignment = alignment
        self.texts: dict[Kernel, str] = {}
        self.configurations: dict[str, str] = {}
        """The TTIR of Triton kernels' other configurations, by id."""
        self._known: dict[object, Kernel] = {}
        self._parameters: dict[Hashable, Tensor] = {}

    def launch_nest(self, nest: Nest, output: Memory, when: Sequence[Size] = ()) -> Launch:
        binder = _Binder(self._parameters, self._alignment, (*empties.at_risk(nest.loops.values()), *when))
        loops, value = binder.loops(nest), binder.value(nest)
        written = whole_view(output, nest.address, nest.loops)
        signature = binder.signature([written])
        canonical = Nest(loops, value, indexing.dot(map(symbol, loops), signature.writes[0].strides))
        kernel = self._kernel(
            (expressions.structure(value), signature), canonical.kind, lambda: writer.write_nest(canonical, signature)
        )
        origins = [node.origins for node in expressions.walk(value)]
        # The result's position also stands for the store, and so for the op that wanted it stored.
        origins[-1] = tuple(dict.fromkeys(origins[-1] + output.origins))
        return binder.launch(kernel, [written], origins)

    def launch_attention(
        self, attention: Attention, operands: Sequence[Memory], fused: Sequence[Nest], output: Memory
    ) -> Launch:
        """`fused` is as `writer.write_attention` has it. What that reads goes before the blocks."""
        binder = _Binder(self._parameters, self._alignment, empties.at_risk((*attention.shape, attention.keys)))
        has_blocks = attention.blocks is not None
        for operand in operands[: len(operands) - has_blocks]:
            binder.read(operand)
        bound = [Nest(binder.loops(nest), binder.value(nest), 0) for nest in fused]
        if has_blocks:
            binder.read(operands[-1])
        signature, flags = binder.signature([output]), (attention.scale, attention.causal, attention.masking)
        structure = (flags, signature, has_blocks, *(expressions.structure(nest.value) for nest in bound))
        kernel = self._kernel(
            structure, KernelClass.ATTENTION, lambda: writer.write_attention(*flags, signature, bound, has_blocks)
        )
        origins = attention.origins + tuple(origin for operand in operands for origin in operand.origins)
        inner = [node.origins or attention.origins for nest in bound for node in expressions.walk(nest.value)]
        return binder.launch(kernel, [output], [tuple(dict.fromkeys(origins)), *inner])

    def launch_opaque(self, opaque: Opaque, operands: Sequence[Memory], outputs: Sequence[Memory]) -> Launch:
        binder = _Binder(self._parameters, self._alignment)
        for operand in operands:
            binder.read(operand)
        captures: dict[object, Tensor | Number] = {
            value: replace(capture, value=binder.rename(capture.sizes[0]))
            if isinstance(capture, Number) and capture.sizes
            else capture
            for value, capture in opaque.captures.items()
        }
        text = writer.write_opaque(opaque.operation, captures, binder.signature(outputs))
        origins = [opaque.origins, *writer.opaque_origins(opaque.operation)[1:]]
        return binder.launch(self._kernel(text, KernelClass.GENERAL, lambda: text), outputs, origins)

    def launch_triton(
        self, call: TritonCall, op: tuple[int, ...], reads: Sequence[Memory], writes: Sequence[Memory], target: Target
    ) -> Launch:
        binder = _Binder(self._parameters, self._alignment)
        for operand in reads:
            binder.read(operand)
        kernel = self._kernel(call.text, KernelClass.TRITON, lambda: call.text)
        launch = binder.launch(kernel, writes, [(own, *op) for own in call.ops])
        others = []
        for other in call.alternatives:
            text = hashlib.sha256(other.text.encode()).hexdigest()[:12]
            self.configurations |= {} if other.dropped else {text: other.text}
            given = tuple(triton_launches.parameters(other, target))
            others.append(Configuration(other.name, text, other.grid, given, other.dropped))
        parameters = tuple(triton_launches.parameters(call, target))
        return replace(launch, grid=call.grid, parameters=parameters, configurations=tuple(others))

    def _kernel(self, structure: object, kind: KernelClass, write: Callable[[], str]) -> Kernel:
        if structure not in self._known:
            text = write()
            self._known[structure] = Kernel(hashlib.sha256(text.encode()).hexdigest()[:12], kind)
            self.texts[self._known[structure]] = text
        return self._known[structure]


def strided_view(memory: Memory, address: Size, loops: indexing.Extents) -> Memory | None:
    """The elements at `address` in the buffer of `memory`, with an axis for each loop."""
    strides = indexing.strides(address, loops, loops)
    if strides is None or not all(indexing.at_most(0, stride, {}) for stride in strides):
        return None
    return whole_view(memory, address, loops)


def whole_view(memory: Memory, address: Size, loops: indexing.Extents) -> Memory:
    """The same, of a tensor that was laid out for these loops. Its strides are products of sizes, so not negative."""
    strides = indexing.strides(address, loops, loops)
    assert strides is not None, "splitting and merging loops keeps a tensor strided"
    return replace(memory, shape=tuple(loops.values()), strides=strides, offset=indexing.start(address, loops))


def is_flat(load: Load) -> bool:
    """Whether the load has been reduced to an address, and may be given any view that holds it."""
    return isinstance(load.tensor, Memory) and len(load.index) == 1 and not load.operands


class _Binder:
    """Collects one launch's views and dimensions, and gives the kernel's names for them."""

    def __init__(self, parameters: dict[Hashable, Tensor], alignment: int, when: tuple[Size, ...] = ()) -> None:
        self._alignment, self._when = alignment, when
        # Shared between launches, so that equal kernels mention the very same parameters.
        self._parameters = parameters
        self._reads: list[tuple[Memory, Memory]] = []
        self._dimensions: dict[str, Size] = {}

    def rename(self, size: Size) -> Size:
        for name in sorted(shapes.symbols(size)):
            if not name.startswith("%") and name not in self._dimensions:
                self._dimensions[name] = symbol(dimension_name(len(self._dimensions))) - empties.excess(
                    name, self._when
                )
        return shapes.substitute(size, self._dimensions)

    def read(self, view: Memory) -> Memory:
        self._reads.append((view, self._parameter(view, len(self._reads))))
        return self._reads[-1][1]

    def loops(self, nest: Nest) -> dict[str, Size]:
        return {loop: self.rename(extent) for loop, extent in nest.loops.items()}

    def value(self, nest: Nest) -> Scalar:
        return expressions.Rewriter(nest.extents, lambda node: self._bind(node, nest.extents)).rewrite(nest.value, {})

    def _bind(self, node: Scalar, extents: indexing.Extents) -> Scalar:
        if isinstance(node, Load):
            node = self._bind_load(node, extents)
        return node.map(lambda operand: operand, self.rename)

    def signature(self, writes: Sequence[Memory]) -> writer.KernelSignature:
        written = tuple(self._parameter(view, len(self._reads) + number) for number, view in enumerate(writes))
        views = (*(view for view, _ in self._reads), *writes)
        starts = (shapes.terms(view.offset * elements.itemsize(view.element)).values() for view in views)
        alignments = (math.gcd(self._alignment, *factors) for factors in starts)
        lesser = tuple(alignment if alignment < self._alignment else None for alignment in alignments)
        return writer.KernelSignature(
            tuple(parameter for _, parameter in self._reads), written, len(self._dimensions), lesser
        )

    def launch(self, kernel: Kernel, writes: Sequence[Memory], origins: Sequence[tuple[int, ...]]) -> Launch:
        def argument(view: Memory) -> Argument:
            return Argument(view.buffer, elements.dtype(view.element), view.offset, view.shape, view.strides)

        reads = tuple(argument(view) for view, _ in self._reads)
        dims = tuple(symbol(name) + empties.excess(name, self._when) for name in self._dimensions)
        return Launch(kernel.id, reads, tuple(map(argument, writes)), dims, tuple(origins), self._when)

    def _bind_load(self, load: Load, extents: indexing.Extents) -> Load:
        memory = tensors.memory_of(load.tensor)
        if is_flat(load):
            address = tensors.address(load)
            used = {loop: extent for loop, extent in extents.items() if loop in load.symbols}
            if view := strided_view(memory, address, used):
                return self.read(view).at(list(map(symbol, used)), load.origins)
        parameter: Tensor = self.read(memory)
        if isinstance(padded := load.tensor, Padded):
            shape, low = (tuple(map(self.rename, sizes)) for sizes in (padded.shape, padded.low))
            fresh = Padded(shape, padded.element, parameter, low, padded.fill)
            parameter = self._parameters.setdefault((parameter, shape, low, padded.fill.label), fresh)
        return parameter.at(load.index, load.origins)

    def _parameter(self, view: Memory, number: int) -> Memory:
        shape, strides = (tuple(map(self.rename, sizes)) for sizes in (view.shape, view.strides))
        # Nothing steps along an axis of size 1, so its stride must not tell kernels apart.
        plain = indexing.row_major(shape)
        strides = tuple(p if size == 1 else s for size, s, p in zip(shape, strides, plain, strict=True))
        key = (shape, view.element, number, strides)
        parameter = self._parameters.setdefault(key, Memory(*key))
        assert isinstance(parameter, Memory)
        return parameter
