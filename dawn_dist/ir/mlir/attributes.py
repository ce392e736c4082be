"""Dawn's own attributes, which say what MLIR's types cannot. They hold shape expressions as strings."""

from collections.abc import Iterable, Sequence

from torch_mlir import ir

from dawn_dist.errors import StageError
from dawn_dist.plan import shapes
from dawn_dist.plan.model import Constraint, Dimension
from dawn_dist.plan.shapes import Size
from dawn_dist.symbolic import indexing

SHAPE = "dawn.shape"
"""On an argument or result with a dynamic type: its sizes."""
SHAPES = "dawn.shapes"
"""On an imported op with dynamic results: the sizes of each."""
DIMENSIONS = "dawn.dimensions"
"""On a model's function: for each dimension its example value, and its largest if it has one."""
CONSTRAINTS = "dawn.constraints"
"""On a model's function: sizes that are not zero in any call, since the signature refuses the others."""
REDUCER = "dawn.reducer"
"""On JAX's custom call for a window of a dynamic size: the text of the function that combines two elements."""
STRIDES = "dawn.strides"
"""On a kernel's argument or result that is not row-major: its strides, in elements."""
ALIGNMENT = "dawn.alignment"
"""On one whose start is less aligned than the target's widest access: the bytes that it is a multiple of."""


def sizes_attribute(sizes: Iterable[Size]) -> ir.StringAttr:
    return ir.StringAttr.get("; ".join(map(str, sizes)))


def state_dimensions(
    function: ir.OpView, dimensions: Iterable[Dimension], constraints: Sequence[Constraint] = ()
) -> None:
    ends = {d.name: sizes_attribute(filter(None, (d.example, d.maximum))) for d in dimensions}
    function.attributes[DIMENSIONS] = ir.DictAttr.get(ends)
    if constraints:
        function.attributes[CONSTRAINTS] = sizes_attribute(each.holds for each in constraints)


def read_sizes(attribute: ir.StringAttr) -> tuple[Size, ...]:
    return tuple(shapes.parse(size) for size in attribute.value.split(";") if size)


def layout_attributes(
    shape: Sequence[Size], strides: Sequence[Size] | None = None, alignment: int | None = None
) -> ir.DictAttr:
    """For an argument or a result: what its type leaves unsaid."""
    attributes = {}
    if any(map(shapes.symbols, shape)):
        attributes[SHAPE] = sizes_attribute(shape)
    if strides is not None and tuple(strides) != indexing.row_major(shape):
        attributes[STRIDES] = sizes_attribute(strides)
    if alignment is not None:
        attributes[ALIGNMENT] = sizes_attribute([alignment])
    return ir.DictAttr.get(attributes)


def read_layouts(function: ir.OpView, side: str) -> list[tuple[tuple[Size, ...], tuple[Size, ...]]]:
    """The shape and strides of each tensor that a function takes (`arg`) or returns (`res`)."""
    layouts = []
    for kind, attributes in _tensors(function, side):
        if SHAPE not in attributes and not kind.has_static_shape:
            raise StageError(f"a {kind} in the signature of a function needs the attribute {SHAPE}")
        shape = read_sizes(attributes[SHAPE]) if SHAPE in attributes else tuple(kind.shape)
        strides = read_sizes(attributes[STRIDES]) if STRIDES in attributes else indexing.row_major(shape)
        layouts.append((shape, strides))
    return layouts


def read_alignments(function: ir.OpView, usual: int) -> list[int]:
    """Of each tensor that a function takes, and then of each that it returns."""
    stated = (attributes for side in ("arg", "res") for _, attributes in _tensors(function, side))
    return [int(attributes[ALIGNMENT].value) if ALIGNMENT in attributes else usual for attributes in stated]


def _tensors(function: ir.OpView, side: str) -> list[tuple[ir.Type, ir.DictAttr]]:
    signature = function.attributes["function_type"].value
    kinds = signature.inputs if side == "arg" else signature.results
    stated = function.attributes.get(f"{side}_attrs") or [{}] * len(kinds)
    return [pair for pair in zip(kinds, stated, strict=True) if isinstance(pair[0], ir.RankedTensorType)]
