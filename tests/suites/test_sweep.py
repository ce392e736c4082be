"""A seeded sample of the sweep, and random programs in mixed types. Both are called on new inputs."""

import random

import numpy as np
import pytest
import torch

from conformance.sweep import cases, checking, values
from conformance.sweep.cases import Case, Choice, Probe
from conformance.sweep.checking import Outcome
from tests.compiling import Function, finish, imported

OPS = ("add", "ge", "pow", "remainder", "bitwise_right_shift", "sum", "cumsum", "gather", "roll", "constant_pad_nd")


def test_a_sample_is_right():
    verdicts = checking.verdicts(OPS, Choice(most=3))
    assert len(verdicts) == 3 * len(OPS)
    assert [each for each in verdicts if each.outcome is not Outcome.RIGHT] == []


def test_a_wrong_answer_and_a_missing_error_are_found():
    """Each function does something else while it is exported."""

    def off_by_one(x):
        return [x if torch.compiler.is_exporting() else x + (x > 2**24)]

    def unchecked(x):
        return [x + 1 if torch.compiler.is_exporting() else x + 1 + 0 // x]

    others = [[values.extremes(torch.int64)]]
    planted = [Case("op", "i64", "extremes", [Probe(f, [others[0][0] ** 0], others)]) for f in (off_by_one, unchecked)]
    assert [each.outcome for each in checking.check(planted)] == [Outcome.WRONG] * 2


KINDS = [kind for name, kind in cases.TYPES.items() if name in ("bool", "u8", "i8", "i16", "i32", "i64", "f32", "f64")]
UNARY = (
    *(torch.neg, torch.abs, torch.sign, torch.floor, torch.logical_not, torch.bitwise_not, lambda x: x.flip(0)),
    *(lambda x: x.half().float(), lambda x: x.bfloat16().float(), lambda x: x.double(), lambda x: x.cummax(0).values),
)
BINARY = (
    *(torch.add, torch.sub, torch.mul, torch.true_divide, torch.maximum, torch.eq, torch.lt, torch.bitwise_xor),
    *(lambda x, y: y - x, lambda x, y: torch.where(x > 1, x, y)),
)
"""All round exactly, so a program of them has one right answer."""


def random_program(chance, inputs, length=5):
    """Each step is chosen by running it, so the program is valid."""
    steps = []

    def run(steps, inputs):
        x = inputs[start]
        for function, others in steps:
            x = function(x, *(inputs[other[0]] if isinstance(other, list) else other for other in others))
        return x

    start = chance.randrange(len(inputs))
    while len(steps) < length:
        operand = chance.choice([[chance.randrange(len(inputs))], chance.choice(values.SCALARS)])
        step = chance.choice([(chance.choice(UNARY), []), *[(chance.choice(BINARY), [operand])] * 2])
        try:
            if run([*steps, step], inputs).dtype is not torch.bool or len(steps) == length - 1:
                steps.append(step)
        except (RuntimeError, TypeError):
            continue
    return lambda *given: run(steps, given)


@pytest.mark.parametrize("seed", range(2))
def test_random_programs_are_exact_on_new_inputs(seed):
    torch.manual_seed(seed)
    chance, example = random.Random(seed), [torch.ones(67, dtype=kind) for kind in KINDS]
    programs = [random_program(chance, example) for _ in range(12)]
    module = Function(lambda *inputs: [program(*inputs) for program in programs])
    compiled = finish(*imported(module, example))
    for _ in range(5):
        inputs = [values.drawn(values.extremes(kind), (67,)) for kind in KINDS]
        for got, wanted in zip(compiled(*inputs), module(*inputs), strict=True):
            np.testing.assert_array_equal(got, wanted.numpy(), strict=True)
