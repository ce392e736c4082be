"""Attention for a few queries, as in each step of generation. Vectors run along keys and values where those lie."""

import math
from collections.abc import Sequence

from dawn_dist.ir.graph.tensors import COLUMN, ROW
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Pointer, Value, select
from dawn_dist.ir.mlir.calls import BLOCK
from dawn_dist.ir.mlir.evaluation import Lanes, Scope
from dawn_dist.targets.common import online_softmax
from dawn_dist.targets.common.online_softmax import KEY, QUERY, VALUE
from dawn_dist.targets.cpu.attention.head import CpuHead, Keys, rounded_up

_CHAINS = 4
"""Vectors of a value that are summed side by side."""


class Rows:
    def __init__(self, head: CpuHead, top: Value, bottom: Value, most: int) -> None:
        self.head, self.attention, self.top, self.bottom = head, head.attention, top, bottom
        self.span = head.kernel.vector_width(head.width, _CHAINS)
        self.stride = rounded_up(head.width, max(self.span, head.lanes))
        self.scores = head.allocate(BLOCK)
        self.accumulators = head.allocate(max(most, 1) * self.stride)
        self.highest, self.totals = (head.allocate(max(most, 1) * head.lanes) for _ in range(2))

    def __str__(self) -> str:
        return "one query at a time"

    def start(self) -> None:
        head, count = self.head, self.bottom - self.top
        head.fill(self.accumulators, count * head.kernel.size(self.stride), 0.0)
        head.fill(self.totals, count * head.lanes, 0.0)
        head.fill(self.highest, count * head.lanes, -math.inf)

    def add(self, keys: Keys) -> None:
        with builder.loop(self.top, self.bottom) as row:
            place = (row - self.top) * self.head.lanes
            before = (self.highest + place).load()
            highest = self._score(row, keys, before)
            (self.highest + place).store(highest)
            decay = self.head.applied(online_softmax.weight(before, highest))
            self._online_softmax(self.totals + place, keys, highest, decay)
            self._weigh(self._accumulators(row), keys, decay)

    def finish(self) -> None:
        head = self.head
        with builder.loop(self.top, self.bottom) as row:
            total = (self.totals + (row - self.top) * head.lanes).load(head.lanes).reduce("add")
            share, acc = self.head.share(total), self._accumulators(row)

            def write(scope: Scope, _: object) -> None:
                head.write(scope, row, (acc + scope.indices[COLUMN]).load(head.lanes) * share)

            head.scope(head.queries, head.width).sweep(COLUMN, head.lanes, write)

    def _score(self, row: Value, keys: Keys, before: Value) -> Value:
        """Stores the scores, and gives the highest."""
        head, lanes = self.head, self.head.lanes

        def vector(start: Value, current: list[Value]) -> list[Value]:
            rows = [keys.first + builder.minimum(start + lane, keys.count - 1) for lane in range(lanes)]

            def multiply(scope: Scope, acc: list[Value]) -> list[Value]:
                query = head.read(QUERY, scope, row)
                added = [
                    builder.multiply_add(query, head.read(KEY, scope, k), s) for k, s in zip(rows, acc, strict=True)
                ]
                mask = scope.lanes and scope.lanes.mask
                return [select(mask, *pair) for pair in zip(added, acc, strict=True)] if mask else added

            zeros = [builder.constant(0.0, head.element, lanes)] * lanes
            dots = _totals(head.scope(self.attention.keys, self.attention.depth).sweep(COLUMN, lanes, multiply, zeros))
            present = builder.first_lanes(keys.count - start, lanes)
            place = {ROW: row, COLUMN: keys.first + start}
            scope = head.scope(*self.attention.scores).bind(place, Lanes(COLUMN, lanes, present))
            plain = self.head.modified(scope, dots * head.scale())
            (score,) = builder.choose(keys.is_masked, lambda: [head.masked(scope.bind({}), plain)], [plain])
            score = select(present, score, -math.inf)
            (self.scores + start).store(score)
            return [online_softmax.higher(current[0], score)]

        return builder.fold(0, keys.count, lanes, [before.broadcast(lanes)], vector)[0].reduce("maxnumf")

    def _online_softmax(self, total: Pointer, keys: Keys, highest: Value, decay: Value) -> None:
        lanes = self.head.lanes

        def vector(start: Value, current: list[Value]) -> list[Value]:
            weight = online_softmax.weight((self.scores + start).load(lanes), highest)
            (self.scores + start).store(self.head.applied(weight))
            return [current[0] + weight]

        total.store(builder.fold(0, keys.count, lanes, [total.load(lanes) * decay], vector)[0])

    def _weigh(self, acc: Pointer, keys: Keys, decay: Value) -> None:
        def columns(scope: Scope, _: object) -> None:
            def add(key: Value, current: list[Value]) -> list[Value]:
                value = self.head.read(VALUE, scope, keys.first + key)
                return [builder.multiply_add((self.scores + key).load(), value, current[0])]

            place = acc + scope.indices[COLUMN]
            (added,) = builder.fold(0, keys.count, 1, [builder.constant(0, place.element, self.span)], add)
            place.store(builder.multiply_add(place.load(self.span), decay, added))

        self.head.matrix(VALUE).sweep(COLUMN, self.span, columns)

    def _accumulators(self, row: Value) -> Pointer:
        return self.accumulators + (row - self.top) * self.head.kernel.size(self.stride)


def _totals(vectors: Sequence[Value]) -> Value:
    """Lane n is the sum of the lanes of vector n. Each round halves the lanes that one sum is spread over."""
    even, odd = (range(start, 2 * len(vectors), 2) for start in (0, 1))
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [builder.shuffle(*pair, list(even)) + builder.shuffle(*pair, list(odd)) for pair in pairs]
    return vectors[0]
