"""RNN, GRU and LSTM. The inputs of all steps go through their weights at once, and only the rest is repeated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from dawn_dist.ir.mlir.builder import Value, select
from dawn_dist.lowerings.onnx.nodes import Node, rule
from dawn_dist.lowerings.onnx.rules.arithmetic import ACTIVATIONS
from dawn_dist.lowerings.ops import arrays, loops, scalars, sizes
from dawn_dist.lowerings.ops.tensors import Tensor, at, elementwise, extent, full
from dawn_dist.plan import shapes

Activation = Callable[[Tensor], Tensor]

_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_PARAMETERS = {"LeakyRelu": [0.01], "ThresholdedRelu": [1.0], "Elu": [1.0], "HardSigmoid": [0.2, 0.5]}
"""The activations that take an alpha, or an alpha and a beta, with their defaults."""


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer. Each method makes the next state from a step's weighted input."""

    node: Node
    recurrence: Tensor
    bias: Tensor
    peepholes: Tensor | None
    activations: Sequence[Activation]

    def gate(self, x: Tensor, number: int) -> Tensor:
        size = self.recurrence.shape[1]
        return arrays.part(x, x.rank - 1, number * size, size)

    def weighted(self, hidden: Tensor, first: int, gates: int) -> Tensor:
        size = self.recurrence.shape[1]
        weight, bias = (arrays.part(each, 0, first * size, gates * size) for each in (self.recurrence, self.bias))
        return arrays.matmul(hidden, arrays.transpose(weight, (1, 0))) + bias

    def activate(self, which: int, x: Tensor) -> Tensor:
        if (limit := self.node.get("clip")) is not None:
            x = elementwise(lambda value: scalars.clamp(value, -limit, limit), x)
        return self.activations[which](x)

    def rnn(self, x: Tensor, hidden: Tensor) -> list[Tensor]:
        return [self.activate(0, x + self.weighted(hidden, 0, 1))]

    def gru(self, x: Tensor, hidden: Tensor) -> list[Tensor]:
        both = self.weighted(hidden, 0, 2)
        update, reset = (self.activate(0, self.gate(x, k) + self.gate(both, k)) for k in (0, 1))
        is_late = self.node["linear_before_reset"]
        recalled = self.weighted(hidden, 2, 1) * reset if is_late else self.weighted(hidden * reset, 2, 1)
        proposed = self.activate(1, self.gate(x, 2) + recalled)
        return [elementwise(lambda z, new, old: (1.0 - z) * new + z * old, update, proposed, hidden)]

    def lstm(self, x: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
        gates = x + self.weighted(hidden, 0, 4)

        def opened(number: int, seen: Tensor) -> Tensor:
            gate = self.gate(gates, number)
            return self.activate(0, gate + seen * self.gate(self.peepholes, number) if self.peepholes else gate)

        admit = opened(0, cell)
        keep = elementwise(lambda value: 1.0 - value, admit) if self.node["input_forget"] else opened(2, cell)
        cell = keep * cell + admit * self.activate(1, self.gate(gates, 3))
        return [opened(1, cell) * self.activations[2](cell), cell]


def _activations(node: Node, directions: int) -> list[Activation]:
    given = {name: iter(node.get(f"activation_{name}", ())) for name in ("alpha", "beta")}
    found: list[Activation] = []
    for written in node.get("activations", _USUAL[node.op] * directions):
        if (op := next((op for op in ACTIVATIONS if op.lower() == written.lower()), None)) is None:
            raise ValueError(f"the activation {written} is not supported")
        values = {name: next(given[name], usual) for name, usual in zip(given, _PARAMETERS.get(op, ()), strict=False)}
        found.append(partial(elementwise, partial(lambda n, x: ACTIVATIONS[n.op](x, n), Node(op, 0, values))))
    return found


def _run(cell: _Cell, inputs: Tensor, start: list[Tensor], lengths: Tensor | None, backwards: bool) -> list[Tensor]:
    """The last state, and then every hidden state."""
    steps = inputs.shape[0]
    if lengths is not None:
        arrays.require_lengths(lengths, steps)

    def step(number: int | Value, old: list[Tensor]) -> list[Tensor]:
        time = extent(steps - 1) - number if backwards else number
        new: list[Tensor] = getattr(cell, cell.node.op.lower())(arrays.take(inputs, 0, time), *old)
        if lengths is None:
            return [*new, new[0]]

        def while_running(value: Value, otherwise: Value, length: Value) -> Value:
            return select(at(time) < length.cast("index_cast", "index"), value, otherwise)

        pairs = [*zip(new, old, strict=True), (new[0], full((), inputs.dtype, 0))]
        return [elementwise(while_running, *pair, arrays.on_axis(lengths, 0, 2)) for pair in pairs]

    *last, every = loops.repeat(steps, start, step)
    return [*last, arrays.flip(every, 0) if backwards else every]


@rule(*_USUAL)
def _layer(node: Node, x: Tensor, *operands: Tensor | None) -> list[Tensor]:
    given = [each and arrays.widen(each) for each in (*operands, *[None] * 5)]
    weight, recurrence, bias, lengths, hidden, cell_state, peepholes = given[:7]
    if weight is None or recurrence is None:
        raise ValueError("it lacks its weights")
    directions, rows, size = map(sizes.fixed, recurrence.shape)
    batch_first, count = node.get("layout", 0), len(_USUAL[node.op])
    sizes.fixed(shapes.total(each.count for each in (weight, bias, peepholes) if each))
    sequence, activations = arrays.move_axis(arrays.widen(x), batch_first, 0), _activations(node, directions)
    zeros, runs = full((sequence.shape[1], size), sequence.dtype, 0), []
    for side in range(directions):
        biases = arrays.take(bias, 0, side) if bias else full([2 * rows], sequence.dtype, 0)
        own = arrays.take(recurrence, 0, side), arrays.part(biases, 0, rows, rows)
        cell = _Cell(node, *own, peepholes and arrays.take(peepholes, 0, side), activations[side * count :])
        inputs = arrays.matmul(sequence, arrays.transpose(arrays.take(weight, 0, side), (1, 0)))
        states = (hidden, cell_state) if node.op == "LSTM" else (hidden,)
        start = [arrays.take(state, batch_first, side) if state else zeros for state in states]
        backwards = side == 1 or node["direction"] == "reverse"
        runs.append(_run(cell, inputs + arrays.part(biases, 0, 0, rows), start, lengths, backwards))
    *last, every = zip(*runs, strict=True)
    outputs = arrays.move_axis(arrays.stack(every, 1), 2, 0 if batch_first else 2)
    return [arrays.cast(each, x.dtype) for each in (outputs, *(arrays.stack(state, batch_first) for state in last))]
