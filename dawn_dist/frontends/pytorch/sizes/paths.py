"""The sizes at which a model's Python takes a path that the exported graph stands for. A call at any other is refused.

The path that was exported is one. A decoder often has more, as when it skips the mask for one token, and they compute
the same. Each that a size of 0 or 1 leads to is exported too, and counts if its graph is proved to equal the first.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial, reduce
from typing import Any

import sympy
from torch.export import Dim, ExportedProgram

from dawn_dist.errors import StageError
from dawn_dist.frontends.pytorch import exporting, values
from dawn_dist.frontends.pytorch.calls import ModuleCall
from dawn_dist.frontends.pytorch.exporting import Exported
from dawn_dist.frontends.pytorch.sizes import branches, equivalence, guards, symbols
from dawn_dist.plan import shapes
from dawn_dist.plan.model import Constraint, Dimension, Signature
from dawn_dist.plan.shapes import Size
from dawn_dist.symbolic import indexing, ranges

_MOST_PATHS = 16
"""Each costs an export, and independent branches multiply."""
_MOST_SIZES = 81
"""The sizes that are tried for one condition. This covers every way to make four dimensions 0 or 1."""


def constraints(call: ModuleCall, exported: Exported, signature: Signature) -> tuple[Constraint, ...]:
    """`signature` is the graph's, whose dimensions have the sizes that were traced as their examples."""
    if not signature.dimensions:
        return ()
    trace, guarded = _Trace(exported, signature), {each.holds for each in signature.constraints}
    required = tuple(each for each in trace.requirements() if each.holds not in guarded)
    guarded |= {each.holds for each in required}
    own = [each for each in trace.tests() if each.holds not in guarded]
    allowed = dataclasses.replace(signature, constraints=signature.constraints + required)
    with ranges.assuming(ranges.loosened(signature.dimensions)):
        others = list(_equivalent_paths(call, trace, allowed, own))
    widened = (dataclasses.replace(each, holds=reduce(shapes.maximum, others, each.holds)) for each in own)
    return required + tuple(each for each in widened if not _always(each.holds, signature.dimensions))


class _Trace:
    """Any export of the model, in terms of the program's dimensions."""

    def __init__(self, exported: Exported, signature: Signature) -> None:
        self._exported, self._dimensions = exported, signature.dimensions
        self._axes = [
            (symbols.expression(traced), size)
            for tensor, spec in zip(exported.inputs, signature.inputs, strict=False)
            for traced, size in zip(tensor.shape, spec.shape, strict=True)
        ]
        self._known: dict[sympy.Symbol, Size] = {}
        for traced, size in sorted(self._axes, key=lambda axis: not axis[0].is_Symbol):
            offset, term = traced.as_coeff_Add()
            factor, symbol = term.as_coeff_Mul()
            if symbol.is_Symbol:
                self._known.setdefault(symbol, (size - int(offset)) // int(factor))
        sizes: list[Any] = [size for tensor in exported.inputs for size in tensor.shape if not isinstance(size, int)]
        # Export rewrites one symbol as another, or as a number, once it finds them equal.
        self._rewritten = next((size.node.shape_env.replace for size in sizes), sympy.sympify)

    def _convert(self, size: sympy.Expr) -> Size:
        return symbols.convert(self._rewritten(size), self._known)

    def at(self, fixed: Mapping[str, int]) -> equivalence.Export:
        """Its graph, with these dimensions fixed."""

        def convert(size: sympy.Expr) -> Size:
            size = self._rewritten(size)
            # Two graphs that match op for op number their data-dependent sizes alike.
            unbacked = {symbol: shapes.symbol(f"%{symbol}") for symbol in size.free_symbols}
            return indexing.simplify(shapes.substitute(symbols.convert(size, unbacked | self._known), fixed), {})

        return equivalence.Export(self._without_writes, convert)

    @cached_property
    def _without_writes(self) -> ExportedProgram:
        program = self._exported.program
        return program.run_decompositions({}) if any(branches.written(program.graph)) else program

    def tests(self) -> list[Constraint]:
        graph = self._exported.program.graph
        taken = (branch for branch in self._exported.taken if not branch.is_required)
        return self._constraints([*taken, *branches.squeezes(graph), *branches.copies(graph)])

    def requirements(self) -> list[Constraint]:
        taken = (branch for branch in self._exported.taken if branch.is_required)
        return self._constraints([*taken, *branches.requirements(self._exported.program.graph)])

    def _constraints(self, taken: Sequence[branches.Branch]) -> list[Constraint]:
        """One for each branch that some size within the dimensions' bounds may take the other way."""
        found: dict[Size, Constraint | None] = {}
        for branch in dict.fromkeys(taken):
            for holds, text in self._conditions(branch.condition):
                if holds not in found:
                    message = f"{branch.place} was exported for sizes with {text}"
                    found[holds] = None if _always(holds, self._dimensions) else Constraint(holds, message)
        return list(filter(None, found.values()))

    def _conditions(self, condition: sympy.Basic) -> list[tuple[Size, str]]:
        try:
            return [guards.truth(condition, self._convert)]
        except StageError:
            # What export has not guarded, it has proved for dimensions of 2 or more.
            involved = sorted(self._rewritten(condition).free_symbols & self._known.keys(), key=str)
            return [guards.truth(sympy.Ge(symbol, 2), self._convert) for symbol in involved]

    def path(self) -> list[Size]:
        """All that must hold for the model to go as it did in this trace."""
        axes = [shapes.truth("eq", size, self._convert(traced)) for traced, size in self._axes]
        checked = (*guards.constraints(self._exported.program, self._convert), *self.requirements(), *self.tests())
        return list(dict.fromkeys([*axes, *(each.holds for each in checked)]))


def _always(holds: Size, dimensions: Sequence[Dimension]) -> bool:
    """Whether it can be proved, for the sizes 0 and 1 of each dimension and for all the larger ones."""
    involved = [d for d in dimensions if d.name in shapes.symbols(holds)]
    if 3 ** len(involved) > _MOST_SIZES:
        return False
    larger = ranges.Ranges(tuple(dataclasses.replace(d, minimum=max(d.minimum, 2)) for d in involved))
    cases = itertools.product(*([(d.name, n) for n in (*range(d.minimum, 2), shapes.symbol(d.name))] for d in involved))
    with ranges.assuming(larger):
        return all(indexing.simplify(shapes.substitute(holds, dict(case)), {}) == 1 for case in cases)


def _equivalent_paths(call: ModuleCall, main: _Trace, signature: Signature, own: list[Constraint]) -> Iterator[Size]:
    """The condition on sizes of each other path whose graph is proved to equal the first."""
    seen = [[each.holds for each in own]]
    pending = [(signature.example_sizes, seen[0])]
    for start, conditions in pending:
        for sizes in itertools.chain.from_iterable(map(partial(_smaller, signature, start), conditions)):
            if len(seen) > _MOST_PATHS:
                return
            if any(all(shapes.allows(holds, sizes) for holds in path) for path in seen):
                continue
            fixed = {name: size for name, size in sizes.items() if size <= 1}
            free = [dataclasses.replace(d, example=sizes[d.name]) for d in signature.dimensions if d.name not in fixed]
            try:
                other = _Trace(_export_at(call, signature, sizes), signature)
                path = other.path()
                limits = equivalence.limits(main.at(fixed), other.at(fixed), free)
            except Exception:
                # The model itself raises an error at these sizes, or nothing can be shown of them.
                seen.append([shapes.truth("eq", shapes.symbol(name), size) for name, size in sizes.items()])
                continue
            seen.append(path)
            pending.append((sizes, path))
            if limits is not None:
                within = [shapes.truth("le", shapes.symbol(name), size) for name, size in limits.items()]
                yield reduce(shapes.minimum, [holds for holds in (*path, *within) if holds != 1] or [1])


def _smaller(signature: Signature, start: Mapping[str, int], condition: Size) -> Iterator[dict[str, int]]:
    """`start` with some of the condition's dimensions at 1 or 0, the fewest first."""
    involved = [d for d in signature.dimensions if d.name in shapes.symbols(condition) and start[d.name] > 1]
    changes = (
        {d.name: size for d, size in zip(chosen, small, strict=True)}
        for count in range(1, len(involved) + 1)
        for chosen in itertools.combinations(involved, count)
        for small in itertools.product(*(range(d.minimum, 2) for d in chosen))
    )
    for change in itertools.islice(changes, _MOST_SIZES):
        # Export may keep dimensions apart that a constraint makes equal, as it does the lengths of a KV cache's layers.
        by_size = {start[name]: size for name, size in change.items()}
        with_equals = {d.name: max(by_size.get(start[d.name], start[d.name]), d.minimum) for d in signature.dimensions}
        ways = ({**start, **change}, with_equals | change)
        yield from itertools.islice((way for way in ways if all(c.allows(way) for c in signature.constraints)), 1)


def _export_at(call: ModuleCall, signature: Signature, sizes: Mapping[str, int]) -> Exported:
    """The sizes of 0 and 1 are fixed, and the others stay symbolic."""
    pairs = list(zip(call.tensors, signature.inputs, strict=False))
    tensors = [values.resize(x, [shapes.evaluate(size, sizes) for size in spec.shape]) for x, spec in pairs]
    axes: exporting.Axes = [
        {axis: Dim.AUTO for axis, size in enumerate(spec.shape) if shapes.symbols(size) and tensor.shape[axis] > 1}
        for tensor, (_, spec) in zip(tensors, pairs, strict=True)
    ]
    return exporting.export(call.with_tensors(tensors), axes)
