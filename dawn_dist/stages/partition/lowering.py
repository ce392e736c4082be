"""Visits the stored tensors in order, and gives each a place in memory and the launches that fill it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from torch_mlir import ir

from dawn_dist.errors import StageError
from dawn_dist.ir.graph import elements, expressions, half_precision, tensors
from dawn_dist.ir.graph.contractions import Contraction
from dawn_dist.ir.graph.expressions import Load, Number, Scalar, Tensor
from dawn_dist.ir.graph.tensors import COLUMN, ROW, Assembled, Attention, Computed, Count, Memory, Opaque, Padded
from dawn_dist.ir.linalg import nests
from dawn_dist.ir.linalg.nests import Nest
from dawn_dist.ir.mlir import calls
from dawn_dist.plan import codec, shapes
from dawn_dist.plan.binaries import Target
from dawn_dist.plan.launches import Append, Launch, Measurement
from dawn_dist.plan.shapes import Size, symbol
from dawn_dist.plan.triton_calls import TritonCall
from dawn_dist.stages.partition import canonicalise, empties
from dawn_dist.stages.partition.buffers import Buffers
from dawn_dist.stages.partition.fusion import Fusion, is_static
from dawn_dist.stages.partition.kv_caches import Found
from dawn_dist.stages.partition.launches import Kernels, is_flat, strided_view, whole_view
from dawn_dist.stages.partition.loops import Loops, step
from dawn_dist.symbolic import indexing
from dawn_dist.targets.backend import Backend

_SHORTEST_RUN = 8
"""A contraction checks its padding once for each run of adjacent elements. Shorter runs are padded beforehand."""


class Lowering:
    def __init__(
        self, fusion: Fusion, buffers: Buffers, backend: Backend, caches: Mapping[Tensor, Found], target: Target
    ) -> None:
        self.target = target
        self.fusion = fusion
        self.buffers = buffers
        self.backend = backend
        self.kernels = Kernels(backend.alignment)
        self.load: list[Launch] = []
        self.call: list[Launch] = []
        self.appends: list[Append] = []
        self._caches = caches
        self._placed: dict[Tensor, Memory | Padded] = {}
        self._flat: dict[Memory, Memory] = {}
        self._copies: dict[Hashable, Memory] = {}

    def lower(self, order: Sequence[Tensor], outputs: Sequence[Computed]) -> None:
        pieces = {piece.tensor for tensor in order if isinstance(tensor, Assembled) for piece in tensor.pieces}
        for tensor in order:
            is_stored = tensor in self.fusion.live and not (tensor in self.fusion.fused or tensor in pieces)
            if is_stored and tensor not in self._placed:
                self._placed[tensor] = self._place(tensor)
        grown = {cache.output: tensors.memory_of(self._placed[whole]) for whole, cache in self._caches.items()}
        for slot, memory in grown.items():
            self.buffers.make_output(memory, slot)
        for slot, output in enumerate(outputs):
            if slot not in grown:
                self.buffers.make_output(self._output(output), slot)

    def _place(self, tensor: Tensor) -> Memory | Padded:
        if isinstance(tensor, Memory):
            return tensor
        if isinstance(tensor, Padded) and tensor.count != 0:
            return replace(tensor, source=self._placed[tensor.source])
        if tensor.count == 0:
            return self._allocate(tensor)
        if isinstance(tensor, Count):
            return self._measure(tensor)
        if isinstance(tensor, Computed):
            value = self._inlined(tensor.value, tensors.axes(tensor.shape))
            if view := self._view(value, tensor.shape):
                return view
            nest, index = self._prepared(tensor.shape, value)
            return self._compute(nest, index, self._allocate(tensor, canonicalise.layout(nest, index)))
        if isinstance(tensor, Assembled):
            return self._assemble(tensor)
        if isinstance(tensor, Attention):
            return self._zero_without_keys(tensor, self._attend(tensor))
        assert isinstance(tensor, Opaque)
        # One launch makes them all, so a result that nothing reads is known at load if the others are.
        results = [self._allocate(result, like=tensor) for result in tensor.siblings]
        self._placed.update(zip(tensor.siblings, results, strict=True))
        if tensor.operation.name == "func.call":
            self._launch_triton(tensor, results)
        else:
            operands = [tensors.memory_of(self._placed[source]) for source in tensor.reads]
            self._add(self.kernels.launch_opaque(tensor, operands, results), results[0])
        return self._placed[tensor]

    def _launch_triton(self, launch: Opaque, results: Sequence[Memory]) -> None:
        """The kernel works in place, so each result starts as a copy of its operand."""
        op = launch.operation
        declared = ir.SymbolTable(op.parent.parent)[op.attributes["callee"].value]
        call = codec.decode(declared.attributes[calls.TRITON_CALL].value.encode(), TritonCall)
        if self.target.kind == "cpu":
            message = f"{call.name} is a Triton kernel, which only a GPU can run; choose a cuda or rocm target"
            raise StageError(message, op=next(iter(launch.origins), None))
        captured = (launch.captures.get(value) for value in op.operands)
        given = [tensors.memory_of(self._placed[each]) if isinstance(each, Tensor) else None for each in captured]
        reads = [self._row_major(each, launch.origins) for each in given[: -len(results)] if each]
        for first, result in zip(given[-len(results) :], results, strict=True):
            if first:
                self._compute(*self._prepared(first.shape, self._whole(first, launch.origins)), result)
        self._add(self.kernels.launch_triton(call, launch.origins, reads, results, self.target), results[0])

    def _row_major(self, view: Memory, origins: tuple[int, ...]) -> Memory:
        """And aligned, if need be as a copy."""
        in_order = zip(view.shape, view.strides, indexing.row_major(view.shape), strict=True)
        start = view.offset * elements.itemsize(view.element)
        if (
            all(size == 1 or stride == plain for size, stride, plain in in_order)
            and start % self.backend.alignment == 0
        ):
            return view
        return self._copy(self._whole(view, origins), tensors.axes(view.shape))

    def _whole(self, view: Memory, origins: tuple[int, ...]) -> Load:
        return replace(self._flatten(view, tensors.address(view.at(tensors.identity(view.shape)))), origins=origins)

    def _output(self, tensor: Computed) -> Memory:
        if tensor.count == 0:
            return self._allocate(tensor)
        value = self._inlined(tensor.value, tensors.axes(tensor.shape))
        view = self._view(value, tensor.shape)
        if view and self.buffers.can_be_output(view):
            return view
        return self._compute(*self._prepared(tensor.shape, value), self._allocate(tensor))

    def _measure(self, count: Count) -> Memory:
        memory = self._compute(*self._prepared((), self._inlined(count.value, {})), self._allocate(count))
        self.call[-1] = replace(self.call[-1], measures=Measurement(count.dimension, next(iter(count.origins), None)))
        return memory

    def _zero_without_keys(self, attention: Attention, output: Memory) -> Memory:
        if keys := empties.at_risk([attention.keys]):
            address = indexing.dot(tensors.identity(output.shape), output.strides)
            zeros = canonicalise.merged(Nest(tensors.axes(output.shape), Number(output.element, 0.0), address))
            self._add(self.kernels.launch_nest(zeros, output, [empties.none_left(keys)]), output)
        return output

    def _assemble(self, tensor: Assembled) -> Memory:
        pieces = [piece for piece in tensor.pieces if piece.tensor.count != 0]
        values = [self._inlined(piece.tensor.value, tensors.axes(piece.tensor.shape)) for piece in pieces]
        prepared = [self._prepared(piece.tensor.shape, value) for piece, value in zip(pieces, values, strict=True)]
        largest = max(range(len(pieces)), key=lambda number: indexing.estimate(pieces[number].tensor.count))
        order = canonicalise.layout(*prepared[largest])
        if cache := self._caches.get(tensor):
            order = sorted(range(len(tensor.shape)), key=lambda axis: axis != cache.axis)
            # The first piece is the input, so the next launch is its copy.
            self.appends.append(Append(cache.input, cache.output, cache.axis, len(self.call)))
        whole = self._allocate(tensor, order)
        for piece, (nest, index) in zip(pieces, prepared, strict=True):
            strides = tuple(stride * step for stride, step in zip(whole.strides, piece.steps, strict=True))
            self._compute(
                nest, index, replace(whole, strides=strides, offset=indexing.dot(piece.offsets, whole.strides))
            )
        return whole

    def _attend(self, attention: Attention) -> Memory:
        rank = len(attention.shape)
        batch = tensors.axes(attention.shape[:-2])
        # Heads go inside queries, where the projection that follows wants them.
        order = [*range(rank - 3), rank - 2, rank - 3, rank - 1] if rank > 2 else None
        output = self._allocate(attention, order)
        # With a modifier, the masks are arithmetic that the kernel does. Otherwise they are views like the rest.
        fused = (*attention.masks, attention.modifier) if attention.modifier else ()
        viewed: list[tuple[Scalar, tuple[Size, Size]]] = [*zip(attention.operands, attention.matrices, strict=True)]
        viewed += [(mask, attention.scores) for mask in attention.masks if not fused]
        viewed += [(attention.blocks, attention.grid)] if attention.blocks else []
        matrices = [{ROW: rows, COLUMN: columns} for _, (rows, columns) in viewed]
        loads = []
        for (operand, _), matrix in zip(viewed, matrices, strict=True):
            load = self._inlined(operand, batch | matrix)
            assert isinstance(load, Load)
            # A bias that comes from a table of positions has its heads innermost, and every layer would gather it.
            steps = (indexing.stride(tensors.address(load), loop) for loop in matrix)
            is_scattered = operand in attention.masks and {0, 1}.isdisjoint(steps)
            loads.append(load if is_flat(load) and not is_scattered else self._dense(load, batch | matrix))
        written = nests.AttentionNest(attention, output.strides).address
        # Grouped keys divide the head's index. With heads as two loops, they merely skip the inner one.
        loops = Loops([batch], [written, *map(tensors.address, loads)])
        loops.split()
        views = [
            self._strided(load, address, loops.group(0) | matrix)
            for load, matrix, address in zip(loads, matrices, loops.expressions[1:], strict=True)
        ]
        scores = dict(zip((ROW, COLUMN), attention.scores, strict=True))
        values = (half_precision.computed_in_single(self._inlined(value, batch | scores)) for value in fused)
        each = loops.group(0) | scores
        adjusted = [Nest(each, expressions.Rewriter(each).rewrite(value, loops.binding), 0) for value in values]
        result = whole_view(
            output, loops.expressions[0], loops.group(0) | dict(zip((ROW, COLUMN), attention.shape[-2:], strict=True))
        )
        self._add(self.kernels.launch_attention(attention, views, adjusted, result), output)
        return output

    def _strided(self, load: Load, address: Size, loops: indexing.Extents) -> Memory:
        """A view with an axis for each loop, if need be of a copy."""
        memory = replace(tensors.memory_of(load.tensor), origins=load.origins)
        if view := strided_view(memory, address, loops):
            return view
        dense = self._dense(self._flatten(memory, address), loops)
        return whole_view(tensors.memory_of(dense.tensor), tensors.address(dense), loops)

    def _inlined(self, value: Scalar, extents: indexing.Extents) -> Scalar:
        """`value` with all that is fused into it, reading only memory."""

        def place(load: Load) -> Load:
            placed = self._placed[load.tensor]
            moved = placed.at(load.index, load.origins + placed.origins * isinstance(placed, Padded))
            if isinstance(placed, Padded) or load.operands:
                return moved
            return replace(self._flatten(placed, tensors.address(moved)), origins=load.origins)

        return tensors.inline(value, extents, lambda load: load.tensor in self.fusion.fused, place)

    def _flatten(self, memory: Memory, address: Size) -> Load:
        """A load by address, which any later change of loops can follow."""
        if memory not in self._flat:
            self._flat[memory] = Memory((memory.span,), memory.element, memory.buffer, (1,), memory.offset)
        return self._flat[memory].at([address - memory.offset])

    def _view(self, value: Scalar, shape: Sequence[Size]) -> Memory | None:
        """A tensor that only rearranges memory in strides needs no kernel."""
        if not (isinstance(value, Load) and is_flat(value)):
            return None
        return strided_view(tensors.memory_of(value.tensor), tensors.address(value), tensors.by_axis(shape))

    def _prepared(self, shape: Sequence[Size], value: Scalar) -> tuple[Nest, list[Size]]:
        """A nest that computes `value`, with no output yet, and the index of the element that it computes."""
        nest, binding = canonicalise.split(Nest(tensors.axes(shape), half_precision.computed_in_single(value), 0))
        if contraction := Contraction.find(nest.value, nest.loops):
            nest = self._with_operands(nest, contraction)
        return nest, [shapes.substitute(position, binding) for position in tensors.identity(shape)]

    def _with_operands(self, nest: Nest, given: Contraction) -> Nest:
        """Decides which operand is on the right. That one has N, and is the weight where there is one."""

        def merit(each: Contraction) -> tuple[bool, bool, bool]:
            is_innermost = list(nest.loops)[-1:] == list(each.n)[-1:]
            return canonicalise.is_wide(each), self.buffers.is_constant(each.right.memory), is_innermost

        if (convolution := nest.depthwise) and not canonicalise.is_wide(convolution):
            return canonicalise.with_operands(nest, convolution, convolution.left.load, self._like_image(convolution))
        contraction = max(given, given.transposed(), key=merit)
        left = contraction.left.load
        if contraction.n and isinstance(left.tensor, Padded) and not self._has_long_runs(left, contraction.k):
            left = self._padded_in_memory(left, contraction.k)
        if contraction.n and indexing.strides(tensors.address(left), nest.extents, nest.extents) is None:
            left = self._dense(left, nest.extents)
        return canonicalise.with_operands(nest, contraction, left, contraction.right.load)

    def _like_image(self, convolution: Contraction) -> Load:
        """A depthwise convolution's weights, with their channels innermost if the image has them so."""
        weight, extents = convolution.right, convolution.loops | convolution.k
        inner = min((*convolution.batch, *convolution.slides), key=lambda loop: step(convolution.left.address, loop))
        if inner not in convolution.batch or indexing.stride(weight.address, inner) == 1:
            return weight.load
        return self._dense(weight.load, dict(sorted(extents.items(), key=lambda loop: loop[0] == inner)))

    @staticmethod
    def _has_long_runs(load: Load, k: indexing.Extents) -> bool:
        checked = tensors.padded_loops(load)
        return any(
            indexing.stride(tensors.address(load), loop) == 1 and indexing.estimate(extent) >= _SHORTEST_RUN
            for loop, extent in k.items()
            if loop not in checked
        )

    def _padded_in_memory(self, load: Load, k: indexing.Extents) -> Load:
        """The same load from a copy that holds the padding, with the axes that are summed over whole innermost."""
        padded = load.tensor
        assert isinstance(padded, Padded)
        summed = [
            axis not in padded.padded_axes and not shapes.symbols(position).isdisjoint(k)
            for axis, position in enumerate(load.sizes)
        ]
        order = sorted(range(len(summed)), key=summed.__getitem__)
        loops = {tensors.axis_name(axis): padded.shape[axis] for axis in order}
        copy = self._copy(padded.at(tensors.identity(padded.shape), load.origins), loops)
        address = indexing.dot((load.sizes[axis] for axis in order), copy.strides)
        return replace(self._flatten(copy, address), origins=load.origins)

    def _compute(self, nest: Nest, index: Sequence[Size], output: Memory) -> Memory:
        nest = replace(nest, address=output.offset + indexing.dot(index, output.strides))
        if terms := empties.terms(nest):
            stand_in = canonicalise.merged(empties.without_terms(nest))
            self._add(self.kernels.launch_nest(stand_in, output, [empties.none_left(terms)]), output)
        packs = self._packs(nest)
        nest = canonicalise.merged(nest, packs)
        if packs:
            nest = self._packed(nest)
        self._add(self.kernels.launch_nest(nest, output, terms), output)
        return output

    def _packs(self, nest: Nest) -> bool:
        """Packing pays for a weight, and for any operand that is used by more than one row."""
        if (matmul := nest.contraction) is None or not canonicalise.is_wide(matmul):
            return False
        return self.buffers.is_constant(matmul.right.memory) or bool(matmul.m)

    def _packed(self, nest: Nest) -> Nest:
        """The contraction, reading its right operand from panels in which it walks straight through memory."""
        matmul = nest.contraction
        assert matmul is not None
        right, address, width = matmul.right.load, matmul.right.address, self.backend.packing(matmul).panel
        is_strided = is_flat(right) and indexing.strides(address, nest.extents, nest.extents) is not None
        if width == 1 and is_strided and indexing.stride(address, list(matmul.k)[-1]) == 1:
            return nest
        column = max(reversed(matmul.n), key=lambda loop: min(indexing.estimate(matmul.n[loop]), width))
        columns = matmul.n[column]
        loops = {**matmul.around(column), "%panel": shapes.ceildiv(columns, width), **matmul.k, "%lane": width}
        # A last panel that is not full repeats the last column.
        source = shapes.minimum(symbol("%panel") * width + symbol("%lane"), columns - 1)
        element = expressions.Rewriter(loops).rewrite(right, {column: source})
        assert isinstance(element, Load)
        panels = self._copy(element, loops)
        place = {"%panel": symbol(column) // width, "%lane": symbol(column) % width}
        index = [place.get(loop, symbol(loop)) for loop in loops]
        return canonicalise.with_operands(nest, matmul, matmul.left.load, panels.at(index, right.origins))

    def _dense(self, load: Load, extents: indexing.Extents) -> Load:
        """The same elements, from a row-major copy with an axis for each loop that they depend on."""
        loops = {loop: extent for loop, extent in extents.items() if loop in load.symbols}
        copy = self._copy(load, loops)
        return replace(self._flatten(copy, indexing.dot(map(symbol, loops), copy.strides)), origins=load.origins)

    def _copy(self, load: Load, loops: dict[str, Size]) -> Memory:
        """A row-major tensor with an axis for each of `loops`. Asking for the same one again costs nothing."""
        shape, value = tuple(loops.values()), tensors.over_axes(load, loops)
        if (key := (value.label, shape)) not in self._copies:
            source, copy = tensors.memory_of(load.tensor), Computed(shape, load.element, value)
            is_constant = self.buffers.is_constant(source) and all(map(is_static, (source, load.tensor, copy)))
            output = self.buffers.allocate(shape, load.element, is_constant)
            self._copies[key] = self._compute(*self._prepared(shape, value), output)
        return self._copies[key]

    def _allocate(self, tensor: Tensor, order: Sequence[int] | None = None, like: Tensor | None = None) -> Memory:
        memory = self.buffers.allocate(tensor.shape, tensor.element, (like or tensor) in self.fusion.constant, order)
        return replace(memory, origins=tensor.origins)

    def _add(self, launch: Launch, output: Memory) -> None:
        (self.load if self.buffers.is_constant(output) else self.call).append(launch)
