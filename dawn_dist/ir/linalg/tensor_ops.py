"""Reads the ops that make or rearrange a tensor without a Linalg body."""

from collections.abc import Callable, Mapping, Sequence

from torch_mlir import ir

from dawn_dist.ir.graph import expressions, tensors
from dawn_dist.ir.graph.expressions import Apply, Number, Scalar, Tensor
from dawn_dist.ir.graph.tensors import Assembled, Padded, Piece
from dawn_dist.ir.linalg import bodies, views
from dawn_dist.ir.linalg.bodies import IndescribableError
from dawn_dist.ir.linalg.reading import Reading
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size

_MOST_SELECTED = 4
"""Up to this many equal pieces, a concatenation is a choice between them, which fuses into its consumer."""


def _constant(reading: Reading, op: ir.Operation) -> Tensor:
    value = op.attributes["value"]
    if not (isinstance(value, ir.DenseElementsAttr) and value.is_splat):
        raise IndescribableError
    return reading.computed(op.result.type.shape, bodies.number(value.get_splat_value(), reading.origins))


def _empty(reading: Reading, op: ir.Operation) -> Tensor:
    if copied := [reading.tensors[operand] for operand in op.operands if operand in reading.tensors]:
        return copied[0]
    return reading.computed(reading.mixed(op.result.type.shape, iter(op.operands)), views.zero(op.result.type))


def _splat(reading: Reading, op: ir.Operation) -> Tensor:
    return reading.computed(
        reading.mixed(op.result.type.shape, iter(op.operands[1:])), reading.scope.values[op.operands[0]]
    )


def _generate(reading: Reading, op: ir.Operation) -> Tensor:
    shape = reading.mixed(op.result.type.shape, iter(op.operands))
    return reading.computed(shape, _element_at_index(reading, op, shape))


def _element_at_index(reading: Reading, op: ir.Operation, shape: Sequence[Size]) -> Scalar:
    """What a region yields whose arguments are an index in `shape`."""
    scope, block = reading.enter(tensors.axes(shape), ()), op.regions[0].blocks[0]
    for argument, position in zip(block.arguments, tensors.identity(shape), strict=True):
        scope.values[argument] = Number("index", position)
    (value,), conditions = scope.read_block(block, reading.origins)
    return scope.checked(value, conditions)


def _gather(reading: Reading, op: ir.Operation) -> Tensor:
    source, places = (reading.tensors[operand] for operand in op.operands)
    gathered, batch = list(op.attributes["gather_dims"]), places.shape[:-1]
    shape = (*batch, *(1 if axis in gathered else size for axis, size in enumerate(source.shape)))
    outer, index = tensors.identity(batch), list[Size | Scalar](tensors.identity(shape)[len(batch) :])
    for number, axis in enumerate(gathered):
        place: Scalar = places.at([*outer, number])
        is_index = place.element == "index"
        index[axis] = place if is_index else Apply("index", "arith.index_cast", (place,), origins=reading.origins)
    return _without_dropped_axes(
        reading, reading.computed(shape, reading.in_memory(source).at(index, reading.origins)), op
    )


def _bitcast(reading: Reading, op: ir.Operation) -> Tensor:
    source = reading.tensors[op.operands[0]]
    bits = source.at(tensors.identity(source.shape))
    element = bodies.element_of(op.result.type)
    return reading.computed(source.shape, Apply(element, "arith.bitcast", (bits,), origins=reading.origins))


def _from_elements(reading: Reading, op: ir.Operation) -> Tensor:
    shape = op.result.type.shape
    choices = [reading.scope.values[operand] for operand in op.operands]
    (position,) = views.reshaped([len(choices)], shape)
    return reading.computed(shape, views.choice(position, choices, reading.origins))


def _cast(reading: Reading, op: ir.Operation) -> Tensor:
    source = reading.tensors[op.operands[0]]
    stated = zip(op.result.type.shape, source.shape, strict=True)
    shape = [size if ir.ShapedType.is_dynamic_size(static) else static for static, size in stated]
    reading.agree(shape, source.shape, "the tensor that it casts")
    return reading.view(source, shape, tensors.identity(shape))


def _reshaped(reading: Reading, op: ir.Operation, shape: Sequence[Size]) -> Tensor:
    source = reading.tensors[op.operands[0]]
    reading.agree([shapes.product(shape)], [source.count], "the flattened tensor that it reshapes")
    if source.count == 0:
        return reading.computed(shape, views.zero(op.result.type))
    return reading.view(source, shape, views.reshaped(source.shape, shape))


def _collapse_shape(reading: Reading, op: ir.Operation) -> Tensor:
    shape = reading.tensors[op.operands[0]].shape
    groups = op.attributes["reassociation"]
    return _reshaped(reading, op, [shapes.product(shape[axis.value] for axis in group) for group in groups])


def _expand_shape(reading: Reading, op: ir.Operation) -> Tensor:
    return _reshaped(reading, op, reading.mixed(op.attributes["static_output_shape"], iter(op.operands[1:])))


def _reshape(reading: Reading, op: ir.Operation) -> Tensor:
    listed = op.operands[1].owner.operation
    if listed.name == "arith.constant":
        return _reshaped(reading, op, list(listed.attributes["value"]))
    if listed.name != "tensor.from_elements":
        return _reshaped(reading, op, reading.static_shape(op.result))
    return _reshaped(reading, op, [reading.size(size) for size in listed.operands])


def slice_of(
    reading: Reading, op: ir.Operation, first: int
) -> tuple[list[Size | Scalar], tuple[Size, ...], tuple[Size, ...]]:
    """Its offsets, sizes and steps. An offset that comes from data stays a `Scalar`."""
    dynamic = iter(op.operands[first:])

    def offset(value: ir.Value) -> Size | Scalar:
        scalar = reading.scope.values[value]
        return scalar if any(expressions.loads(scalar)) else reading.size(value)

    offsets = [
        offset(next(dynamic)) if ir.ShapedType.is_dynamic_size(n) else n for n in op.attributes["static_offsets"]
    ]
    sizes, steps = (reading.mixed(op.attributes[f"static_{part}"], dynamic) for part in ("sizes", "strides"))
    return offsets, sizes, steps


def _extract_slice(reading: Reading, op: ir.Operation) -> Tensor:
    source, (offsets, sizes, steps) = reading.tensors[op.operands[0]], slice_of(reading, op, 1)
    index = [
        Apply("index", "arith.addi", (start, Number("index", step * i)), origins=reading.origins)
        if isinstance(start, Scalar)
        else start + step * i
        for start, step, i in zip(offsets, steps, tensors.identity(sizes), strict=True)
    ]
    gathers = any(isinstance(position, Scalar) for position in index)
    value = reading.in_memory(source).at(index, reading.origins) if gathers else source.at(index)
    return _without_dropped_axes(reading, reading.computed(sizes, value), op)


def _without_dropped_axes(reading: Reading, whole: Tensor, op: ir.Operation) -> Tensor:
    shape = views.without_dropped_axes(whole.shape, op.result.type.shape)
    return whole if shape == whole.shape else reading.view(whole, shape, views.reshaped(whole.shape, shape))


def _insert_slice(reading: Reading, op: ir.Operation) -> Tensor:
    source, target = (reading.tensors[operand] for operand in op.operands[:2])
    if source.count == 0:
        return target
    starts, sizes, steps = slice_of(reading, op, 2)
    offsets, rank = tuple(start for start in starts if not isinstance(start, Scalar)), len(sizes)
    if len(offsets) < rank:
        raise IndescribableError
    whole = Piece(reading.copy(target), (0,) * rank, (1,) * rank)
    inserted = reading.computed(sizes, source.at(views.reshaped(source.shape, sizes)), stored=True)
    return reading.add(Assembled(target.shape, target.element, (whole, Piece(inserted, offsets, steps))))


def _concat(reading: Reading, op: ir.Operation) -> Tensor:
    axis = op.attributes["dim"].value
    sources = [reading.tensors[operand] for operand in op.operands]
    first = sources[0]
    lengths = [source.shape[axis] for source in sources]
    shape = (*first.shape[:axis], shapes.total(lengths), *first.shape[axis + 1 :])
    if len(sources) <= _MOST_SELECTED and len(set(lengths)) == 1 and first.count != 0:
        index = list(tensors.identity(shape))
        which, index[axis] = index[axis] // lengths[0], index[axis] % lengths[0]
        return reading.computed(shape, views.choice(which, [source.at(index) for source in sources], reading.origins))
    pieces = []
    for number, source in enumerate(sources):
        offsets = tuple(shapes.total(lengths[:number]) if a == axis else 0 for a in range(len(shape)))
        pieces.append(Piece(reading.copy(source), offsets, (1,) * len(shape)))
    return reading.add(Assembled(shape, first.element, tuple(pieces)))


def _pad(reading: Reading, op: ir.Operation) -> Tensor:
    source, dynamic = reading.tensors[op.operands[0]], iter(op.operands[1:])
    low, high = (reading.mixed(op.attributes[f"static_{end}"], dynamic) for end in ("low", "high"))
    shape = tuple(map(shapes.total, zip(low, source.shape, high, strict=True)))
    fill = _element_at_index(reading, op, shape)
    if source.count == 0:
        return reading.computed(shape, fill)
    if shape == source.shape and not any(low):
        return source
    if isinstance(fill, Number) and not fill.sizes:
        return reading.add(Padded(shape, source.element, reading.in_memory(source), low, fill))
    # The source's element comes from a padded load, which is safe at any index.
    index = tensors.identity(shape)
    value: Scalar = reading.add(
        Padded(shape, source.element, reading.in_memory(source), low, views.zero(op.result.type))
    ).at(index)
    for position, start, size, whole in zip(index, low, source.shape, shape, strict=True):
        if (start, size) != (0, whole):
            value = views.where_within(position - start, size, value, fill, reading.origins)
    return reading.computed(shape, value)


READERS: Mapping[str, Callable[[Reading, ir.Operation], Tensor]] = {
    "arith.constant": _constant,
    "tensor.empty": _empty,
    "bufferization.alloc_tensor": _empty,
    "tensor.splat": _splat,
    "tensor.generate": _generate,
    "tensor.gather": _gather,
    "tensor.cast": _cast,
    "tensor.bitcast": _bitcast,
    "tensor.collapse_shape": _collapse_shape,
    "tensor.expand_shape": _expand_shape,
    "tensor.reshape": _reshape,
    "tensor.extract_slice": _extract_slice,
    "tensor.insert_slice": _insert_slice,
    "tensor.concat": _concat,
    "tensor.pad": _pad,
    "tensor.from_elements": _from_elements,
}
