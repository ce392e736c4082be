"""If, Loop and Scan. `import` has already taken the branch of an If whose condition follows from shapes."""

from collections.abc import Sequence

from torch_mlir import ir

from dawn_dist.ir.mlir.builder import Value, create
from dawn_dist.lowerings.onnx import dialect
from dawn_dist.lowerings.onnx.nodes import Body, Node, rule
from dawn_dist.lowerings.ops import arrays, loops, sizes
from dawn_dist.lowerings.ops.loops import holding
from dawn_dist.lowerings.ops.tensors import NotConstantError, Tensor, at, elementwise, full, generate, scratch
from dawn_dist.plan.model import DType

_BRANCHES = ("then_branch", "else_branch")
_TRUE = full((), DType.BOOL, 1)


def _only(x: Tensor) -> Value:
    return x[[0] * x.rank]


def _counter(number: int | Value) -> Tensor:
    if isinstance(number, int):
        return full((), DType.I64, number)
    return generate((), DType.I64, lambda _: number.cast("index_cast", "i64"))


@rule(dialect.EXPECT)
def _expect(_: Node, x: Tensor, wanted: Tensor) -> list[Tensor]:
    sizes.fixed(x.count)
    same = elementwise(Value.equals, x, wanted, dtype=DType.BOOL)
    arrays.require(same, lambda is_same: is_same, "an input differs from the one compiled for")
    return []


@rule("If")
def _branch(node: Node, condition: Tensor) -> list[Tensor]:
    with scratch():
        then, otherwise = ([Tensor(x.shape, x.dtype) for x in node[name](())] for name in _BRANCHES)
    if [(x.shape, x.dtype) for x in then] != [(x.shape, x.dtype) for x in otherwise]:
        raise NotConstantError(condition)
    branch = create("scf.if", [_only(condition).raw], [x.type for x in then], regions=2)
    for name, region in zip(_BRANCHES, branch.regions, strict=True):
        with ir.InsertionPoint(region.blocks.append()):
            create("scf.yield", [x.value for x in node[name](())])
    return holding(then, branch.results)


@rule("Loop")
def _loop(node: Node, limit: Tensor | None = None, condition: Tensor | None = None, *state: Tensor) -> list[Tensor]:
    body: Body = node["body"]
    with scratch():
        again, *results = body([_counter(at(0)), _TRUE, *state])
    never_stops = condition is None or (again.is_constant and again.number())
    is_counted = all(x is None or x.known is not None for x in (limit, condition))
    if limit is not None and never_stops and (is_counted or len(results) > len(state)):
        count = sizes.maximum(limit.size(), 0) if condition is None or sizes.choose("ne", condition.size(), 0) else 0
        return loops.repeat(count, state, lambda number, now: body([_counter(number), _TRUE, *now])[1:])
    if len(results) > len(state):
        raise ValueError("the length of its stacked outputs depends on data")
    if limit is None and never_stops:
        raise ValueError("it has no trip count, and its condition never ends it")
    return _while(body, limit, condition, state)


def _while(body: Body, limit: Tensor | None, condition: Tensor | None, state: Sequence[Tensor]) -> list[Tensor]:
    most = limit and _only(limit).cast("index_cast", "index")
    start = [at(0).raw, _only(condition or _TRUE).raw, *(x.value for x in state)]
    types = [value.type for value in start]
    loop = create("scf.while", start, types, regions=2)
    before, after = (region.blocks.append(*types) for region in loop.regions)
    with ir.InsertionPoint(before):
        number, goes_on = map(Value.of, before.arguments[:2])
        create("scf.condition", [(goes_on & (number < most) if most else goes_on).raw, *before.arguments])
    with ir.InsertionPoint(after):
        number = Value.of(after.arguments[0])
        again, *new = body([_counter(number), _TRUE, *holding(state, after.arguments[2:])])
        kept = [x.value for x in loops.same_types(state, new)]
        create("scf.yield", [(number + 1).raw, _only(again if condition else _TRUE).raw, *kept])
    return holding(state, loop.results[2:])


@rule("Scan")
def _scan(node: Node, *operands: Tensor) -> list[Tensor]:
    if node.version > 8:
        return _scan_one(node, operands)
    lengths, *batched = operands
    if lengths is not None:
        raise ValueError("sequence_lens is not supported")
    return loops.repeat(batched[0].shape[0], [], lambda k, _: _scan_one(node, [arrays.take(x, 0, k) for x in batched]))


def _scan_one(node: Node, operands: Sequence[Tensor]) -> list[Tensor]:
    def setting(name: str, place: int) -> int:
        return int(node[name][place]) if name in node.attributes else 0

    kept, inputs = len(operands) - node["num_scan_inputs"], []
    for place, x in enumerate(operands[kept:]):
        x = arrays.move_axis(x, setting("scan_input_axes", place), 0)
        inputs.append(
            arrays.flip(x, 0) if setting("scan_input_directions", place) or setting("directions", place) else x
        )

    def step(number: int | Value, state: list[Tensor]) -> list[Tensor]:
        return list(node["body"]([*state, *(arrays.take(x, 0, number) for x in inputs)]))

    if (lengths := sizes.common_shape(*(x.shape[:1] for x in inputs))) is None:
        raise ValueError("the inputs that it scans differ in length")
    results = loops.repeat(lengths[0], operands[:kept], step)
    for place, x in enumerate(results[kept:]):
        x = arrays.flip(x, 0) if setting("scan_output_directions", place) else x
        results[kept + place] = arrays.move_axis(x, 0, setting("scan_output_axes", place))
    return results
