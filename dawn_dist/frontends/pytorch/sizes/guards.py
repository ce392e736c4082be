"""The conditions on sizes that an exported graph relies on, and that its ranges do not state.

Export follows one branch of `if x.shape[0] > x.shape[1]`, and notes the condition beside the graph. The program checks
each such condition when it is called, or it would give that branch's answer for every size.
"""

from collections.abc import Iterable
from functools import reduce
from pathlib import Path
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from dawn_dist.errors import StageError
from dawn_dist.frontends.pytorch.calls import tensors_in
from dawn_dist.frontends.pytorch.sizes.symbols import Convert
from dawn_dist.plan import shapes
from dawn_dist.plan.model import Constraint
from dawn_dist.plan.shapes import Size

_TORCH_FOLDER = Path(torch.__file__).parent
_RELATIONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}


def constraints(program: ExportedProgram, convert: Convert) -> tuple[Constraint, ...]:
    tensors = tensors_in([node.meta.get("val") for node in program.graph.nodes])
    every_size: list[object] = [size for tensor in tensors for size in tensor.shape]
    sizes = {
        size.node.expr: size.node.shape_env
        for size in every_size
        if isinstance(size, torch.SymInt) and size.node.hint is not None and size.node.expr.free_symbols
    }
    if not sizes:
        return ()
    environment, found = next(iter(sizes.values())), {}
    for guard in environment.guards:
        condition = environment.replace(guard.expr)
        try:
            holds, text = truth(condition, convert)
        except StageError as error:
            raise StageError(f"the exported model holds only where {condition}, and {error}", step="export") from None
        if _is_pytorchs_own(guard) and _only_excludes_one(condition, sizes):
            involved = sorted((convert(size) for size in sizes if size.free_symbols <= condition.free_symbols), key=str)
            filled: list[Size] = [shapes.truth("ge", size, 1) for size in involved]
            holds = shapes.maximum(holds, reduce(shapes.minimum, filled or [1]))
        if holds != 1:
            found[holds] = Constraint(holds, f"it was exported for sizes with {text}")
    return tuple(found.values())


def _is_pytorchs_own(guard: Any) -> bool:
    place = guard.sloc.framework_loc
    return place is None or Path(getattr(place, "filename", place)).is_relative_to(_TORCH_FOLDER)


def _only_excludes_one(condition: sympy.Basic, sizes: Iterable[sympy.Expr]) -> bool:
    """Whether it follows from every size being 2 or more.

    Tracing asks that to choose between layouts, which are all the same at a size of 1. It assumes it of each dimension
    with no guard at all. `slices` has the ops whose meaning depends on it, and `branches` the model's own tests.
    """
    minima: dict[sympy.Expr, int] = {}
    for size in sizes:
        offset, rest = size.as_coeff_Add()
        if not rest.is_Add and not rest.is_Mul:
            minima[rest] = max(minima.get(rest, 2 - offset), 2 - offset)
    shifted = {rest: sympy.Dummy(integer=True, nonnegative=True) + least for rest, least in minima.items()}
    expanded = {each: each.xreplace(shifted).expand() for each in condition.atoms(sympy.Rel)}
    return bool(condition.xreplace(expanded) == sympy.true)


def truth(condition: sympy.Basic, convert: Convert) -> tuple[Size, str]:
    """1 where the condition holds and 0 elsewhere, and the condition in the program's terms."""
    if condition in (sympy.true, sympy.false):
        return int(bool(condition)), str(condition)
    if condition.is_Relational:
        left, right = map(convert, condition.args)
        return shapes.truth(_RELATIONS[condition.rel_op], left, right), f"{left} {condition.rel_op} {right}"
    if not isinstance(condition, sympy.And | sympy.Or | sympy.Not):
        raise StageError("that is no comparison of sizes")
    values, texts = zip(*(truth(part, convert) for part in condition.args), strict=True)
    if isinstance(condition, sympy.Not):
        return 1 - values[0], f"not ({texts[0]})"
    combine, word = (shapes.minimum, "and") if isinstance(condition, sympy.And) else (shapes.maximum, "or")
    return reduce(combine, values), f" {word} ".join(f"({text})" for text in texts)
