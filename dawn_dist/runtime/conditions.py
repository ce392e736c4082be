"""What must hold of a call's sizes before its launches may run."""

from collections.abc import Iterable

from dawn_dist.plan import codec, measured, shapes
from dawn_dist.plan.launches import Plan, Space
from dawn_dist.plan.model import Constraint, OpTable
from dawn_dist.plan.program import Linked
from dawn_dist.plan.shapes import Size
from dawn_dist.runtime import capacity, loading
from dawn_dist.runtime.errors import InputShapeError, LoadError
from dawn_dist.runtime.validation import Bounds, Sizes


class Conditions:
    """Each is checked as soon as its dimensions are known: before the first phase, or before a later one."""

    def __init__(self, linked: Linked, ops: bytes) -> None:
        self._plan = plan = linked.plan
        self._ops = ops
        self._bounds = [Bounds(plan, launches) for launches in plan.phases]
        self._memory = _host_memory(plan) if linked.target.kind == "cpu" else {}
        self._granted = 0.0

    def check(self, sizes: Sizes, phase: int = 0) -> None:
        known = sizes.dimensions.keys()
        for name in sorted(filter(measured.is_measured, known)):
            if sizes.dimensions[name] < 0:
                raise InputShapeError(f"{self.describe(sizes, [name])}, but a size cannot be negative")
        for constraint in self._plan.constraints:
            if measured.among(constraint.holds) <= known and not _holds(constraint, sizes):
                involved = self.describe(sizes, sorted(shapes.symbols(constraint.holds))) or "these inputs"
                where = f" in {self._op(constraint.op)}" if constraint.op else ""
                raise InputShapeError(f"the model does not allow {involved}: {constraint.message}{where}")
        for spec in self._plan.signature.outputs:
            if measured.among(*spec.shape) <= known and min(shape := [sizes[n] for n in spec.shape], default=0) < 0:
                raise InputShapeError(f"with {self.describe(sizes, known)}, {spec.name!r} would have shape {shape}")
        if known:
            self._bounds[phase].check(sizes)
        # Finding the limit reads several files, and a decoder comes here for each token.
        if (needed := sum(sizes[nbytes] for names, nbytes in self._memory.items() if names <= known)) > self._granted:
            capacity.require(needed)
            self._granted = min(needed + needed // 8, capacity.limit())

    def describe(self, sizes: Sizes, names: Iterable[str]) -> str:
        """A measured dimension's name means nothing to the user, so its op goes with it."""
        ops = {launch.measures.dimension: launch.measures.op for launch in self._plan.call if launch.measures}
        return ", ".join(
            f"{name} = {sizes.dimensions[name]}" + (f" from {self._op(op)}" if (op := ops.get(name)) else "")
            for name in names
        )

    def _op(self, op: int) -> str:
        return codec.decode(self._ops, OpTable)[op].describe()


def _holds(constraint: Constraint, sizes: Sizes) -> bool:
    try:
        return bool(sizes[constraint.holds])
    except LoadError:
        # A constraint that divides by zero is the call's fault, and not the plan's.
        if constraint.allows(sizes.dimensions):
            raise
        return False


def _host_memory(plan: Plan) -> dict[frozenset[str], Size]:
    """The bytes that a call holds at once, apart from its inputs, by the measured dimensions that they depend on."""
    totals: dict[frozenset[str], Size] = {frozenset(): sum(loading.kept(plan).values())}
    for buffer in plan.buffers:
        if buffer.space in (Space.TEMPORARY, Space.OUTPUT):
            names = measured.among(buffer.nbytes)
            totals[names] = totals.get(names, 0) + buffer.nbytes
    return totals
