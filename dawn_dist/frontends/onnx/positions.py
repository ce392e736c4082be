"""Indices that count up to a dynamic size, as a model's positions do. A table that they index bounds that size."""

from dawn_dist.frontends.onnx.graphs import OnnxValue
from dawn_dist.lowerings.ops import sizes
from dawn_dist.plan.shapes import Expr, Size

_KEEPING_ALL = ("Expand", "Flatten", "Reshape", "Squeeze", "Tile", "Transpose", "Unsqueeze")


def hold_within(indices: OnnxValue, rows: Size) -> None:
    """The kernel checks each index anyway, but its error cannot name the dimension."""
    if isinstance(largest := _largest(indices), Expr):
        sizes.insist("le", largest + 1, rows)


def _largest(value: OnnxValue | None) -> Size | None:
    if value is None or value.dtype.is_float:
        return None
    if value.known is not None:
        return value.known.item() if value.known.size == 1 else None
    if (operation := value.operation) is None:
        return None
    match operation.op, operation.operands:
        case op, [source, *_] if op in _KEEPING_ALL:
            return _largest(source)
        case "Range", [_, limit, step] if _largest(step) == 1 and (end := _largest(limit)) is not None:
            return end - 1
        case "Add", [OnnxValue() as left, OnnxValue() as right] if () in (left.shape, right.shape):
            first, second = _largest(left), _largest(right)
            return None if first is None or second is None else first + second
    return None
