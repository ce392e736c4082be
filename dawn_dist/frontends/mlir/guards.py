"""What a file in the torch dialect says of its inputs' symbolic sizes becomes assertions, which each call checks.

PyTorch exported the model for those sizes alone, so at any other it may have taken another branch.
"""

from torch_mlir import ir

from dawn_dist.ir.mlir import builder, modules
from dawn_dist.ir.mlir.builder import create

_BINDING, _SYMBOL = "torch.bind_symbolic_shape", "torch.symbolic_int"
_OPERATORS = {
    ir.AffineAddExpr: "add",
    ir.AffineMulExpr: "mul",
    ir.AffineFloorDivExpr: "floordiv",
    ir.AffineModExpr: "remainder",
}
_INVERSES = {ir.AffineAddExpr: "sub", ir.AffineMulExpr: "floordiv"}
_UNCHECKED_MINIMUM = 2
"""PyTorch traces every dynamic size as 2 or more, and its own exported programs take 0 and 1 all the same."""
_NO_MAXIMUM = 1 << 40

_Values = dict[ir.Value, ir.Value]


def assert_symbolic_sizes(module: ir.Module, entry: ir.Block) -> None:
    """Also removes the ops that state them, from every function."""
    inputs = list(entry.arguments)
    bindings = [op for op in modules.find(module, _BINDING.__eq__) if op.operands[0] in inputs]
    if bindings:
        with ir.InsertionPoint(entry.operations[0]):
            _assert_all(bindings)
    for name in (_BINDING, _SYMBOL):
        for op in modules.find(module, name.__eq__):
            op.erase()


def _assert_all(bindings: list[ir.Operation]) -> None:
    values: _Values = {}
    axes = []
    for op in bindings:
        tensor, *symbols = op.operands
        for axis, expression in enumerate(op.attributes["shape_expressions"].value.results):
            if not isinstance(expression, ir.AffineConstantExpr):
                with op.location:
                    size = _apply("size", tensor, _constant(axis))
                    if not _solve(expression, size, symbols, values) or _is_product(expression):
                        axes.append((op.location, axis, expression, size, symbols))
    for location, axis, expression, size, symbols in axes:
        with location:
            if (stated := _evaluate(expression, symbols, values)) is not None:
                _assert("eq", size, stated, f"the file ties the size of axis {axis} to its symbolic sizes")
    for symbol, value in values.items():
        if isinstance(symbol.owner, ir.Block) or symbol.owner.name != _SYMBOL:
            continue
        name, least, most = (symbol.owner.attributes[key].value for key in ("symbol_name", "min_val", "max_val"))
        with symbol.owner.location:
            if least > _UNCHECKED_MINIMUM:
                _assert("ge", value, _constant(least), f"it was exported for sizes with {name} >= {least}")
            if most < _NO_MAXIMUM:
                _assert("le", value, _constant(most), f"it was exported for sizes with {name} <= {most}")


def _is_product(expression: ir.AffineExpr) -> bool:
    """Whether some sizes are not of this form, whatever its symbol is."""
    is_sum = isinstance(expression, ir.AffineAddExpr)
    return _is_product(expression.lhs) if is_sum else isinstance(expression, ir.AffineMulExpr)


def _solve(expression: ir.AffineExpr, size: ir.Value, symbols: list[ir.Value], values: _Values) -> bool:
    """Whether this size is the first to tell a symbol's value."""
    if isinstance(expression, ir.AffineSymbolExpr):
        is_new = symbols[expression.position] not in values
        values.setdefault(symbols[expression.position], size)
        return is_new
    if type(expression) in _INVERSES and isinstance(expression.rhs, ir.AffineConstantExpr):
        undone = _apply(_INVERSES[type(expression)], size, _constant(expression.rhs.value))
        return _solve(expression.lhs, undone, symbols, values)
    return False


def _evaluate(expression: ir.AffineExpr, symbols: list[ir.Value], values: _Values) -> ir.Value | None:
    if isinstance(expression, ir.AffineConstantExpr):
        return _constant(expression.value)
    if isinstance(expression, ir.AffineSymbolExpr):
        return values.get(symbols[expression.position])
    if type(expression) not in _OPERATORS:
        return None
    left, right = (_evaluate(side, symbols, values) for side in (expression.lhs, expression.rhs))
    return None if left is None or right is None else _apply(_OPERATORS[type(expression)], left, right)


def _constant(number: int) -> ir.Value:
    kind = ir.Type.parse("!torch.int")
    return create("torch.constant.int", results=[kind], value=builder.integer_attribute(number)).result


def _apply(operator: str, left: ir.Value, right: ir.Value, kind: str = "!torch.int") -> ir.Value:
    return create(f"torch.aten.{operator}.int", [left, right], [ir.Type.parse(kind)]).result


def _assert(relation: str, left: ir.Value, right: ir.Value, message: str) -> None:
    create("torch.runtime.assert", [_apply(relation, left, right, "!torch.bool")], message=ir.StringAttr.get(message))
